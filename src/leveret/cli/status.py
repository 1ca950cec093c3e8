"""`leveret status`."""

from dataclasses import asdict

import typer
from rich.table import Column, Table
from rich.text import Text

from leveret.cli.common import JsonOption, UrlOption, run_async
from leveret.cli.terminal import out, print_json, safe
from leveret.ops.status import status as read_status

_FIGURES = {
    "workers": "workers",
    "ready": "ready",
    "unacked": "unacked",
    "in/s": "in_rate",
    "acked/s": "ack_rate",
    "delayed": "delayed",
    "dead": "dead",
}


def status(url: UrlOption = None, as_json: JsonOption = False) -> None:
    """Show each service's depth, workers, rates, and delayed and dead messages."""
    services = run_async(read_status(url))
    if as_json:
        for service in services:
            print_json(asdict(service))
        return
    if not services:
        out.print("There is no service on this bus yet.")
        return
    figures = (Column(title, justify="right", no_wrap=True) for title in _FIGURES)
    table = Table(Column("service", overflow="fold"), Column("state", no_wrap=True), *figures, box=None, pad_edge=False)
    for service in services:
        state = Text(service.state, style="red" if service.state in ("stopped", "down") else "")
        values = (getattr(service, name) for name in _FIGURES.values())
        table.add_row(Text(safe(service.service)), state, *("-" if each is None else f"{each:,.0f}" for each in values))
    out.print(table)


def register(app: typer.Typer) -> None:
    app.command()(status)
