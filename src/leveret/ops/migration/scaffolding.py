"""What a migration keeps on the broker while it is under way. Nothing else records how far it has come.

These names and arguments are a stored format: docs/migration.md lists them.
"""

import hashlib
import json
import re
import shlex
from collections.abc import Iterable
from typing import NamedTuple

from leveret.errors import UsageError
from leveret.keys import check_name
from leveret.topology import MOVED_SUFFIX, Binding, Exchange

NAME_BYTES = 215  # leaves room for the longest two suffixes

LOCK, HOLDING, TEMPLATE, BY_NAME = ".leveret-lock", ".leveret-holding", ".leveret-template", ".leveret-by-name"
_OLD, _NEW = "x-leveret-old", "x-leveret-new"
_OURS = re.compile(
    r"\.leveret-(lock(\.\d)?|holding|template|by-name|unreported|moved|(switch|onward|record)\.[0-9a-f]{8})\Z"
)


class Hop(NamedTuple):
    """One move of bindings and messages. Keeping a name takes two."""

    old: str
    new: str

    @property
    def switch(self) -> Exchange:
        """Feeds the old queue while that is bound to it, and from then on `onward`."""
        return self._exchange("switch", {"alternate-exchange": self.onward.name})

    @property
    def onward(self) -> Exchange:
        """Feeds the new queue. It stays until the old queue is gone, as the sign of an unfinished hop."""
        return self._exchange("onward", {})

    @property
    def moved(self) -> Exchange:
        """Brings copies to the new queue alone, whatever their keys."""
        return Exchange(self.new + MOVED_SUFFIX, "fanout")

    @property
    def by_name(self) -> Exchange:
        """A worker's note that somebody publishes to the old queue by name."""
        return Exchange(self.old + BY_NAME, "fanout")

    @property
    def unreported(self) -> Exchange:
        """A drain's note that it has moved messages that came by name, until a report has said so."""
        return Exchange(self.old + ".leveret-unreported", "fanout")

    def record(self, bindings: Iterable[Binding]) -> Exchange:
        """Says which bindings the switch has, to a run that cannot list them."""
        return self._exchange("record", {}, *sorted(map(identity, bindings)))

    def _exchange(self, role: str, arguments: dict[str, str], *more: str) -> Exchange:
        digest = hashlib.sha256("\n".join((self.new, *more)).encode(errors="surrogateescape")).hexdigest()[:8]
        return Exchange(f"{self.old}.leveret-{role}.{digest}", "fanout", {_OLD: self.old, _NEW: self.new, **arguments})


class Unfinished(NamedTuple):
    """A migration that was begun. `new` equals `old` if it keeps the name."""

    old: str
    new: str

    @property
    def command(self) -> str:
        return shlex.join(["leveret", "migrate", *dict.fromkeys(self)])


def identity(binding: Binding) -> str:
    return json.dumps([binding.exchange, binding.key, dict(binding.arguments)], sort_keys=True, default=repr)


def records_of(hop: Hop, exchanges: Iterable[Exchange]) -> list[Exchange]:
    prefix = f"{hop.old}.leveret-record."
    return [each for each in exchanges if each.name.startswith(prefix) and each.arguments.get(_NEW) == hop.new]


def is_scaffolding(name: str) -> bool:
    return _OURS.search(name) is not None


def check_queue_name(what: str, name: str) -> None:
    check_name(what, name, NAME_BYTES)
    if name.startswith("amq.") or is_scaffolding(name) or re.search("[\r\n]", name):
        raise UsageError(f"{what} cannot start with amq., hold a line break or be a migration's own, like {name!r}")


def unfinished(queues: Iterable[str], exchanges: Iterable[Exchange]) -> list[Unfinished]:
    kept = {name.removesuffix(suffix) for name in queues for suffix in (HOLDING, TEMPLATE) if name.endswith(suffix)}
    found = {Unfinished(name, name) for name in kept}
    for exchange in exchanges:
        old, new = exchange.arguments.get(_OLD), exchange.arguments.get(_NEW)
        if is_scaffolding(exchange.name) and isinstance(old, str) and isinstance(new, str):
            found.add(Unfinished(old.removesuffix(HOLDING), new.removesuffix(HOLDING)))
    return sorted(found)
