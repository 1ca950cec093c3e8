"""The options that the `dead` and `delayed` commands share."""

import re
from datetime import UTC, datetime, timedelta
from typing import Annotated

import typer

from leveret.errors import UsageError
from leveret.ops.dead import Selection

Service = Annotated[str | None, typer.Argument(help="The service whose dead letters these are.", show_default=False)]
Queue = Annotated[str | None, typer.Option("--queue", help="Another system's dead-letter queue, in place of SERVICE.")]
Assume = Annotated[
    bool,
    typer.Option(
        "--assume-no-limit",
        envvar="LEVERET_ASSUME_NO_LIMIT",
        help="Without the management API: vouch that no delivery limit applies to the queue.",
    ),
]
Ids = Annotated[list[str] | None, typer.Option("--id", help="A message id or a ref. May be repeated.")]
Groups = Annotated[list[str] | None, typer.Option("--group", help="A group, as `groups` shows it. May be repeated.")]
Key = Annotated[str | None, typer.Option("--key", help="A key, or a pattern such as order.#")]
Since = Annotated[str | None, typer.Option("--since", help="An age such as 90m or 2d, or a time in ISO 8601.")]
Search = Annotated[str | None, typer.Option("--search", help="Text in the id, key, error or body.")]
All = Annotated[bool, typer.Option("--all", help="Every message.")]
Limit = Annotated[int | None, typer.Option("--limit", min=1, help="At most this many.")]
To = Annotated[str | None, typer.Option("--to", help="Send all to this queue, whichever they failed in.")]
Note = Annotated[str | None, typer.Option("--note", help="Why, for the history.")]

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def select(
    ids: list[str] | None, groups: list[str] | None, key: str | None, since: str | None, search: str | None
) -> Selection:
    moment = None if since is None else _moment(since.strip())
    return Selection(ids=ids or None, groups=groups or None, key=key, since=moment, search=search)


def require_choice(selection: Selection, everything: bool, others: str = "--id, --group, --key, --since") -> None:
    """Nothing is moved wholesale because an option was forgotten."""
    if not everything and selection == Selection():
        raise UsageError(f"say which messages: {others}, --search, or --all")


def _moment(text: str) -> datetime:
    try:
        if age := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw])", text):
            return datetime.now(UTC) - timedelta(seconds=float(age[1]) * _SECONDS[age[2]])
        return datetime.fromisoformat(text).astimezone()
    except (ValueError, OverflowError):
        raise UsageError(
            f"--since takes an age such as 90m or 2d, or a time such as 2027-03-01T14:00, not {text!r}"
        ) from None
