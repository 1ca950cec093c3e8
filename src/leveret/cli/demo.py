"""`leveret demo`: a live view of the story, and then its books."""

import asyncio
import logging
import signal
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from typing import Annotated

import typer
from rich import box
from rich.console import Group
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from leveret.cli.common import JsonOption, run_async
from leveret.cli.console import PortOption
from leveret.cli.terminal import complain, err, out, print_json, safe
from leveret.demo import Demo
from leveret.demo.books import Books
from leveret.demo.endless import endless_story
from leveret.errors import UsageError
from leveret.worker.definition import OutcomeName, Report

COLOURS: dict[OutcomeName, str] = {
    "handled": "green",
    "retried": "cyan",
    "requeued": "yellow",
    "dropped": "magenta",
    "dead": "red",
}
RECENT_LINES = 8
EMBEDDED = "memory://demo"


def register(app: typer.Typer) -> None:
    app.command()(demo)


def demo(
    url: Annotated[
        str | None, typer.Option("--url", help="Run on this RabbitMQ, not the embedded bus. LEVERET_URL is not read.")
    ] = None,
    as_json: JsonOption = False,
    console: Annotated[bool, typer.Option("--console", help="Keep it running, with the web console.")] = False,
    port: PortOption = None,
) -> None:
    """Bill a small cloud whose events misbehave, and check that none is lost."""
    if console and (url is not None or as_json):
        raise UsageError("--console runs on the embedded bus, and goes with neither --url nor --json")
    if console:
        _show_in_console(port)
        return
    if port is not None:
        raise UsageError("--port is the console's: add --console")
    logging.getLogger("leveret").addHandler(logging.NullHandler())  # the table tells the same
    run = Demo(EMBEDDED if url is None else url)
    if as_json:
        run_async(_play(run, lambda: None))
        for books in run.books:
            print_json(_summary(books))
    else:
        place = "the embedded bus" if url is None else f"{run.broker.address} as {run.prefix}"
        out.print(f"Cloud billing on {safe(place)}", style="bold")
        out.print("Some events are corrupt, unsupported or early, and a server is flaky.\n")
        _play_in_view(run)
        out.print(_dead_letters(run.books), "")
        for books in run.books:
            out.print(_equation(books))
    if any(books.faults() for books in run.books):
        complain("the books do not balance")
        raise typer.Exit(1)
    if not as_json:
        out.print("The books balance: every event is accounted for.", style="bold green")


def _show_in_console(port: int | None) -> None:
    from leveret.console import create_app  # an extra
    from leveret.console.server import Server, new_token

    def announce(link: str) -> None:
        print(link, flush=True)
        err.print("Cloud billing is running on the embedded bus. Open that link; Ctrl-C ends it.", style="dim")

    async def show() -> None:
        server = Server(create_app(EMBEDDED, token=new_token()), "127.0.0.1", port, announce)
        async with endless_story(EMBEDDED):
            await server.serve()

    with suppress(KeyboardInterrupt):
        run_async(show())


async def _play(run: Demo, on_progress: Callable[[], object]) -> None:
    loop, task, received = asyncio.get_running_loop(), asyncio.create_task(run.play(on_progress)), list[int]()

    def stop(number: int, _: object) -> None:
        if not received:  # a second Ctrl-C must not cut the clearing up short
            loop.call_soon_threadsafe(task.cancel)
        received.append(number)

    stopping = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
    before = {number: signal.signal(number, stop) for number in stopping}
    try:
        await task
    except asyncio.CancelledError:
        complain("interrupted; the demo has removed what it declared")
        raise typer.Exit(128 + received[0]) from None
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _play_in_view(run: Demo) -> None:
    """A terminal gets a table that changes, and a pipe one line for each failure."""
    recent: deque[Text] = deque(maxlen=RECENT_LINES if out.is_terminal else None)

    def note(report: Report) -> None:
        if report.outcome != "handled":
            recent.append(_line(report))

    def redraw() -> None:
        live.update(Group(_outcomes(run.books), *recent))

    def print_lines() -> None:
        while recent:
            out.print(recent.popleft(), soft_wrap=True)

    for service in run.services:
        service.on_outcome(note)
    if out.is_terminal:
        with Live(console=out, transient=True, refresh_per_second=10) as live:
            run_async(_play(run, redraw))
    else:
        run_async(_play(run, print_lines))
        out.print()
    out.print(_outcomes(run.books), "")


def _line(report: Report) -> Text:
    return Text.assemble(
        f"{report.service.rpartition('.')[2]:<10}",
        (f"{report.outcome:<9}", COLOURS[report.outcome]),
        f"{safe(report.key):<15}",
        (safe(report.error), "dim"),
        no_wrap=True,
        overflow="ellipsis",
    )


def _outcomes(all_books: list[Books]) -> Table:
    columns = [Column(name, justify="right", style=colour) for name, colour in COLOURS.items()]
    table = Table("service", Column("published", justify="right"), *columns, box=box.ROUNDED)
    for books in all_books:
        counts = books.counts
        table.add_row(books.name, str(len(books.published)), *(str(counts[outcome]) for outcome in COLOURS))
    return table


def _dead_letters(all_books: list[Books]) -> Table:
    table = Table(
        *(Column(name, no_wrap=True) for name in ("service", "key", "reason")),
        Column("cause", overflow="fold"),
        title="Dead letters, read back from their queues",
        title_justify="left",
        title_style="bold",
        box=box.ROUNDED,
    )
    for books in all_books:
        for letter in books.dead:
            table.add_row(books.name, safe(letter.key), Text(safe(letter.reason), "red"), safe(letter.error))
    return table


def _equation(books: Books) -> Text:
    counts, faults = books.counts, books.faults()
    return Text.assemble(
        f"{books.name:<10}{len(books.published)} published {'!=' if faults else '='} ",
        f"{counts['handled']} handled + {counts['dropped']} dropped + {len(books.dead)} dead",
        (f" ({', '.join(faults)})" if faults else "", "bold red"),
    )


def _summary(books: Books) -> dict[str, object]:
    return {
        "service": books.name,
        "published": len(books.published),
        **{outcome: books.counts[outcome] for outcome in COLOURS},
        "dead": len(books.dead),
        "balanced": not books.faults(),
        "faults": books.faults(),
        "dead_letters": [asdict(letter) for letter in books.dead],
    }
