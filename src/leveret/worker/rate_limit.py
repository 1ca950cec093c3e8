"""Spaces out the runs of one handler. What waits here takes no slot, but fills the prefetch."""

from collections import deque

from leveret.clock import Alarm, Clock
from leveret.worker.job import Job
from leveret.worker.scheduler import Scheduler

CATCH_UP = 0.01  # timers run late, which would otherwise cap a high rate


class RateLimit:
    def __init__(self, per_second: float, scheduler: Scheduler, clock: Clock) -> None:
        self._interval = 1 / per_second
        self._scheduler = scheduler
        self._clock = clock
        self._next_at = clock.now()
        self._line: deque[Job] = deque()
        self._called: Job | None = None  # on its way through the scheduler
        self._alarm = Alarm(clock, self._call_next)

    def admit(self, job: Job) -> bool:
        """Whether the job may run now. If not, it comes back through the scheduler in its turn."""
        was_called = job is self._called
        if was_called:
            self._called = None
        admitted = (was_called or not (self._line or self._called)) and self._next_at <= self._clock.now()
        if admitted:
            self._spend()
        else:
            (self._line.appendleft if was_called else self._line.append)(job)
        self._call_next()
        return admitted

    async def wait(self) -> None:
        """Take a turn without leaving the slot, as a retry must."""
        if (delay := self._spend()) > 0:
            await self._clock.sleep(delay)

    def take_all(self) -> list[Job]:
        taken, self._called = list(self._line), None
        self._line.clear()
        self._alarm.cancel()
        return taken

    def _spend(self) -> float:
        now = self._clock.now()
        turn = max(self._next_at, now - CATCH_UP)
        self._next_at = turn + self._interval
        return turn - now

    def _call_next(self) -> None:
        if self._line and not self._called:
            if self._next_at <= self._clock.now():
                self._called = self._line.popleft()
                self._scheduler.resume(self._called)
            else:
                self._alarm.ring_by(self._next_at)
