"""One run of a handler behind the inbox. Written once, for a sync session: an async one lends its own."""

import inspect
import logging
from typing import Any, Self

from sqlalchemy import Connection, Integer, event, literal_column, select
from sqlalchemy.orm import Session

from leveret import codec, limits
from leveret.broker import properties
from leveret.context import BatchContext, Context
from leveret.envelope import result_format
from leveret.errors import CommandError, UsageError
from leveret.integrations.sql.database import check_database, describe
from leveret.integrations.sql.outbox import Outbox
from leveret.integrations.sql.receipts import Receipt, Receipts
from leveret.integrations.sql.tables import escaped

log = logging.getLogger("leveret")

_ANYTHING = select(literal_column("1", Integer))
_NO_COMMIT = "the inbox commits when the handler returns: call session.flush(), not commit()"


class Attempt:
    def __init__(self, receipts: Receipts, outbox: Outbox, payload: Any, context: Context) -> None:
        self.payload = payload
        self.result: Any = None
        self._receipts = receipts
        self._outbox = outbox
        self._context = context
        self._service = escaped(context._scope.service)
        self._now = context._scope.sender.clock.wall()
        # What middleware has published so far is its own, and goes the usual way.
        self._starts = [(each, len(each._open_outputs())) for each in dict.fromkeys([context, *context._messages()])]
        self._may_commit = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """The outputs are in the outbox or rolled back. Middleware that catches the error must not send them."""
        for each, start in self._starts:
            if each._outputs:
                del each._outputs[start:]

    def begin(self, session: Session) -> bool:
        """Claim the messages, and say whether any is left for the handler."""
        self._connection = connection = session.connection()
        self._transaction = session.get_transaction()
        check_database(connection)
        messages = self._context._messages()  # an earlier run may have shortened `items`
        receipts = [self._receipt(each) for each in messages]
        new = self._receipts.claim(connection, set(filter(None, receipts)), self._now)
        kept = []
        for position, receipt in enumerate(receipts):
            if receipt is None or receipt in new:
                new.discard(receipt)  # a batch may hold a message twice
                kept.append(position)
            else:
                log.info("%s: %r (id %s) was handled before, and is skipped", *receipt)
        if not kept:
            self._recall_result()
            return False
        if isinstance(self._context, BatchContext):
            self.payload = [self.payload[position] for position in kept]
            self._context._items = [messages[position] for position in kept]
        event.listen(session, "before_commit", self._guard_commit)
        event.listen(connection, "commit", self._guard_connection)
        return True

    def finish(self, session: Session, result: Any) -> None:
        """Add all that must commit with the handler's own work."""
        if inspect.isawaitable(result):
            raise UsageError("the handler returned work that is still to be awaited: make it an async def")
        if isinstance(result, CommandError):  # as if raised: with a receipt, a repeat would be told of a success
            raise result
        if session.get_transaction() is not self._transaction or not session.is_active:
            raise UsageError(
                "the handler's transaction was rolled back, but it returned as if all were well: "
                "raise an error, or put what may fail in session.begin_nested()"
            )
        # This raises if the worker has given up on the attempt, as on a thread that outlasts its timeout.
        outputs = [output for each, start in self._starts for output in each._open_outputs()[start:]]
        for message, needs_receiver in outputs:
            self._outbox._add(session, message, needs_receiver)
        self.result = result
        if result is not None and (receipt := self._awaited_receipt()):
            content_type = result_format(self._context._delivery)
            self._receipts.keep_result(self._connection, receipt, codec.encode(result, content_type), content_type)
        elif not outputs and self._connection.dialect.name == "postgresql":
            # After an error that the handler swallowed, COMMIT would roll back and report success.
            self._connection.execute(_ANYTHING)
        self._may_commit = True

    def sweep_is_due(self) -> bool:
        return self._receipts.sweep_is_due(self._service, self._now)

    def sweep(self, session: Session) -> None:
        try:
            with session.get_bind().engine.begin() as connection:
                self._receipts.sweep(connection, self._service, self._now)
        except Exception as error:  # the message is handled, whatever happens here
            log.warning("%s: old inbox rows could not be deleted: %s", self._service, describe(error))

    def _guard_commit(self, session: Session) -> None:
        # It would store the receipt, and a failure after it would then be skipped as a repeat.
        if not (self._may_commit or session.in_nested_transaction()):
            raise UsageError(_NO_COMMIT)

    def _guard_connection(self, connection: Connection) -> None:
        if not self._may_commit:
            connection.invalidate()  # after a failed commit, SQLAlchemy would not roll back
            raise UsageError(_NO_COMMIT)

    def _receipt(self, message: Context) -> Receipt | None:
        return Receipt(self._service, escaped(message.key), escaped(message.id)) if message.id else None

    def _awaited_receipt(self) -> Receipt | None:
        """The receipt of a command whose result somebody has asked for."""
        return self._receipt(self._context) if self._context._delivery.text(properties.REPLY_TO) else None

    def _recall_result(self) -> None:
        """The worker may have died between the commit and the result, so a repeat gets the same one."""
        receipt = self._awaited_receipt()
        if stored := receipt and self._receipts.result(self._connection, receipt):
            body, content_type = stored
            same = content_type == result_format(self._context._delivery)
            self.result = body if same else codec.Decoder(Any, max(len(body), limits.BODY_BYTES)).decode(*stored)
