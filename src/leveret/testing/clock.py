"""A clock that moves only when it is told to."""

import asyncio
import contextvars
import heapq
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from leveret.clock import Clock

# True in workers and lifespans, and false in the test and in its own clients.
in_service = contextvars.ContextVar("leveret.testing.in_service", default=False)


class VirtualTimer:
    def __init__(self, delay: float, now: float, callback: Callable[[], object]) -> None:
        self.delay = delay
        self.set_at = now
        self.due = now + max(delay, 0)
        self.is_pending = True
        self._callback = callback
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.copy_context()

    def cancel(self) -> None:
        self.is_pending = False

    def ring(self) -> None:
        with suppress(RuntimeError):  # a client's loop may have ended
            self._loop.call_soon_threadsafe(self._run, context=self._context)

    def _run(self) -> None:
        if self.is_pending:
            self.is_pending = False
            self._callback()


class VirtualClock(Clock):
    """Clients in any thread may set timers, and one `Driver` moves the time.

    A poll counts only if something has happened since it was set. Otherwise it would find what the last one
    found, so time passes over it, and a quiet week costs no more than a quiet second.
    """

    slack = 1e-7  # enough to get past a rounding error

    def __init__(self) -> None:
        self.started = self._now = self._stirred_at = float(int(time.monotonic()))
        wall_offset = int(time.time()) - self.started
        self.now = lambda: self._now
        self.wall = lambda: self._now + wall_offset
        self.sleepers: set[asyncio.Task[Any] | None] = set()  # tasks that wait for the bus or for this clock
        self.clients: set[asyncio.Task[Any] | None] = set()  # those with a timeout that no service owns
        self.on_client_wait: Callable[[], None] | None = None  # None while nothing moves the time
        self.timers_set = 0
        self._lock = threading.RLock()
        self._timers: list[tuple[float, int, VirtualTimer]] = []
        self._polls: list[VirtualTimer] = []
        self._polling = _Polling(self)

    @property
    def polling(self) -> Clock:
        return self._polling

    def call_later(self, delay: float, callback: Callable[[], object]) -> VirtualTimer:
        timer = VirtualTimer(delay, self._now, callback)
        with self._lock:
            self.timers_set += 1
            heapq.heappush(self._timers, (timer.due, self.timers_set, timer))
        return timer

    def poll_later(self, delay: float, callback: Callable[[], object]) -> VirtualTimer:
        timer = VirtualTimer(max(delay, self.slack), self._now, callback)
        with self._lock:
            self._polls.append(timer)
        return timer

    async def wait(self, *futures: asyncio.Future[Any], timeout: float | None = None) -> None:
        await self.wait_on(self, futures, timeout)

    async def wait_on(self, timers: Clock, futures: tuple[asyncio.Future[Any], ...], timeout: float | None) -> None:
        task = asyncio.current_task()
        if timeout is not None and not in_service.get():
            if self.on_client_wait is None:
                await Clock().wait(*futures, timeout=timeout)
                if not any(future.done() for future in futures):
                    self.move_to(self._now + timeout)
                return
            self.clients.add(task)
            self.on_client_wait()
        self.sleepers.add(task)
        try:
            await Clock.wait(timers, *futures, timeout=timeout)
        finally:
            self.sleepers.discard(task)
            self.clients.discard(task)

    def stir(self) -> None:
        """Note that something has happened which a poll might find."""
        self._stirred_at = self._now

    def next_due(self) -> float:
        with self._lock:
            while self._timers and not self._timers[0][2].is_pending:
                heapq.heappop(self._timers)
            self._polls = [poll for poll in self._polls if poll.is_pending]
            first = self._timers[0][0] if self._timers else math.inf
            return min([first, *(poll.due for poll in self._polls if poll.set_at <= self._stirred_at)])

    def move_to(self, moment: float) -> None:
        """Ring the timers that are due by then."""
        with self._lock:
            self._now = moment = max(moment, self._now)
            polls, self._polls = self._polls, []
            for poll in polls:
                if poll.set_at <= self._stirred_at and poll.due <= moment:
                    poll.ring()
                    continue
                if poll.due < moment:
                    poll.due += math.ceil((moment - poll.due) / poll.delay) * poll.delay
                self._polls.append(poll)
            while self._timers and self._timers[0][0] <= moment:
                timer = heapq.heappop(self._timers)[2]
                if timer.is_pending:
                    self.stir()
                    timer.ring()


class _Polling(Clock):
    def __init__(self, clock: VirtualClock) -> None:
        self.now, self.wall, self.slack = clock.now, clock.wall, clock.slack
        self._clock = clock

    def call_later(self, delay: float, callback: Callable[[], object]) -> VirtualTimer:
        return self._clock.poll_later(delay, callback)

    async def wait(self, *futures: asyncio.Future[Any], timeout: float | None = None) -> None:
        await self._clock.wait_on(self, futures, timeout)
