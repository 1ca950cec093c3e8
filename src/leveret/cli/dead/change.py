"""The commands that move dead letters. Each shows its plan and asks first."""

import os
import shlex
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Annotated, Any

import typer

from leveret import limits
from leveret.cli.common import JsonOption, UrlOption, run_async
from leveret.cli.confirm import DryRunOption, YesOption, confirmed, progress_bar
from leveret.cli.dead import options as o
from leveret.cli.dead.display import counted, plan_lines
from leveret.cli.terminal import complain, print_json, safe
from leveret.errors import InvalidMessage, LeveretError, UsageError
from leveret.ops.dead import DeadLetters, Letter, Moved, Plan, Spool, body_text, correction_diff, plain
from leveret.ops.transfer import check_rate


@dataclass(frozen=True)
class Dialogue:
    yes: bool
    dry_run: bool
    as_json: bool

    @property
    def asks(self) -> bool:
        return not (self.yes or self.dry_run)

    def agrees(self, verb: str, count: int, plan: list[str]) -> bool:
        if self.as_json and (self.dry_run or not count):
            print_json({"count": count, "dry_run": self.dry_run})
        if not count:
            print(f"Nothing to {verb.lower()}.", file=sys.stderr if self.as_json else sys.stdout)
            return False
        return confirmed(plan, f"{verb} {count:,}?", yes=self.yes, dry_run=self.dry_run, as_json=self.as_json)

    def report(self, text: str, result: dict[str, Any], refusals: Counter[str]) -> None:
        print_json(result) if self.as_json else print(safe(text))
        for cause, count in refusals.items():
            complain(f"{counted(count, 'message')} not moved: {cause}")
        if refusals:
            raise typer.Exit(1)

    def done(self, verb: str, moved: Moved, more: str = "") -> None:
        self.report(f"{verb} {counted(moved.count)}.{more * bool(moved.count)}", plain(moved), moved.refusals)


def replay(
    service: o.Service = None,
    queue: o.Queue = None,
    ids: o.Ids = None,
    groups: o.Groups = None,
    key: o.Key = None,
    since: o.Since = None,
    search: o.Search = None,
    everything: o.All = False,
    limit: o.Limit = None,
    rate: Annotated[float | None, typer.Option("--rate", help="At most this many a second.")] = None,
    to: o.To = None,
    note: o.Note = None,
    yes: YesOption = False,
    dry_run: DryRunOption = False,
    as_json: JsonOption = False,
    assume: o.Assume = False,
    url: UrlOption = None,
) -> None:
    """Send dead letters back to the service that failed, with a fresh retry budget."""
    dead, dialogue = DeadLetters(service, url, queue=queue, assume_no_limit=assume), Dialogue(yes, dry_run, as_json)
    selection = o.select(ids, groups, key, since, search)
    o.require_choice(selection, everything or bool(limit))
    check_rate(rate)
    with progress_bar("Reading") as progress:
        plan = run_async(dead.plan(selection, limit=limit, to=to, pin=dialogue.asks, progress=progress))
    _check_found(plan, ids, groups, limit)
    targets = [f"  {count:,} to {name or 'no known queue: name one with --to'}" for name, count in plan.queues.items()]
    lines = [f"Replay {counted(plan.count)} from {dead.queue}:", *plan_lines(plan), *targets]
    if dialogue.agrees("Replay", plan.count, lines):
        with progress_bar("Replaying") as progress:
            moved = run_async(
                dead.replay(plan.selection, limit=plan.count, rate=rate, to=to, note=note, progress=progress)
            )
        dialogue.done("Replayed", moved)


def discard(
    service: o.Service = None,
    queue: o.Queue = None,
    ids: o.Ids = None,
    groups: o.Groups = None,
    key: o.Key = None,
    since: o.Since = None,
    search: o.Search = None,
    everything: o.All = False,
    limit: o.Limit = None,
    note: o.Note = None,
    yes: YesOption = False,
    dry_run: DryRunOption = False,
    as_json: JsonOption = False,
    assume: o.Assume = False,
    url: UrlOption = None,
) -> None:
    """Remove dead letters. They can be restored for 30 days."""
    dead, dialogue = DeadLetters(service, url, queue=queue, assume_no_limit=assume), Dialogue(yes, dry_run, as_json)
    selection = o.select(ids, groups, key, since, search)
    o.require_choice(selection, everything)
    with progress_bar("Reading") as progress:
        plan = run_async(dead.plan(selection, limit=limit, pin=dialogue.asks, progress=progress))
    _check_found(plan, ids, groups, limit)
    if dialogue.agrees("Discard", plan.count, [f"Discard {counted(plan.count)} from {dead.queue}:", *plan_lines(plan)]):
        with progress_bar("Discarding") as progress:
            moved = run_async(dead.discard(plan.selection, limit=plan.count, note=note, progress=progress))
        source = shlex.join([service] if service else ["--queue", dead.queue])
        dialogue.done(
            "Discarded", moved, f" To undo it within 30 days: leveret dead restore {source} --action {moved.action}"
        )


def edit(
    id: Annotated[str, typer.Option("--id", help="The message id or ref of one dead letter.")],
    service: o.Service = None,
    queue: o.Queue = None,
    file: Annotated[
        str | None, typer.Option("--file", help="The new body; - is standard input. Default: $EDITOR.")
    ] = None,
    content_type: Annotated[str | None, typer.Option("--content-type", help="Correct the content type too.")] = None,
    to: o.To = None,
    note: o.Note = None,
    yes: YesOption = False,
    dry_run: DryRunOption = False,
    as_json: JsonOption = False,
    assume: o.Assume = False,
    url: UrlOption = None,
) -> None:
    """Send a corrected copy under a new id. The original can be restored for 30 days."""
    dead, dialogue = DeadLetters(service, url, queue=queue, assume_no_limit=assume), Dialogue(yes, dry_run, as_json)
    with progress_bar("Reading") as progress:
        letter = run_async(dead.get(id, progress=progress))
    with _opened(file) if file else _in_editor(letter, may_be_same=bool(content_type), keep=dry_run) as source:
        body = source.read(limits.BODY_BYTES + 1)
        lines = [
            f"Replace the dead letter {letter.ref} with a corrected copy:",
            *correction_diff(letter, body, content_type),
        ]
        if dialogue.agrees("Send", 1, lines):
            moved = run_async(dead.edit(letter.ref, body, content_type=content_type, to=to, note=note))
            dialogue.done("Corrected", moved, f" The copy's id is {moved.new_id}.")


def restore(
    service: o.Service = None,
    queue: o.Queue = None,
    action: Annotated[str | None, typer.Option("--action", help="Undo this discard or edit; see `history`.")] = None,
    ids: o.Ids = None,
    groups: o.Groups = None,
    key: o.Key = None,
    since: o.Since = None,
    search: o.Search = None,
    everything: o.All = False,
    note: o.Note = None,
    yes: YesOption = False,
    dry_run: DryRunOption = False,
    as_json: JsonOption = False,
    assume: o.Assume = False,
    url: UrlOption = None,
) -> None:
    """Make discarded or edited originals dead letters again."""
    dead, dialogue = DeadLetters(service, url, queue=queue, assume_no_limit=assume), Dialogue(yes, dry_run, as_json)
    selection = o.select(ids, groups, key, since, search)
    o.require_choice(selection, everything or action is not None, "--action, --id, --group, --key, --since")
    with progress_bar("Reading") as progress:
        letters = run_async(dead.restorable(selection, action=action, progress=progress))
    if not letters and (action or ids):
        named = run_async(dead.history(action=action, id=ids[0] if ids and len(ids) == 1 else None))
        if not any(each.kind in ("discard", "edit") for each in named):
            raise LeveretError("no discard or edit has that action or id: see `leveret dead history`")
    _put_back(dead, letters, dialogue, "Restore", "Restored", note)


def import_letters(
    file: Annotated[str, typer.Option("--file", help="What `export` wrote; - is standard input.")],
    service: o.Service = None,
    queue: o.Queue = None,
    note: o.Note = None,
    yes: YesOption = False,
    dry_run: DryRunOption = False,
    as_json: JsonOption = False,
    assume: o.Assume = False,
    url: UrlOption = None,
) -> None:
    """Make an export's messages dead letters again, ready to replay. Those already in the queue are skipped."""
    dead, dialogue = DeadLetters(service, url, queue=queue, assume_no_limit=assume), Dialogue(yes, dry_run, as_json)
    with _opened(file) as source, progress_bar("Reading") as progress:
        letters = run_async(dead.importable(source, progress=progress))
    _put_back(dead, letters, dialogue, "Import", "Imported", note)


def _put_back(dead: DeadLetters, letters: Spool, dialogue: Dialogue, verb: str, past: str, note: str | None) -> None:
    lines = [f"{verb} {counted(len(letters))} to {dead.queue}:", *plan_lines(dead.summarize(letters))]
    if dialogue.agrees(verb, len(letters), lines):
        with progress_bar("Sending") as progress:
            moved = run_async(dead.put_back(letters, note=note, progress=progress))
        dialogue.done(past, moved)


def _check_found(plan: Plan, ids: list[str] | None, groups: list[str] | None, limit: int | None) -> None:
    if not plan.count and (ids or groups):
        raise LeveretError("no dead letter has that id or group: see `leveret dead list`, or `history` if it has gone")
    # No error, since a command that was killed must be able to finish.
    if plan.count != limit and plan.count < len(set(ids or ())):
        complain(f"some of those ids match nothing: only {counted(plan.count)} found")
    if plan.count != limit and (unmatched := set(groups or ()) - {each.group for each in plan.groups}):
        complain(f"nothing matches in the group {', '.join(sorted(unmatched))}")


@contextmanager
def _opened(path: str) -> Iterator[IO[bytes]]:
    if path == "-":
        yield sys.stdin.buffer
        return
    try:
        file = open(path, "rb")  # noqa: SIM115
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    with file:
        yield file


@contextmanager
def _in_editor(letter: Letter, *, may_be_same: bool, keep: bool) -> Iterator[IO[bytes]]:
    """The edited file. It is kept after a dry run, or if anything goes wrong, so that no typing is lost."""
    text = body_text(letter)
    if text is None:
        raise UsageError("this body is not text: take it from `export`, correct it, and pass it with --file")
    handle, name = tempfile.mkstemp(prefix="leveret-", suffix=".json" if text.startswith(("{", "[")) else ".txt")
    with open(handle, "wb") as file:
        file.write(text.encode())
    editor = os.environ.get("VISUAL") or os.environ.get("EDITOR") or "vi"
    try:
        subprocess.run([*shlex.split(editor), name], check=True)
        if Path(name).read_bytes().strip() == text.encode().strip() and not may_be_same:
            raise InvalidMessage("the body was not changed, so nothing was sent: to send it as it is, use `replay`")
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        Path(name).unlink(missing_ok=True)
        if isinstance(error, InvalidMessage):
            raise
        raise LeveretError(f"the editor {editor!r} failed, so nothing was sent: set EDITOR, or use --file") from None
    try:
        with _opened(name) as source:
            yield source
    except BaseException:
        keep = True
        raise
    finally:
        if keep:
            complain(f"your edit is kept in {name}: pass it with --file")
        else:
            Path(name).unlink()
