"""Many queues at once."""

import asyncio
import ssl
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from leveret.broker import Url
from leveret.errors import LeveretError, UsageError
from leveret.ops.management import open_inventory
from leveret.ops.migration.model import Migration, Report
from leveret.ops.migration.scaffolding import is_scaffolding, unfinished
from leveret.ops.migration.steps import OnProgress, migrate

PLACEHOLDER = "{name}"
AT_ONCE = 8  # most of a small queue's time goes on watching it


async def expand(migration: Migration, url: Url = None, *, tls: ssl.SSLContext | None = None) -> list[Migration]:
    """Take `old` as a shell pattern, unless a queue has that very name, and `{name}` in `new` as each match.

    It matches classic queues that could become quorum queues, and those whose migration is half done.
    """
    names = [migration.old]
    if any(character in migration.old for character in "*?["):
        async with open_inventory(url, tls) as inventory:
            queues = await inventory.queues()
            begun = {each.old for each in unfinished((each.name for each in queues), await inventory.exchanges())}
        if migration.old not in begun | {each.name for each in queues}:
            if migration.new is not None and PLACEHOLDER not in migration.new:
                raise UsageError(f"with a pattern, NEW must hold {PLACEHOLDER}, as in '{PLACEHOLDER}.quorum'")
            if migration.bindings:
                raise UsageError("--binding describes one queue, and cannot go with a pattern")
            classic = {each.name for each in queues if each.type == "classic" and not each.is_temporary}
            names = [
                name
                for name in sorted(classic | begun)
                if fnmatchcase(name, migration.old) and not (is_scaffolding(name) or name.startswith("amq."))
            ]
    return [
        replace(migration, old=name, new=migration.new and migration.new.replace(PLACEHOLDER, name)) for name in names
    ]


async def migrate_all(
    migrations: Sequence[Migration],
    url: Url = None,
    *,
    progress: OnProgress = lambda progress: None,
    tls: ssl.SSLContext | None = None,
) -> list[Report]:
    """A report for each, in order. One that is blocked or fails does not stop the others."""
    turn = asyncio.Semaphore(AT_ONCE)

    async def one(migration: Migration) -> Report:
        async with turn:
            try:
                return await migrate(migration, url, progress=progress, tls=tls)
            except LeveretError as error:
                return Report(migration.old, migration.target, remaining=None, to_do=[str(error)])

    return list(await asyncio.gather(*map(one, migrations)))
