"""The relay's side of the outbox table: take a turn, read what is due, and record what became of it."""

import sqlite3
import zlib
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Table, any_, bindparam, delete, func, inspect, select, update
from sqlalchemy.dialects.postgresql import ARRAY

from leveret.broker.message import Message
from leveret.errors import UsageError
from leveret.integrations.sql import tables
from leveret.integrations.sql.database import check_database

NEW_ROWS = 2000
RETRIED_ROWS = 50  # few, since the broker refuses slowly and new rows wait meanwhile
ROUND_BYTES = 8 * 1024 * 1024
LONGEST_RETRY_DELAY = 300
FROZEN_AFTER = 60  # seconds of silence after which PostgreSQL takes a relay's turn away

_LOCK_CLASS = int.from_bytes(b"LVRT")


class Due(NamedTuple):
    position: int
    message: Message
    needs_receiver: bool
    refusals: int


class Backlog(NamedTuple):
    waiting: int
    refused: int
    oldest: datetime | None  # when the oldest of them all was written
    error: str | None  # why the first refused row was refused


class Rows:
    def __init__(self, table: Table) -> None:
        self._table = table
        self._lock = zlib.crc32(table.name.encode()) >> 1

    def check(self, connection: Connection) -> None:
        check_database(connection)
        if not inspect(connection).has_table(self._table.name, connection.schema_for_object(self._table)):
            raise UsageError(
                f"the database has no table {self._table.fullname!r}: run your migrations, or metadata.create_all"
            )

    def take_turn(self, connection: Connection, turn: ExitStack) -> bool:
        """Shut out other relays, which would mix up the order. A process that dies gives up its turn."""
        if connection.dialect.name == "postgresql":
            # A stricter level would read the table as it was before the lock.
            connection.execution_options(isolation_level="READ COMMITTED")
            patience = func.set_config("idle_in_transaction_session_timeout", f"{FROZEN_AFTER}s", True)
            return bool(connection.scalar(select(func.pg_try_advisory_xact_lock(_LOCK_CLASS, self._lock), patience)))
        # The database's own lock would stop the application while we wait for the broker, so lock an empty one.
        path = connection.exec_driver_sql("PRAGMA database_list").all()[0].file
        lock = sqlite3.connect(f"{path}-relay-{self._lock:x}", timeout=0, check_same_thread=False)
        turn.enter_context(closing(lock))
        try:
            lock.executescript("PRAGMA journal_mode = OFF; BEGIN IMMEDIATE")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                raise
            return False
        return True

    def due(self, connection: Connection, now: float) -> list[Due]:
        c = self._table.c
        positions = [
            *self._first(connection, c.retry_at <= tables.moment(now), RETRIED_ROWS),
            *self._first(connection, c.retry_at.is_(None), NEW_ROWS),
        ]
        if not positions:
            return []
        wanted = select(c.position, c.needs_receiver, c.refusals, c.exchange, c.key, c.properties, c.body)
        rows = connection.execute(wanted.where(self._among(connection, positions)).order_by(c.position)).all()
        if connection.dialect.name == "sqlite":
            connection.rollback()  # a reader that stays would hold up writers
        return [Due(at, tables.message_of(*parts), needs, refusals) for at, needs, refusals, *parts in rows]

    def settle(self, connection: Connection, sent: list[int], refused: Sequence[tuple[Due, str]], now: float) -> None:
        table = self._table
        if sent:
            connection.execute(delete(table).where(self._among(connection, sent)))
        if refused:
            changes = [_refusal(row, error, now) for row, error in refused]
            connection.execute(update(table).where(table.c.position == bindparam("at")), changes)
        connection.commit()

    def backlog(self, connection: Connection) -> Backlog:
        c = self._table.c
        rows, refused, oldest = connection.execute(
            select(func.count(), func.count(c.retry_at), func.min(c.created_at))
        ).one()
        error = connection.scalar(select(c.error).where(c.retry_at.is_not(None)).order_by(c.position).limit(1))
        if oldest:
            oldest = oldest.astimezone(UTC) if oldest.tzinfo else oldest.replace(tzinfo=UTC)
        return Backlog(rows - refused, refused, oldest, error)

    def _first(self, connection: Connection, condition: ColumnElement[bool], most: int) -> list[int]:
        c = self._table.c
        sizes = select(c.position, func.length(c.body) + func.length(c.properties)).where(condition)
        positions, room = [], ROUND_BYTES
        for position, size in connection.execute(sizes.order_by(c.retry_at, c.position).limit(most)).all():
            positions.append(position)
            if (room := room - size) <= 0:
                break
        return positions

    def _among(self, connection: Connection, positions: list[int]) -> ColumnElement[bool]:
        """Never just a range: a transaction that commits late fills the gaps in one."""
        column = self._table.c.position
        if connection.dialect.name == "sqlite":
            return column.in_(positions)
        return column == any_(bindparam("positions", positions, ARRAY(column.type)))


def _refusal(row: Due, error: str, now: float) -> Mapping[str, Any]:
    delay = min(2 ** min(row.refusals, 10), LONGEST_RETRY_DELAY)
    return {
        "at": row.position,
        "refusals": row.refusals + 1,
        "error": error.encode("ascii", "backslashreplace").decode().replace("\0", "\\x00"),
        "retry_at": tables.moment(now + delay),
    }
