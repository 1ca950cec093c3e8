"""The queue on which a caller gets its results, and the form of an error result."""

import asyncio
import logging
from contextlib import suppress
from typing import Any, NoReturn

from leveret import envelope
from leveret.broker import properties
from leveret.broker.interface import Broker, Connection
from leveret.broker.message import Delivery, Message
from leveret.clock import resolve
from leveret.codec import Decoder
from leveret.errors import BrokerError, BrokerUnavailable, CommandError, LeveretError
from leveret.sending.composer import new_id
from leveret.sending.link import Link
from leveret.sending.settings import Settings
from leveret.topology import Binding, Exchange, Queue, Route

log = logging.getLogger("leveret")

# Classic, because a quorum queue for every short-lived caller would wear the broker out.
RESULT_QUEUE_ARGUMENTS = {"x-queue-type": "classic", "x-expires": 60_000}
# Asked about a queue whose node is down, RabbitMQ 3 refuses, but 4 does not answer.
DEAD_QUEUE_AFTER = 3
NOBODY = "leveret.nobody"  # the `reply_to` of a command whose result nobody wants

_ANYTHING = Decoder(Any)


class ResultQueue:
    """Durable and not exclusive, so that results wait in it while the caller reconnects."""

    def __init__(self, broker: Broker, settings: Settings) -> None:
        self.key = f"{settings.name}.results.{new_id()}"
        self.pending: dict[str | None, asyncio.Future[Any]] = {}
        self._clock = broker.clock
        self._settings = settings
        self._queue = Queue(self.key, RESULT_QUEUE_ARGUMENTS)
        self._abandoned: list[str] = []
        self._connection: Connection | None = None
        self.link = Link(broker, f"{settings.name} (results)", self._serve)

    async def close(self) -> None:
        for future in self.pending.values():
            resolve(future, BrokerUnavailable("the client was closed before the result came"))
        if self.link.is_up and self._connection:
            try:
                async with asyncio.timeout(1):
                    await (await self._connection.channel()).remove(self._queue)
            except (BrokerError, TimeoutError):
                log.debug("the queue %r is left to expire", self._queue.name)
        await self.link.close()

    async def _serve(self, connection: Connection) -> NoReturn:
        self._connection = connection
        channel = await connection.channel()
        try:
            async with asyncio.timeout(DEAD_QUEUE_AFTER if self.link.times_up else None):
                await channel.declare(self._queue)
        except (BrokerUnavailable, TimeoutError) as error:
            if not connection.closed.done():
                self._abandoned.append(self._queue.name)
                # Its node is down. The key stays, so results that are still to come reach a new queue.
                self._queue = Queue(f"{self.key}.{new_id()[:8]}", RESULT_QUEUE_ARGUMENTS)
            raise BrokerUnavailable(str(error) or "the node that holds its queue does not answer") from None
        exchange = self._settings.names.commands
        if self._settings.declare:
            await channel.declare(Exchange(exchange))
        await channel.declare(Route(Binding(exchange, self.key), self._queue.name))
        await channel.consume(self._queue.name, 1000, self._receive)
        self.link.mark_up()
        while self._abandoned:
            # While a dead queue is bound, RabbitMQ 4 nacks every result, and workers send it again and again.
            with suppress(BrokerError):
                spare = await connection.channel()
                await spare.remove(Route(Binding(exchange, self.key), self._abandoned[-1]))
                spare.close()
            if connection.closed.done():
                break
            self._abandoned.pop()
        await self._clock.wait(channel.closed)
        raise channel.closed.result()

    def _receive(self, deliveries: list[Delivery]) -> None:
        for delivery in deliveries:
            if future := self.pending.get(delivery.text(properties.CORRELATION_ID)):
                resolve(future, delivery)
            delivery.channel.ack(delivery)


def read_error(result: Message) -> CommandError | None:
    """The error that a result reports, if it does. Other libraries' error bodies take any shape."""
    if envelope.text_header(result, envelope.STATUS) != "error":
        return None
    try:
        body = envelope.read_payload(result, _ANYTHING)
    except LeveretError:
        body = result.body.decode(errors="replace")
    if isinstance(body, dict):
        return CommandError(body.get("message", body), type=str(body.get("type") or "CommandError"))
    return CommandError(body)
