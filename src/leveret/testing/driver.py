"""Decides when virtual time moves, and how far."""

import asyncio
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from leveret.clock import resolve
from leveret.testing.attempts import Attempts
from leveret.testing.clock import VirtualClock
from leveret.testing.loop import BorrowedLoop

ROUNDING = 1e-4  # a timer this close behind a deadline is due at it


class _Wait(NamedTuple):
    condition: Callable[[], object]
    deadline: float
    ended: asyncio.Future[bool]


class Driver:
    """Acts only while the event loop has nothing to run. Time then:

    - stands still, if nobody waits for it;
    - jumps to the next timer, if the harness waits and so does every handler;
    - reaches the next timer no sooner than real time would, if a handler is at work in a thread or waits for I/O,
      or if only a client of the application's waits.
    """

    def __init__(self, clock: VirtualClock, attempts: Attempts) -> None:
        self._clock = clock
        self._attempts = attempts
        self._loop = asyncio.get_running_loop()
        self._waits: list[_Wait] = []
        self._hurried: set[asyncio.Task[Any] | None] = set()
        self._pace: asyncio.TimerHandle | None = None
        self._paced: tuple[float, int, int] | None = None

    @contextmanager
    def driving(self) -> Iterator[None]:
        self._clock.on_client_wait = self._wake
        try:
            with BorrowedLoop.notifying(self._on_quiet):
                yield
        finally:
            self._clock.on_client_wait = None
            self._stop_pacing()

    @contextmanager
    def hurrying(self) -> Iterator[None]:
        """Let time jump whenever the current task waits for the bus or the clock."""
        task = asyncio.current_task()
        self._hurried.add(task)
        try:
            yield
        finally:
            self._hurried.discard(task)

    async def until(self, condition: Callable[[], object], deadline: float) -> bool:
        """Move time until the condition holds with nothing running. False if it does not, or never can, in time."""
        wait = _Wait(condition, deadline, self._loop.create_future())
        self._waits.append(wait)
        self._clock.stir()
        self._wake()
        try:
            return await wait.ended
        finally:
            self._waits.remove(wait)

    def _wake(self) -> None:
        self._loop.call_soon_threadsafe(lambda: None)

    def _on_quiet(self) -> None:
        clock = self._clock
        due = clock.next_due()
        is_hurried = bool(self._waits or self._hurried & clock.sleepers)
        if due <= clock.now():
            self._move_to(due)
        elif not (is_hurried or clock.clients):
            self._stop_pacing()
        elif not is_hurried or self._attempts.wait_for_real_world():
            self._pace_to(due)
        elif not self._end_waits(due):
            self._move_to(min([due, *(wait.deadline for wait in self._waits if wait.deadline + ROUNDING < due)]))

    def _end_waits(self, due: float) -> bool:
        for wait in self._waits:
            if wait.condition():
                resolve(wait.ended, True)
            elif due == wait.deadline == math.inf or self._clock.now() >= wait.deadline < due - ROUNDING:
                resolve(wait.ended, False)
        return any(wait.ended.done() for wait in self._waits)

    def _move_to(self, moment: float) -> None:
        self._stop_pacing()
        if moment < math.inf:
            self._clock.move_to(moment)
            self._wake()

    def _pace_to(self, due: float) -> None:
        # The count starts anew when a timer is set, which must get its whole delay, and when a handler ends,
        # so that quick work takes no virtual time at all.
        if (paced := (due, self._clock.timers_set, self._attempts.ended)) != self._paced:
            self._stop_pacing()
            if due < math.inf:
                self._paced, self._pace = paced, self._loop.call_later(due - self._clock.now(), self._arrive, due)

    def _arrive(self, due: float) -> None:
        self._move_to(min(due, self._clock.next_due()))

    def _stop_pacing(self) -> None:
        if self._pace:
            self._pace.cancel()
        self._pace = self._paced = None
