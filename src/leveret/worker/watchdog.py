"""Notices from another thread when something blocks the event loop, and names it."""

import asyncio
import logging
import sys
import threading
import time
import traceback
from collections.abc import Mapping

log = logging.getLogger("leveret")

BLOCKED_AFTER = 1


class Watchdog:
    """Runs on real time, whatever the worker's clock."""

    def __init__(self, handler_names: Mapping[object, str]) -> None:
        """`handler_names` is keyed by code object."""
        self._names = handler_names
        self._loop = asyncio.get_running_loop()
        self._loop_thread = threading.get_ident()
        self._closed = threading.Event()
        self._answered = threading.Event()
        self._blocked = False
        self._last_block_ended = -float("inf")
        threading.Thread(target=self._watch, name="leveret watchdog", daemon=True).start()

    def blocked_within(self, seconds: float) -> bool:
        return self._blocked or time.monotonic() - self._last_block_ended < seconds

    def close(self) -> None:
        self._closed.set()
        self._answered.set()

    def _watch(self) -> None:
        while not self._closed.wait(0.25):
            self._answered.clear()
            try:
                self._loop.call_soon_threadsafe(self._answered.set)
            except RuntimeError:  # the loop has ended
                return
            if not self._answered.wait(BLOCKED_AFTER) and not self._closed.is_set():
                self._blocked = True
                self._name_culprit()
                self._answered.wait()
                self._last_block_ended, self._blocked = time.monotonic(), False

    def _name_culprit(self) -> None:
        for frame, line in reversed(list(traceback.walk_stack(sys._current_frames().get(self._loop_thread)))):
            if name := self._names.get(frame.f_code):
                log.warning(
                    "the async handler %s is blocking the event loop, at %s:%d. That stops every other handler "
                    "and the heartbeats: await the slow call, or make the handler a plain def",
                    name,
                    frame.f_code.co_filename,
                    line,
                )
                return
