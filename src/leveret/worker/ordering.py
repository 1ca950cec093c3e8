"""Runs the events of one ordering value one at a time and in order, beside those of other values."""

from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any

from leveret.clock import Clock, Timer
from leveret.errors import DeadLetter, text_of
from leveret.policy import Decision
from leveret.topology import TICK
from leveret.worker.job import Job
from leveret.worker.scheduler import Scheduler
from leveret.worker.settler import Settler

LONGEST_WAIT = 600  # well inside the broker's ack timeout, 30 minutes by default


class Ordering:
    def __init__(
        self, order_by: Callable[[Any], Hashable], scheduler: Scheduler, settler: Settler, clock: Clock
    ) -> None:
        self._order_by = order_by
        self._scheduler = scheduler
        self._settler = settler
        self._clock = clock
        self._lines: dict[Hashable, deque[Job] | None] = {}  # who waits behind each value's current message
        self._resting: dict[Job, Timer] = {}

    def admit(self, job: Job) -> bool:
        """Whether it is this message's turn. If not, it comes back through the scheduler when it is."""
        try:
            value = job.order_value = self._order_by(job.payload)
            taken = value in self._lines
        except Exception as error:
            job.order_value = None
            raise DeadLetter(f"order_by failed: {type(error).__name__}: {text_of(error)}") from error
        if taken:
            line = self._lines[value] = self._lines[value] or deque()
            line.append(job)
        elif value is not None:
            self._lines[value] = None
        return not taken

    def finished(self, job: Job) -> None:
        """The next waits for this one's ack: acks out of order would replay an old message after a newer one."""
        if job.delivery in self._settler.pending:
            self._settler.pending[job.delivery] = partial(self._pass_turn, job.order_value)
        else:
            self._pass_turn(job.order_value)

    def wait_in_place(self, job: Job, decision: Decision, started: float, outage: bool) -> Decision:
        """Turn a requeue, which would be overtaken, into a retry that keeps the turn but not the slot."""
        if outage or job.failing_since is None:
            job.failing_since = self._clock.now() if outage else started
        left = job.failing_since + LONGEST_WAIT - self._clock.now()
        if left <= 0:
            return replace(decision, action="dead")
        delay = min(max(decision.delay, TICK), left)
        job.counts, job.resting = replace(decision.counts, retries=0), True
        self._resting[job] = self._clock.call_later(delay, partial(self._rested, job))
        return replace(decision, action="retry", delay=delay)

    def forget(self, unstarted: list[Job]) -> None:
        """The channel is gone. Only a message that still runs keeps its turn, ahead of its own redelivery."""
        for timer in self._resting.values():
            timer.cancel()
        self._lines = dict.fromkeys(self._lines)
        for job in (*unstarted, *self._resting):
            if job.order_value is not None:
                del self._lines[job.order_value]
        self._resting.clear()

    def _rested(self, job: Job) -> None:
        del self._resting[job]
        self._scheduler.submit([job])  # at the back, so that the breaker's probes differ

    def _pass_turn(self, value: Hashable) -> None:
        if line := self._lines[value]:
            self._scheduler.resume(line.popleft())
        else:
            del self._lines[value]
