"""Counts what this process holds, and names what has grown."""

import asyncio
import gc
import os
import stat
import sys
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass


@dataclass(frozen=True)
class Census:
    resources: Counter  # tasks, threads and sockets
    objects: Counter  # by type; only those that the garbage collector tracks
    blocks: int  # allocations, so strings and bytes too

    @classmethod
    def take(cls):
        gc.collect()
        resources = Counter(tasks=len(asyncio.all_tasks()), threads=threading.active_count(), sockets=_sockets())
        blocks = sys.getallocatedblocks()
        objects = Counter(type(each).__qualname__ for each in gc.get_objects())
        objects["Counter"] -= 2 * objects.pop(cls.__qualname__, 0)  # earlier censuses are no leak
        return cls(resources, objects, blocks)

    def __and__(self, other):
        """The lesser of each count, which leaves out what was merely in flight during one of the two."""
        return Census(self.resources & other.resources, self.objects & other.objects, min(self.blocks, other.blocks))

    def growth_since(self, earlier, rounds):
        """Any more resources, and each type that has gained an object for every round."""
        objects = {name: count for name, count in (self.objects - earlier.objects).items() if count >= rounds}
        return objects | dict(self.resources - earlier.resources)


def _sockets():
    found = 0
    for name in os.listdir("/dev/fd"):
        with suppress(OSError):  # the listing's own descriptor is closed by now
            found += stat.S_ISSOCK(os.fstat(int(name)).st_mode)
    return found
