"""Learn a queue's arguments over AMQP alone: each refused redeclare names one that differs, and its value."""

import re
from collections.abc import Awaitable, Callable
from typing import Any

from leveret.errors import TopologyMismatch
from leveret.ops.inventory import QueueInfo
from leveret.ops.migration.model import MigrationBlocked
from leveret.topology import Queue

_DIFFERENCE = re.compile(r" exists with (\S+) = (?:none|(?:the value )?'?(.*?)'?(?: of type '(\w+)')?), but ")


async def probe_queue(name: str, declare: Callable[[Queue], Awaitable[None]]) -> QueueInfo:
    """The queue must exist, or this would make it."""
    arguments: dict[str, Any] = {}
    while True:
        try:
            await declare(Queue(name, arguments))
        except TopologyMismatch as error:
            found = _DIFFERENCE.search(str(error))
        else:
            return QueueInfo(name=name, type=arguments.get("x-queue-type", "classic"), arguments=arguments)
        if found and found[1] == "auto_delete":
            return QueueInfo(name=name, type="classic", arguments={}, auto_delete=True)
        if not found or found[1] in arguments or not found[1].startswith("x-"):
            raise MigrationBlocked(
                f"AMQP alone cannot tell how {name!r} was declared, as it is not durable or its name is long: "
                "this queue needs the management API"
            )
        # An absent value can differ only from the vhost's default queue type.
        arguments[found[1]] = "classic" if found[2] is None else _typed(found[2], found[3])


def _typed(text: str, type: str | None) -> Any:
    if type == "bool" or text in ("True", "False"):  # the embedded bus names no types
        return text.lower() == "true"
    return int(text) if type != "longstr" and re.fullmatch(r"-?\d+", text) else text
