"""Gathers messages for handlers that take a list."""

from functools import partial

from leveret.clock import Clock, Timer
from leveret.handlers import Handler
from leveret.worker.job import Job
from leveret.worker.scheduler import Scheduler


class Batches:
    def __init__(self, scheduler: Scheduler, clock: Clock) -> None:
        self._scheduler = scheduler
        self._clock = clock
        self._filling: dict[Handler, tuple[list[Job], Timer]] = {}

    def add(self, job: Job) -> Job | None:
        """The batch to run now, if this message has filled one."""
        handler = job.handler
        assert handler.batch
        if handler not in self._filling:
            self._filling[handler] = [], self._clock.call_later(handler.batch.wait, partial(self._waited, handler))
        members = self._filling[handler][0]
        members.append(job)
        return self._take(handler) if len(members) >= handler.batch.size else None

    def split(self, batch: Job, singly: bool) -> None:
        """Run a failed batch again in smaller ones, until each failure has a message of its own."""
        members = batch.members or []
        size = 1 if singly else (len(members) + 1) // 2
        parts = [Job.batch(members[at : at + size]) for at in range(0, len(members), size)]
        for part in parts:
            part.used = True
        self._scheduler.resume(*parts)

    def take_all(self) -> list[Job]:
        return [self._take(handler) for handler in list(self._filling)]

    def _waited(self, handler: Handler) -> None:
        self._scheduler.resume(self._take(handler))

    def _take(self, handler: Handler) -> Job:
        members, timer = self._filling.pop(handler)
        timer.cancel()
        return Job.batch(members)
