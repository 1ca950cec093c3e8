"""Work that outlasts a request. Jobs are kept in memory only: whatever they do is safe to kill and repeat."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal

from starlette.exceptions import HTTPException

from leveret.errors import LeveretError
from leveret.ops.dead import Interrupted, Moved
from leveret.ops.migration import Report

Kind = Literal["read", "replay", "edit", "discard", "restore", "migrate"]
MOVES: tuple[Kind, ...] = ("replay", "edit", "discard", "restore")

MOST_RUNNING = 32
MOST_KEPT = 200

log = logging.getLogger("leveret")


@dataclass
class Job:
    """`done` and `total` belong to the current `step`. A job that failed can be started again."""

    kind: Kind
    subject: str  # a service, or for a migration a queue
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    state: Literal["running", "done", "failed"] = "running"
    step: str = "waiting for the queue"
    done: int = 0
    total: int | None = None
    error: str | None = None
    result: Moved | Report | None = None
    started: datetime = field(default_factory=lambda: datetime.now(UTC))
    ended: datetime | None = None

    def advance(self, step: str, done: int, total: int | None) -> None:
        self.step, self.done, self.total = step, done, total


Work = Callable[[Job], Awaitable[Moved | Report | None]]


class Jobs:
    def __init__(self) -> None:
        self._jobs: dict[str, Job] = {}
        self._running: dict[str, tuple[asyncio.Task[None], object]] = {}

    def start(self, kind: Kind, subject: str, work: Work, asked: object = None) -> Job:
        """One job at a time changes a subject. Whoever has `asked` the same again gets the running one."""
        if kind != "read" and (other := self.running(subject, *(MOVES if kind in MOVES else [kind]))):
            if (other.kind, self._running[other.id][1]) == (kind, asked):
                return other
            raise HTTPException(409, f"Another job ({other.kind}) is at work on {subject!r}: let it finish first.")
        if len(self._running) >= MOST_RUNNING:
            raise HTTPException(429, f"{MOST_RUNNING} jobs are running: let some finish first.")
        job = Job(kind, subject)
        self._jobs[job.id] = job
        self._running[job.id] = asyncio.create_task(self._run(job, work)), asked
        ended = [each for each in self._jobs.values() if each.ended]
        for each in sorted(ended, key=lambda each: each.kind != "read")[: max(len(ended) - MOST_KEPT, 0)]:
            del self._jobs[each.id]
        return job

    def get(self, id: str) -> Job | None:
        return self._jobs.get(id)

    def all(self) -> list[Job]:
        """The latest first."""
        return list(reversed(self._jobs.values()))

    def latest(self, subject: str, *kinds: Kind) -> Job | None:
        return next((each for each in self.all() if each.subject == subject and each.kind in kinds), None)

    def running(self, subject: str, *kinds: Kind) -> Job | None:
        job = self.latest(subject, *kinds)
        return job if job and not job.ended else None

    async def wait(self, job: Job, seconds: float) -> None:
        if job.id in self._running:
            await asyncio.wait([self._running[job.id][0]], timeout=seconds)

    async def close(self) -> None:
        tasks = [task for task, _ in self._running.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _run(self, job: Job, work: Work) -> None:
        try:
            job.result = await work(job)
            job.error = _shortfall(job.result)
        except LeveretError as error:
            job.error, job.result = str(error), error.moved if isinstance(error, Interrupted) else None
        except asyncio.CancelledError:
            job.error = "the console was stopped. Nothing is lost; run it again to finish"
            raise
        except Exception:
            log.exception("the console's job %s (%s) failed", job.id, job.kind)
            job.error = "an unexpected error: see the console's log"
        finally:
            job.state, job.ended = "failed" if job.error else "done", datetime.now(UTC)
            del self._running[job.id]


def _shortfall(result: Moved | Report | None) -> str | None:
    if isinstance(result, Moved):
        return "; ".join(f"{count:,} not moved: {cause}" for cause, count in result.refusals.items()) or None
    return "; ".join(result.to_do) or None if result else None
