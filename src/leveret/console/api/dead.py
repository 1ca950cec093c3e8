"""Dead letters."""

import asyncio
import base64
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from pydantic import Field

from leveret.console.api.common import STARTS_A_JOB, Asked, accepted
from leveret.console.jobs import Job, Kind
from leveret.console.rendering import Json
from leveret.console.snapshots import Snapshot, mark_of
from leveret.console.state import Console, TheConsole
from leveret.errors import LeveretError, NotFound, UsageError
from leveret.ops.dead import (
    Action,
    DeadLetters,
    Group,
    Letter,
    Moved,
    NoSuchLetter,
    Selection,
    Summary,
    body_text,
    correction_diff,
    exported,
)
from leveret.ops.dead.visit import Progress
from leveret.ops.transfer import check_rate

router = APIRouter(prefix="/dead/{service:path}")

_MAY_WAIT: dict[int | str, dict[str, Any]] = {
    202: {"model": Job, "description": "The queue is being read. Ask again when this job has ended."}
}
Fresh = Annotated[bool, Query(description="Read the queue again, whatever the age of the console's copy.")]


@dataclass(frozen=True)
class Groups:
    groups: list[Group]
    total: int
    read_at: datetime


@dataclass(frozen=True)
class Letters:
    letters: list[Summary]
    total: int  # of the selection, on all pages
    read_at: datetime


@dataclass(frozen=True)
class Diff:
    lines: list[str]


class Signed(Asked):
    who: str | None = Field(None, max_length=100, description="A name for the history.")
    note: str | None = Field(None, max_length=1000, description="A reason for the history.")


class Choice(Signed):
    """The letters that meet every condition given."""

    ids: list[str] | None = Field(None, description="Refs, or message ids.")
    groups: list[str] | None = Field(None, description="As the list of groups names them.")
    key: str | None = Field(None, max_length=255, description="A key or a topic pattern.")
    since: Annotated[datetime, Field(strict=False)] | None = Field(None, description="Died then or later.")
    search: str | None = Field(None, description="Text in the id, key, error or body.")
    all: bool = Field(False, description="Needed if no condition is given.")
    limit: int | None = Field(None, ge=0, description="Move at most this many, oldest first.")
    shown: str | None = Field(None, description="For the pages: move nothing unless these are still the letters.")

    def selection(self) -> Selection:
        chosen = Selection(ids=self.ids, groups=self.groups, key=self.key, since=self.since, search=self.search)
        if chosen == Selection() and not self.all:
            raise UsageError('choose dead letters by ids, groups, key, since or search, or send "all": true')
        return chosen

    async def pinned(self, dead: DeadLetters, progress: Progress) -> Selection:
        """A page may be old, and a limit alone would let newer letters stand in for those that have gone."""
        if self.shown is None:
            return self.selection()
        letters = await dead.letters(self.selection(), limit=self.limit, progress=progress)
        refs = await asyncio.to_thread(lambda: [each.ref for each in letters])
        if mark_of(refs) != self.shown:
            raise LeveretError("nothing was moved: the dead letters have changed since that page was read. Look again")
        return replace(self.selection(), ids=refs)


class Replay(Choice):
    rate: float | None = Field(None, description="At most this many a second.")


class Correction(Asked):
    body: str | None = Field(None, description="The new body, as text. JSON is accepted in place of CBOR.")
    body_base64: str | None = Field(None, description="Or as bytes.")
    content_type: str | None = Field(None, description="Correct the content type too.")

    def content(self) -> bytes:
        try:
            if self.body is not None and self.body_base64 is None:
                return self.body.encode()
            if self.body is None and self.body_base64 is not None:
                return base64.b64decode(self.body_base64, validate=True)
        except ValueError as error:
            raise UsageError(f"the body cannot be read: {error}") from None
        raise UsageError("send either body or body_base64")


class Edit(Signed, Correction):
    pass


class Restore(Signed):
    action: str = Field(description="The discard or edit to undo: `result.action` of its job, or from the history.")


@router.get("/groups", response_model=Groups, responses=_MAY_WAIT)
async def list_groups(request: Request, console: TheConsole, service: str, fresh: Fresh = False) -> Json:
    """A service's dead letters counted by cause, the largest group first."""
    found = await _look(console, service, fresh)
    return accepted(request, found) if isinstance(found, Job) else Json(Groups(found.groups, len(found), found.read_at))


@router.get("/letters", response_model=Letters, responses=_MAY_WAIT)
async def list_letters(
    request: Request,
    console: TheConsole,
    service: str,
    group: str | None = None,
    search: Annotated[str | None, Query(description="Text in the id, key, error or body, in any case.")] = None,
    offset: Annotated[int, Query(ge=0)] = 0,
    size: Annotated[int, Query(ge=1, le=500)] = 50,
    fresh: Fresh = False,
) -> Json:
    """A page of dead letters, oldest first."""
    if isinstance(found := await _look(console, service, fresh), Job):
        return accepted(request, found)
    page = found.page(group, search, offset, size)
    return Json(Letters(page.letters, page.total, found.read_at))


@router.get("/history", response_model=list[Action])
async def get_history(
    console: TheConsole,
    service: str,
    id: Annotated[str | None, Query(description="Only what concerns this ref or message id.")] = None,
    action: Annotated[str | None, Query(description="Only this action, with its letters.")] = None,
) -> Json:
    """What operators have done, oldest first."""
    return Json(await console.dead_letters(service).history(id=id, action=action))


@router.get("/letters/{ref}", response_model=dict[str, Any], responses=_MAY_WAIT)
async def get_letter(request: Request, console: TheConsole, service: str, ref: str) -> Json:
    """A whole dead letter, as a line of `leveret dead export`, with its `traceback` and its body as readable `text`."""
    if isinstance(found := await _letter(console, service, ref), Job):
        return accepted(request, found)
    return Json({**exported(found), "traceback": found.traceback, "text": body_text(found)})


@router.post("/letters/{ref}/diff", response_model=Diff, responses=_MAY_WAIT)
async def preview_edit(request: Request, console: TheConsole, service: str, ref: str, asked: Correction) -> Json:
    """Check a correction, and show the lines that it changes. Nothing is sent."""
    if isinstance(found := await _letter(console, service, ref), Job):
        return accepted(request, found)
    return Json(Diff(correction_diff(found, asked.content(), asked.content_type)))


@router.post("/letters/{ref}/edit", **STARTS_A_JOB)
async def edit_letter(request: Request, console: TheConsole, service: str, ref: str, asked: Edit) -> Json:
    """Send a corrected copy under a new id. The original can be restored for 30 days."""
    body = asked.content()

    async def edit(dead: DeadLetters, _: Progress) -> Moved:
        return await dead.edit(ref, body, content_type=asked.content_type, note=asked.note)

    return accepted(request, _start(console, "edit", service, edit, asked, ref))


@router.post("/replay", **STARTS_A_JOB)
async def replay_letters(request: Request, console: TheConsole, service: str, asked: Replay) -> Json:
    """Send dead letters back to the service, with a fresh retry budget."""
    asked.selection()  # a bad one is refused at once
    check_rate(asked.rate)

    async def replay(dead: DeadLetters, progress: Progress) -> Moved:
        selection = await asked.pinned(dead, progress)
        return await dead.replay(selection, limit=asked.limit, rate=asked.rate, note=asked.note, progress=progress)

    return accepted(request, _start(console, "replay", service, replay, asked))


@router.post("/discard", **STARTS_A_JOB)
async def discard_letters(request: Request, console: TheConsole, service: str, asked: Choice) -> Json:
    """Remove dead letters. They can be restored for 30 days."""
    asked.selection()  # a bad one is refused at once

    async def discard(dead: DeadLetters, progress: Progress) -> Moved:
        selection = await asked.pinned(dead, progress)
        return await dead.discard(selection, limit=asked.limit, note=asked.note, progress=progress)

    return accepted(request, _start(console, "discard", service, discard, asked))


@router.post("/restore", **STARTS_A_JOB)
async def restore_letters(request: Request, console: TheConsole, service: str, asked: Restore) -> Json:
    """Undo a discard, or bring back the original of an edit. Those that are back already are passed over."""

    async def restore(dead: DeadLetters, progress: Progress) -> Moved:
        letters = await dead.restorable(action=asked.action, progress=progress)
        if not letters and not await dead.history(action=asked.action):
            raise NotFound(f"the history of {service!r} has no action {asked.action!r}")
        return await dead.put_back(letters, note=asked.note, progress=progress)

    return accepted(request, _start(console, "restore", service, restore, asked))


async def _look(console: Console, service: str, fresh: bool) -> Snapshot | Job:
    if fresh:
        console.snapshots.refresh(service)
    return await console.snapshots.look(service)


async def _letter(console: Console, service: str, ref: str) -> Letter | Job:
    if isinstance(found := await console.snapshots.look(service, ref), Job):
        return found
    if letter := found.get(ref):
        return letter
    raise NoSuchLetter(f"{service!r} has no dead letter with the ref {ref!r}; its history may say why")


def _start(
    console: Console,
    kind: Kind,
    service: str,
    move: Callable[[DeadLetters, Progress], Awaitable[Moved]],
    asked: Signed,
    ref: str | None = None,
) -> Job:
    dead = console.dead_letters(service, asked.who)

    async def work(job: Job) -> Moved:
        try:
            return await move(dead, partial(job.advance, "going through the queue"))
        finally:
            console.snapshots.forget(service)
            console.sampler.forget()

    return console.jobs.start(kind, service, work, (asked, ref))
