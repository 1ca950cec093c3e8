"""`leveret delayed`: the messages that wait for a requeue."""

from collections import Counter
from itertools import islice
from typing import Annotated

import typer

from leveret.cli.common import JsonOption, UrlOption, run_async
from leveret.cli.confirm import DryRunOption, YesOption, progress_bar
from leveret.cli.dead import options as o
from leveret.cli.dead.change import Dialogue
from leveret.cli.dead.display import counted, table, when
from leveret.cli.terminal import print_json
from leveret.ops.dead import plain
from leveret.ops.delayed import Delayed

Service = Annotated[str, typer.Argument(help="The service whose messages these are.", show_default=False)]
Ids = Annotated[list[str] | None, typer.Option("--id", help="A message id. May be repeated.")]


def list_waiting(
    service: Service,
    ids: Ids = None,
    key: o.Key = None,
    search: o.Search = None,
    as_json: JsonOption = False,
    url: UrlOption = None,
) -> None:
    """List the messages that wait for a requeue, roughly the latest due first."""
    with progress_bar("Reading") as progress:
        waiting = run_async(Delayed(service, url).waiting(o.select(ids, None, key, None, search), progress=progress))
    if as_json:
        for each in waiting:
            print_json(plain(each))
    else:
        rows = ((each.id, each.key, when(each.due), each.requeues, each.error) for each in waiting)
        print(f"{counted(table(('ID', 'KEY', 'DUE', 'REQUEUES', 'ERROR'), rows), 'waiting message')}.")


def release(
    service: Service,
    ids: Ids = None,
    key: o.Key = None,
    search: o.Search = None,
    _: Annotated[bool, typer.Option("--all", help="Every message, which is the default.")] = False,
    limit: o.Limit = None,
    yes: YesOption = False,
    dry_run: DryRunOption = False,
    as_json: JsonOption = False,
    url: UrlOption = None,
) -> None:
    """Send waiting messages back to the service now."""
    delayed, selection = Delayed(service, url), o.select(ids, None, key, None, search)
    dialogue = Dialogue(yes, dry_run, as_json)
    with progress_bar("Reading") as progress:
        keys = Counter(each.key for each in islice(run_async(delayed.waiting(selection, progress=progress)), limit))
    lines = [f"Release {counted(keys.total(), 'waiting message')} to {service}:"]
    if dialogue.agrees("Release", keys.total(), lines + [f"  {n:,}  {name}" for name, n in keys.most_common(10)]):
        with progress_bar("Releasing") as progress:
            tally = run_async(delayed.release(selection, limit=keys.total(), progress=progress))
        result = {"count": tally.moved, "refusals": tally.refusals}
        dialogue.report(f"Released {counted(tally.moved, 'message')}.", result, tally.refusals)


def register(app: typer.Typer) -> None:
    delayed = typer.Typer(no_args_is_help=True, help="See what waits for a requeue, and hurry it after a fix.")
    delayed.command("list")(list_waiting)
    delayed.command("release")(release)
    app.add_typer(delayed, name="delayed")
