"""What every command that moves or destroys messages does: show the plan, ask, and show progress."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated

import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from leveret.cli.terminal import err, out, safe
from leveret.errors import LeveretError, UsageError

YesOption = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]
DryRunOption = Annotated[bool, typer.Option("--dry-run", help="Show what would be done, and change nothing.")]


def confirmed(plan: list[str], question: str, *, yes: bool, dry_run: bool, as_json: bool = False) -> bool:
    """Show the plan's lines, and say whether to go on: False means a dry run, and a refusal raises.

    With `as_json` the plan goes to standard error. This blocks while it asks, so hold no connection meanwhile.
    """
    console = err if as_json else out
    for line in plan:
        console.print(safe(line), soft_wrap=True)
    if dry_run:
        console.print("This was a dry run: nothing was changed.")
        return False
    if yes:
        return True
    print(f"{safe(question)} [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline() if sys.stdin else ""
    if not answer:
        print(file=sys.stderr)
        raise UsageError("nobody answered, so nothing was changed: pass --yes to go on without being asked")
    if answer.strip().lower() not in ("y", "yes"):
        raise LeveretError("cancelled: nothing was changed")
    return True


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int | None], None]]:
    """Yields a function of (done, total). The bar shows on a terminal only, and leaves no trace."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(*columns, console=err, transient=True, redirect_stdout=False, disable=not err.is_terminal) as bar:
        task = bar.add_task(safe(label), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
