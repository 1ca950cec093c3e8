"""The two tables. They are a stored format, which docs/outbox.md describes."""

import string
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote, unquote

from sqlalchemy import BigInteger, Boolean, Column, DateTime, Index, Integer, LargeBinary, MetaData, Table, Text

from leveret.broker.message import Message

OUTBOX = "leveret_outbox"
INBOX = "leveret_inbox"

_KEPT = string.punctuation.replace("%", " ")


def outbox_table(metadata: MetaData, name: str) -> Table:
    return _define(
        metadata,
        name,
        # SQLite numbers only a column whose type is spelt INTEGER.
        Column("position", BigInteger().with_variant(Integer(), "sqlite"), primary_key=True),
        Column("created_at", DateTime(timezone=True), nullable=False),
        Column("message_id", Text, nullable=False),
        Column("exchange", Text, nullable=False),
        Column("key", Text, nullable=False),
        Column("properties", LargeBinary, nullable=False),
        Column("body", LargeBinary, nullable=False),
        Column("needs_receiver", Boolean, nullable=False),
        Column("refusals", Integer, nullable=False),
        Column("error", Text),
        Column("retry_at", DateTime(timezone=True)),
        Index(f"ix_{name}_due", "retry_at", "position"),
        sqlite_autoincrement=True,
    )


def inbox_table(metadata: MetaData, name: str) -> Table:
    return _define(
        metadata,
        name,
        Column("service", Text, primary_key=True),
        Column("key", Text, primary_key=True),
        Column("message_id", Text, primary_key=True),
        Column("handled_at", DateTime(timezone=True), nullable=False),
        Column("result", LargeBinary),
        Column("result_type", Text),
        Index(f"ix_{name}_age", "service", "handled_at"),
    )


def row_of(message: Message, needs_receiver: bool, now: float) -> dict[str, Any]:
    return {
        "created_at": moment(now),
        "message_id": escaped(message.id or ""),
        "exchange": escaped(message.exchange),
        "key": escaped(message.key),
        "properties": message.raw,
        "body": message.body,
        "needs_receiver": needs_receiver,
        "refusals": 0,
    }


def message_of(exchange: str, key: str, properties: bytes, body: bytes) -> Message:
    return Message(unescaped(exchange), unescaped(key), properties, body)


def escaped(name: str) -> str:
    """AMQP names may hold any bytes, and a text column takes neither NUL nor broken UTF-8."""
    return quote(name, _KEPT, errors="surrogateescape")


def unescaped(text: str) -> str:
    return unquote(text, errors="surrogateescape")


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def _define(metadata: MetaData, name: str, *parts: Any, **options: Any) -> Table:
    defined = metadata.tables.get(f"{metadata.schema}.{name}" if metadata.schema else name)
    return Table(name, metadata, *parts, **options) if defined is None else defined
