"""Classic queues into quorum queues."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Query, Request
from pydantic import Field

from leveret.console.api.common import STARTS_A_JOB, Asked, accepted
from leveret.console.jobs import Job
from leveret.console.rendering import Json
from leveret.console.state import Console, TheConsole
from leveret.errors import NotFound, UsageError
from leveret.ops.connecting import connected
from leveret.ops.management import open_inventory
from leveret.ops.migration import Migration, Plan, Progress, Report, migrate, plan
from leveret.ops.migration.model import STEP_WORDS
from leveret.ops.migration.planning import unmovable
from leveret.ops.migration.scaffolding import HOLDING, is_scaffolding, unfinished

router = APIRouter(prefix="/migration")

_NEW = "The quorum queue's name. Leave it out to keep the name."
_SERVICE = "Give the new queue the arguments of this service, which the console was started with."


@dataclass(frozen=True)
class Candidate:
    """A classic queue, or one whose migration to `resumes_to` is half done."""

    queue: str
    ready: int | None = None
    consumers: int | None = None
    is_mirrored: bool = False
    resumes_to: str | None = None
    blocker: str | None = None


class Start(Asked):
    new: str | None = Field(default=None, description=_NEW)
    service: str | None = Field(default=None, description=_SERVICE)
    via_dead_letters: bool = Field(
        default=False, description="Drain through that service's dead-letter queue, and replay."
    )


async def candidates(console: Console) -> list[Candidate]:
    async with open_inventory(console.broker) as inventory:
        queues, policies = await inventory.queues(), await inventory.policies()
        begun = dict(unfinished((each.name for each in queues), await inventory.exchanges()))
    found = {name: Candidate(name, resumes_to=new) for name, new in begun.items()}
    for each in queues:
        if each.type == "classic" and not (
            each.is_temporary or each.name.startswith("amq.") or is_scaffolding(each.name)
        ):
            is_mirrored = "ha-mode" in policies.effective(each.name, each.type)
            blocker = next(unmovable(each), None)
            found[each.name] = Candidate(
                each.name, each.ready, each.consumers, is_mirrored, begun.get(each.name), blocker
            )
    return sorted(found.values(), key=lambda each: (not each.resumes_to, not each.is_mirrored, each.queue))


def migration_of(console: Console, queue: str, asked: Start) -> Migration:
    """A request only ever names a service that is loaded already, and never code to import."""
    if asked.service and asked.service not in console.services:
        raise UsageError(f"the console does not know the service {asked.service!r}: start it with MODULE:SERVICE")
    service = console.services.get(asked.service or "")
    return Migration(queue, asked.new or None, service, via_dead_letters=asked.via_dead_letters)


@router.get("", response_model=list[Candidate])
async def list_classic_queues(console: TheConsole) -> Json:
    """The classic queues, and those whose migration is half done."""
    return Json(await candidates(console))


@router.get("/{queue:path}", response_model=Plan)
async def plan_migration(
    console: TheConsole,
    queue: str,
    new: Annotated[str | None, Query(description=_NEW)] = None,
    service: Annotated[str | None, Query(description=_SERVICE)] = None,
    via_dead_letters: bool = False,
) -> Json:
    """What migrating this queue would do now. Nothing is changed."""
    asked = Start(new=new, service=service, via_dead_letters=via_dead_letters)
    return Json(await plan(migration_of(console, queue, asked), console.broker))


@router.post("/{queue:path}", **STARTS_A_JOB)
async def start_migration(request: Request, console: TheConsole, queue: str, asked: Start | None = None) -> Json:
    """Migrate a queue. Safe to repeat: this joins a running job, resumes a failed one, and after a finished one
    does nothing.
    """
    migration = migration_of(console, queue, asked or Start())

    async def work(job: Job) -> Report:
        def show(progress: Progress) -> None:
            stage = "the holding queue: " * (progress.queue == queue + HOLDING)
            unit = ", in seconds" * (progress.step == "verify")
            job.advance(stage + STEP_WORDS[progress.step] + unit, progress.done, progress.total)

        try:
            report = await migrate(migration, console.broker, progress=show)
        finally:
            console.sampler.forget()
        if report.finished:  # so is one of a misspelt queue, for which there was nothing to do
            async with connected(console.broker, "leveret console") as connection:
                try:
                    await (await connection.channel()).inspect(migration.target)
                except NotFound:
                    raise NotFound(f"there is no queue {queue!r}: check its name") from None
        return report

    return accepted(request, console.jobs.start("migrate", queue, work, migration))
