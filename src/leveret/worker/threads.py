"""The threads that run plain handlers.

Not the standard executor: that one waits for hung threads at exit, and wakes the loop once per result.
"""

import asyncio
import contextvars
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from leveret.clock import resolve

_Job = tuple[asyncio.Future[Any], contextvars.Context, Callable[..., Any], tuple[Any, ...]]


class Threads:
    def __init__(self, name: str) -> None:
        self._name = name
        self._loop = asyncio.get_running_loop()
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._results: deque[tuple[asyncio.Future[Any], Any, BaseException | None]] = deque()
        self._woken = False
        self._started = 0
        self._running = 0
        self.abandoned: dict[asyncio.Future[Any], object] = {}  # still running, with who stopped waiting

    async def run(self, owner: object, function: Callable[..., Any], *args: Any) -> Any:
        """Cancelling stops only the waiting: the call then counts as `abandoned` until it returns."""
        if self._running == self._started:
            threading.Thread(target=self._serve, name=f"{self._name}-{self._started + 1}", daemon=True).start()
            self._started += 1
        self._running += 1
        done = self._loop.create_future()
        self._jobs.put((done, contextvars.copy_context(), function, args))
        try:
            value, error = await done
        except asyncio.CancelledError:
            if done.cancelled():
                self.abandoned[done] = owner
            raise
        if error is not None:
            raise error
        return value

    def close(self) -> None:
        for _ in range(self._started):
            self._jobs.put(None)

    def _serve(self) -> None:
        while self._do(self._jobs.get()):
            if not self._woken:
                self._woken = True
                with suppress(RuntimeError):  # the loop has ended
                    self._loop.call_soon_threadsafe(self._collect)

    def _do(self, job: _Job | None) -> bool:
        if job is None:
            return False
        done, context, function, args = job
        try:
            self._results.append((done, context.run(function, *args), None))
        except BaseException as error:
            self._results.append((done, None, error))
        return True

    def _collect(self) -> None:
        self._woken = False
        while self._results:
            done, value, error = self._results.popleft()
            self._running -= 1
            if done.cancelled():
                self._loop.call_soon(self.abandoned.pop, done, None)  # after its waiter has put it there
            resolve(done, (value, error))
