"""The workers that share an event loop. A crash ends them all, so a suspect is alone only if they all stand still."""

import asyncio
from collections.abc import Callable
from weakref import WeakKeyDictionary

from leveret.clock import Signal
from leveret.worker.scheduler import Scheduler

_by_loop: WeakKeyDictionary[asyncio.AbstractEventLoop, "Neighbours"] = WeakKeyDictionary()


class Neighbours:
    def __init__(self) -> None:
        self.changed = Signal()
        self.calls = 0  # of handlers, waiting for their results
        self.on_call: list[Callable[[], None]] = []
        self._schedulers: set[Scheduler] = set()
        self._isolating: Scheduler | None = None

    @classmethod
    def here(cls) -> "Neighbours":
        return _by_loop.setdefault(asyncio.get_running_loop(), cls())

    def join(self, scheduler: Scheduler) -> None:
        self._schedulers.add(scheduler)
        if self._isolating:
            scheduler.hold("neighbour")

    def leave(self, scheduler: Scheduler) -> None:
        self.carry_on(scheduler)
        self._schedulers.discard(scheduler)
        self.changed.fire()
        if not self._schedulers:
            _by_loop.pop(asyncio.get_running_loop(), None)

    def stand_still(self, for_whom: Scheduler) -> bool:
        """Hold all the others, unless one of them asked first. True once nothing at all is running."""
        if self._isolating is None:
            self._isolating = for_whom
            for scheduler in self._schedulers - {for_whom}:
                scheduler.hold("neighbour")
            self.changed.fire()
        return self._isolating is for_whom and not any(scheduler.busy for scheduler in self._schedulers)

    def carry_on(self, for_whom: Scheduler) -> None:
        if self._isolating is for_whom:
            self._isolating = None
            for scheduler in self._schedulers:
                scheduler.release("neighbour")
            self.changed.fire()
