"""The pages. They only show: whatever a button does goes through the API."""

import math
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import RedirectResponse

from leveret.console import reference
from leveret.console.api.live import SOURCES, Source
from leveret.console.api.migration import Start, candidates, migration_of
from leveret.console.busmap import draw, read_map
from leveret.console.jobs import MOVES, Job
from leveret.console.problems import Problem
from leveret.console.rendering import link, render
from leveret.console.state import Console, TheConsole
from leveret.errors import BrokerError, LeveretError
from leveret.ops.dead import Letter, body_text, named_properties
from leveret.ops.migration import plan

router = APIRouter()

PAGE_SIZE = 50
SHOWN_ACTIONS = 200
SHOWN_CHARACTERS = 200_000  # of a body; a longer one cannot be edited here
QUICK_JOB = 0.5  # seconds for which a page waits, rather than flash a progress bar


@router.get("/")
async def overview(request: Request, console: TheConsole) -> Response:
    return render(request, "overview", overview=await console.sampler.overview())


@router.get("/dead")
async def dead_services(request: Request, console: TheConsole, service: str = "") -> Response:
    if service:
        return RedirectResponse(link(request, "dead", service, "letters"), 303)
    try:
        services, problem = (await console.sampler.overview()).services, None
    except BrokerError as error:  # a service can still be named by hand
        services, problem = [], Problem.of(error)
    return render(request, "dead_services", services=services, problem=problem)


@router.get("/dead/{service:path}/letters")
async def dead_letters(
    request: Request,
    console: TheConsole,
    service: str,
    group: str = "",
    search: str = "",
    page: Annotated[int, Query(ge=1)] = 1,
    job: str = "",
    fresh: bool = False,
) -> Response:
    if fresh:
        console.snapshots.refresh(service)
        return RedirectResponse(link(request, "dead", service, "letters", group=group, search=search), 303)
    move = await _move(console, service, job)
    try:
        found = await console.snapshots.look(service)
    except LeveretError as error:
        if not move:
            raise
        # What became of the operator's own action matters most when something is wrong.
        return render(request, "dead_waiting", service=service, move=move, reading=None, problem=Problem.of(error))
    if isinstance(found, Job):
        return render(request, "dead_waiting", service=service, move=move, reading=found, problem=None)
    search = search.strip()
    listed = found.page(group, search, (page - 1) * PAGE_SIZE, PAGE_SIZE)
    if page > (pages := max(math.ceil(listed.total / PAGE_SIZE), 1)):
        page, listed = pages, found.page(group, search, (pages - 1) * PAGE_SIZE, PAGE_SIZE)
    paging = {"page": page, "pages": pages, "first": (page - 1) * PAGE_SIZE + 1}
    asked = {"service": service, "group": group, "search": search, "shown": found.mark(group, search)}
    return render(request, "dead_letters", snapshot=found, listed=listed, move=move, **asked, **paging)


@router.get("/dead/{service:path}/history")
async def dead_history(request: Request, console: TheConsole, service: str) -> Response:
    actions = await console.dead_letters(service).history()
    return render(request, "dead_history", service=service, actions=actions[-SHOWN_ACTIONS:], total=len(actions))


@router.get("/dead/{service:path}/letters/{ref}")
async def dead_letter(request: Request, console: TheConsole, service: str, ref: str) -> Response:
    if isinstance(found := await console.snapshots.look(service, ref), Job):
        return render(request, "dead_waiting", service=service, move=None, reading=found, problem=None)
    dead, letter = console.dead_letters(service), found.get(ref)
    actions = None
    with suppress(LeveretError):  # the letter is worth showing without it
        # A replay that fails again comes back under another ref, but with its id.
        actions = await dead.history(id=(letter and letter.id) or ref)
    if not letter:
        response = render(request, "dead_gone", service=service, actions=actions)
        response.status_code = 404
        return response
    return render(request, "dead_letter", service=service, actions=actions, **_parts_of(letter))


@router.get("/map")
async def bus_map(request: Request, console: TheConsole, search: str = "") -> Response:
    bus = await read_map(console.broker)
    return render(request, "map", bus=bus, drawing=draw(bus, search.strip()), search=search)


@router.get("/live")
async def live(
    request: Request,
    pattern: str = "",
    conversation: str = "",
    source: Annotated[list[Source] | None, Query()] = None,
) -> Response:
    return render(request, "live", pattern=pattern, conversation=conversation, sources=SOURCES, on=source or SOURCES)


@router.get("/migration")
async def classic_queues(request: Request, console: TheConsole) -> Response:
    jobs = [each for each in console.jobs.all() if each.kind == "migrate"]
    return render(request, "classic_queues", queues=await candidates(console), jobs=jobs)


@router.get("/migration/{queue:path}")
async def migration(request: Request, console: TheConsole, queue: str, new: str = "", service: str = "") -> Response:
    job, asked = console.jobs.latest(queue, "migrate"), Start(new=new.strip() or None, service=service or None)
    planned = problem = None
    try:
        if not job or job.ended:
            planned = await plan(migration_of(console, queue, asked), console.broker)
    except LeveretError as error:  # the form stays, to correct the name in
        problem = Problem.of(error)
    return render(request, "migration", queue=queue, asked=asked, plan=planned, job=job, problem=problem)


@router.get("/docs")
async def api_reference(request: Request) -> Response:
    return render(request, "reference", **reference.describe(request.app.openapi()))


async def _move(console: Console, service: str, id: str) -> Job | None:
    """The job to tell of: whichever is at work, or else the one that this operator started."""
    job = console.jobs.running(service, *MOVES) or console.jobs.get(id)
    if not job or job.subject != service or job.kind not in MOVES:
        return None
    await console.jobs.wait(job, QUICK_JOB)
    return job


def _parts_of(letter: Letter) -> dict[str, Any]:
    text = body_text(letter)
    shown = letter.body[: SHOWN_CHARACTERS // 3].hex(" ") if text is None else text[:SHOWN_CHARACTERS]
    headers = {name.decode(errors="replace"): letter.message.header(name) for name in letter.headers()}
    trace = letter.traceback
    return {
        "letter": letter.summary(),
        "traceback": trace and trace.replace("\r\n", "\n").rstrip(),
        "properties": named_properties(letter),
        "headers": {name: value for name, value in headers.items() if not trace or value != trace},
        "body": shown,
        "is_text": text is not None,
        "is_cut": len(letter.body) > SHOWN_CHARACTERS // 3 if text is None else shown != text,
        # A browser's editor would change these two without a word.
        "is_editable": shown == text and "\r" not in shown and "\0" not in shown,
    }
