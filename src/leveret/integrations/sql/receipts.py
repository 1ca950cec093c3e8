"""The inbox table: claim messages, keep a command's result, and forget what is old."""

import math
from collections import defaultdict
from collections.abc import Collection
from datetime import timedelta
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, Table, delete, false, select, tuple_, update
from sqlalchemy.dialects import postgresql, sqlite

from leveret.integrations.sql import tables

SWEEP_EVERY = 60
SWEPT_ROWS = 1000


class Receipt(NamedTuple):
    service: str
    key: str
    message_id: str


class Receipts:
    def __init__(self, table: Table, keep: timedelta | None) -> None:
        self._table = table
        self._identity = table.c.service, table.c.key, table.c.message_id
        self._keep = keep
        self._sweep_at: dict[str, float] = defaultdict(lambda: -math.inf)
        self._claims = {
            name: insert(table).on_conflict_do_nothing().returning(*self._identity)
            for name, insert in (("postgresql", postgresql.insert), ("sqlite", sqlite.insert))
        }

    def claim(self, connection: Connection, receipts: Collection[Receipt], now: float) -> set[Receipt]:
        """Those that are new. If another transaction holds one, this waits to see whether it commits."""
        if not receipts:
            if connection.dialect.name == "sqlite":  # its driver begins the transaction only at the first write
                connection.execute(delete(self._table).where(false()))
            return set()
        # Sorted, so that two batches cannot wait for each other.
        rows = [each._asdict() | {"handled_at": tables.moment(now)} for each in sorted(receipts)]
        return {Receipt(*row) for row in connection.execute(self._claims[connection.dialect.name], rows)}

    def keep_result(self, connection: Connection, receipt: Receipt, body: bytes, content_type: str) -> None:
        connection.execute(update(self._table).where(self._is(receipt)).values(result=body, result_type=content_type))

    def result(self, connection: Connection, receipt: Receipt) -> tuple[bytes, str] | None:
        c = self._table.c
        found = select(c.result, c.result_type).where(self._is(receipt), c.result.is_not(None))
        row = connection.execute(found).first()
        return (row.result, row.result_type) if row else None

    def sweep_is_due(self, service: str, now: float) -> bool:
        """True for one caller, who then sweeps."""
        if self._keep is None or now < self._sweep_at[service]:
            return False
        self._sweep_at[service] = now + SWEEP_EVERY
        return True

    def sweep(self, connection: Connection, service: str, now: float) -> None:
        """Delete a short run of one service's old receipts. If more are left, the next sweep is due at once."""
        assert self._keep
        c, cutoff = self._table.c, tables.moment(max(now - self._keep.total_seconds(), 0))
        old = select(*self._identity).where(c.service == service, c.handled_at < cutoff).order_by(c.handled_at)
        old = old.limit(SWEPT_ROWS).with_for_update(skip_locked=True).correlate(None)
        if connection.execute(delete(self._table).where(tuple_(*self._identity).in_(old))).rowcount == SWEPT_ROWS:
            self._sweep_at[service] = now

    def _is(self, receipt: Receipt) -> ColumnElement[bool]:
        return tuple_(*self._identity) == tuple(receipt)
