"""Who did what to a queue's dead letters, and the originals that can be restored: two streams beside it.

Their names, arguments and records are a stored format: docs/dead-letters.md describes it.
"""

import base64
import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from leveret.broker import properties
from leveret.broker.message import Delivery, Message
from leveret.clock import Signal
from leveret.envelope import number_header, text_header
from leveret.errors import BrokerUnavailable, LeveretError
from leveret.ops import transfer
from leveret.ops.dead.letter import Letter, moment
from leveret.ops.dead.visit import Visit
from leveret.sending.composer import new_id
from leveret.topology import Queue

Kind = Literal["replay", "edit", "discard", "restore", "import"]

FORMAT = 1
HISTORY_DAYS = 365
ORIGINAL_DAYS = 30

_ACTION, _REF = b"leveret-action", b"leveret-ref"
_HEAD, _PROPERTIES_SIZE = b"leveret-head", b"leveret-properties-size"
_EXCHANGE, _KEY = b"leveret-exchange", b"leveret-key"


@dataclass(frozen=True, slots=True)
class Entry:
    """One letter that an action moved."""

    ref: str
    id: str | None
    key: str
    new_id: str | None = None  # of an edit's corrected copy
    undoes: str | None = None  # for a restore, the action that had removed it


@dataclass(kw_only=True)
class Action:
    """One replay, edit, discard, restore or import."""

    action: str
    kind: Kind
    who: str
    time: datetime | None
    what: str  # the selection, in words
    note: str | None
    count: int = 0
    finished: bool = False  # if not, it is still running or was interrupted
    letters: list[Entry] = field(default_factory=list)


def streams(queue: str) -> tuple[Queue, Queue]:
    """The history and the originals of a dead-letter queue."""

    def stream(name: str, days: int) -> Queue:
        # Retention removes whole segments, and the default of 500 MB would keep a quiet stream for ever.
        arguments = {"x-queue-type": "stream", "x-max-age": f"{days}D", "x-stream-max-segment-size-bytes": 20_000_000}
        return Queue(f"{queue}.{name}", arguments)

    return stream("history", HISTORY_DAYS), stream("originals", ORIGINAL_DAYS)


class History:
    def __init__(self, visit: Visit, queue: str) -> None:
        self._visit = visit
        self._history, self._originals = streams(queue)

    async def begin(self, kind: Kind, who: str, what: str, note: str | None) -> str:
        """Record an action before it moves anything, and return its id."""
        for stream in (self._history, self._originals) if kind in ("edit", "discard") else (self._history,):
            if not await self._visit.state(stream.name):
                await self._visit.declare(stream)
        action = new_id()[:12]
        time = round(self._visit.clock.wall() * 1000)
        await self._write("begin", action, kind=kind, who=who, time=time, what=what, note=note)
        return action

    async def add(self, action: str, letters: Iterable[tuple[Letter, dict[str, str]]]) -> None:
        entries = [{"ref": each.ref, "id": each.id, "key": each.key, **more} for each, more in letters]
        await self._write("letters", action, letters=entries)

    async def end(self, action: str) -> None:
        await self._write("end", action)

    def original(self, action: str, letter: Letter) -> Message:
        """A record of the whole message. RabbitMQ 3 drops some header types in a stream, so they go as bytes."""
        message = letter.message
        # The properties ride in a header as far as they fit, since the body may be at the broker's limit.
        fitting = self._visit.room * 2 // 3 - 1000
        headers = {
            _ACTION: action.encode(),
            _REF: letter.ref.encode(),
            _EXCHANGE: base64.b64encode(properties.short("an exchange", message.exchange)),
            _KEY: base64.b64encode(properties.short("a key", message.key)),
            _HEAD: base64.b64encode(message.raw[:fitting]),
        }
        entries = {name: properties.text_value(value) for name, value in headers.items()}
        entries[_PROPERTIES_SIZE] = properties.encode_value(len(message.raw))
        return _record(self._originals, "original", message.raw[fitting:] + message.body, entries)

    async def send(self, record: Message) -> None:
        if error := (await transfer.publish_all(self._visit.publisher, [record], self._visit.clock))[0]:
            raise error

    async def actions(self, keep: Callable[[Action, Entry], object]) -> list[Action]:
        """Every action, oldest first, with those of its letters that `keep` chooses."""
        found: dict[str, Action] = {}

        def take(delivery: Delivery) -> None:
            with suppress(ValueError, KeyError, TypeError):  # not a record
                record, kind = json.loads(delivery.body), delivery.text(properties.TYPE)
                if kind == "begin":
                    told = {name: record[name] for name in ("action", "kind", "who", "what", "note")}
                    found[record["action"]] = Action(**told, time=moment(record["time"] / 1000))
                    return
                action = found[record["action"]]
                action.finished |= kind == "end"
                for each in record.get("letters", ()):
                    entry = Entry(each["ref"], each["id"], each["key"], each.get("new_id"), each.get("undoes"))
                    action.count += 1
                    if keep(action, entry):
                        action.letters.append(entry)

        await self._read(self._history, take)
        return list(found.values())

    async def originals(self, look: Callable[[Letter, str], object]) -> None:
        """Show `look` each original, oldest first, with the action that removed it."""

        def take(record: Delivery) -> None:
            if record.text(properties.TYPE) == "original":
                exchange, key, head = (base64.b64decode(text_header(record, n) or "") for n in (_EXCHANGE, _KEY, _HEAD))
                whole, size = head + record.body, int(number_header(record, _PROPERTIES_SIZE))
                names = (properties.text(each) or "" for each in (exchange, key))
                twin = (text_header(record, _REF) or "").partition("-")[2]
                message = Message(next(names), next(names), whole[:size], whole[size:])
                look(Letter(message, int(twin or 1)), text_header(record, _ACTION) or "")

        await self._read(self._originals, take)

    async def _write(self, kind: str, action: str, /, **content: Any) -> None:
        body = json.dumps({"format": FORMAT, "action": action, **content}, separators=(",", ":")).encode()
        await self.send(_record(self._history, kind, body))

    async def _read(self, stream: Queue, take: Callable[[Delivery], None]) -> None:
        """AMQP does not tell where a stream ends, so this appends a mark and reads up to it."""
        if not await self._visit.state(stream.name):
            return
        mark, moved = new_id().encode(), Signal()
        seen, ended = 0, False
        failure: Exception | None = None

        def receive(deliveries: list[Delivery]) -> None:
            nonlocal seen, ended, failure
            try:
                for delivery in deliveries:
                    ended = ended or delivery.body == mark
                    if not ended:
                        take(delivery)
                    delivery.channel.ack(delivery)
            except Exception as error:
                ended, failure = True, error
            seen += len(deliveries)
            moved.fire()

        await self.send(_record(stream, "mark", mark))
        async with self._visit.channel() as channel:
            await channel.consume(stream.name, 1000, receive, {"x-stream-offset": "first"})
            while not ended:
                before = seen
                await self._visit.clock.wait(moved.next(), channel.closed, timeout=transfer.CONFIRM_SECONDS)
                if not channel.is_open:
                    raise channel.closed.result()
                if seen == before:
                    raise BrokerUnavailable(f"the stream {stream.name!r} has stopped delivering: try again")
        if isinstance(failure, LeveretError):
            raise failure
        if failure:
            raise LeveretError(f"the stream {stream.name!r} holds a record that cannot be read: {failure!r}")


def _record(stream: Queue, kind: str, body: bytes, entries: properties.Entries | None = None) -> Message:
    fields: properties.Fields = [None] * 14
    fields[properties.TYPE], fields[properties.DELIVERY_MODE] = kind.encode(), properties.PERSISTENT
    fields[properties.HEADERS] = properties.join_table(entries) if entries else None
    return Message("", stream.name, properties.join(fields), body)
