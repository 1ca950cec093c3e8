"""Time, as a value that can be replaced."""

import asyncio
import math
import random
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol


class Timer(Protocol):
    def cancel(self) -> None: ...


class Clock:
    """Real time. Everything that waits or measures goes through one of these."""

    now: Callable[[], float] = staticmethod(time.monotonic)
    wall: Callable[[], float] = staticmethod(time.time)
    slack = 0.001  # event loops round timers down to a millisecond, which would make a near deadline spin

    @property
    def polling(self) -> "Clock":
        """For a periodic look at the broker. Virtual time skips the looks that could find nothing new."""
        return self

    def call_later(self, delay: float, callback: Callable[[], object]) -> Timer:
        return asyncio.get_running_loop().call_later(delay, callback)

    async def sleep(self, delay: float) -> None:
        await self.wait(timeout=delay)

    async def wait(self, *futures: asyncio.Future[Any], timeout: float | None = None) -> None:
        """Return when one of the futures is done or the time is up. No future is cancelled."""
        woken = asyncio.get_running_loop().create_future()

        def wake(_: object = None) -> None:
            resolve(woken)

        timer = None if timeout is None else self.call_later(timeout, wake)
        for future in futures:
            future.add_done_callback(wake)
        try:
            await woken
        finally:
            for future in futures:
                future.remove_done_callback(wake)
            if timer:
                timer.cancel()


class Alarm:
    """One timer for many deadlines: it rings at the earliest, and the callback sets the next."""

    def __init__(self, clock: Clock, callback: Callable[[], object]) -> None:
        self.due = math.inf
        self._clock = clock
        self._callback = callback
        self._timer: Timer | None = None

    def ring_by(self, deadline: float) -> None:
        if deadline < self.due:
            self.cancel()
            self.due = deadline
            self._timer = self._clock.call_later(max(deadline - self._clock.now(), 0) + self._clock.slack, self._ring)

    def cancel(self) -> None:
        self.due = math.inf
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _ring(self) -> None:
        self.cancel()
        self._callback()


class Signal:
    """Wakes whoever waits for a change. Check the condition, then wait on `next()`."""

    def __init__(self) -> None:
        self._next: asyncio.Future[None] | None = None

    def next(self) -> asyncio.Future[None]:
        if self._next is None or self._next.done():
            self._next = asyncio.get_running_loop().create_future()
        return self._next

    def fire(self) -> None:
        if self._next is not None:
            resolve(self._next)
            self._next = None

    async def until(self, condition: Callable[[], object], clock: Clock, timeout: float | None = None) -> bool:
        """Wait for the condition, and say whether it came to hold in time."""
        deadline = None if timeout is None else clock.now() + timeout
        while not condition():
            left = None if deadline is None else deadline - clock.now()
            if left is not None and left <= 0:
                return False
            await clock.wait(self.next(), timeout=left)
        return True


def resolve(future: asyncio.Future[Any], value: object = None) -> None:
    """Finish a future, unless its waiter has gone. An exception is raised in the waiter."""
    if future.done():
        return
    if isinstance(value, BaseException):
        future.set_exception(value)
    else:
        future.set_result(value)


def backoff(first: float, most: float) -> Iterator[float]:
    """Delays that double up to a cap, jittered so that workers do not move in step."""
    while True:
        yield first * random.uniform(0.5, 1)
        first = min(first * 2, most)
