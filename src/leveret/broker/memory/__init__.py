"""The embedded bus behind the broker interface. It serves one process, and keeps nothing on disk."""

import asyncio
import contextvars
import heapq
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from typing import Any, ClassVar

from leveret.broker.interface import Broker, Channel, ConfirmListener, Connection, QueueState, Receiver
from leveret.broker.memory.bus import Bus, Consumer, Stored, StoredQueue, with_header
from leveret.broker.message import Delivery, Message
from leveret.clock import Alarm, Clock
from leveret.errors import BrokerError, BrokerUnavailable, ConsumerCancelled
from leveret.topology import Declaration


class MemoryBroker(Broker):
    _by_url: ClassVar[dict[str, "MemoryBroker"]] = {}

    def __init__(self, address: str = "memory://", clock: Clock | None = None) -> None:
        self.address = address
        self.clock = clock or Clock()
        self.bus = Bus(self.clock)

    @classmethod
    def named(cls, url: str) -> "MemoryBroker":
        """Everyone in the process who gives the same URL meets on the same bus."""
        return cls._by_url.setdefault(url, cls(url))

    async def connect(self, name: str) -> Connection:
        return MemoryConnection(self.bus)


class MemoryConnection(Connection):
    def __init__(self, bus: Bus) -> None:
        super().__init__()
        self.bus = bus
        self.channels: set[MemoryChannel] = set()
        self._loop = asyncio.get_running_loop()
        self._inbound: deque[Callable[[], None]] = deque()
        self._woken = False
        self._context = contextvars.copy_context()  # a socket carries no context variables either
        self._expiry = Alarm(bus.clock, self._expire)
        with bus.lock:
            bus.on_next_expiry.add(self._expiry_moved)
        self._expire()

    async def channel(self) -> Channel:
        if self.closed.done():
            raise self.closed.result()
        return MemoryChannel(self)

    async def close(self) -> None:
        self.cut(BrokerUnavailable("the connection was closed"))

    def cut(self, cause: BrokerError) -> None:
        if self.closed.done():
            return
        self.closed.set_result(cause)
        self._expiry.cancel()
        with self.bus.lock:
            self.bus.on_next_expiry.discard(self._expiry_moved)
            for channel in list(self.channels):
                channel.end(cause)
            for queue in [queue for queue in self.bus.queues.values() if queue.owner is self]:
                self.bus.remove(queue.declared)

    def post(self, callback: Callable[[], None]) -> None:
        """Run a callback later and in order on this connection's loop, as if it had come over a socket."""
        self._inbound.append(callback)
        if not self._woken:
            self._woken = True
            with suppress(RuntimeError):  # its loop has ended
                self._loop.call_soon_threadsafe(self._read, context=self._context)

    def _read(self) -> None:
        self._woken = False
        for _ in range(len(self._inbound)):
            self._inbound.popleft()()

    def _expiry_moved(self) -> None:
        self.post(self._expire)

    def _expire(self) -> None:
        if not self.closed.done():
            with self.bus.lock:
                self.bus.expire()
                self._expiry.ring_by(self.bus.next_expiry)


class MemoryChannel(Channel):
    def __init__(self, connection: MemoryConnection) -> None:
        super().__init__()
        connection.channels.add(self)
        self._connection = connection
        self._bus = connection.bus
        self._tags = count(1)
        self._published = 0
        self._unsettled: dict[int, tuple[StoredQueue, Stored, Consumer | None]] = {}
        self._consumers: dict[str, tuple[StoredQueue, Consumer]] = {}
        self._consumer_names = map(str, count(1))
        self._listener: ConfirmListener | None = None

    @property
    def unsettled(self) -> list[str]:
        """The queue of each message that this channel holds."""
        return [held[0].name for held in self._unsettled.values()]

    async def declare(self, declaration: Declaration) -> None:
        with self._operation():
            self._bus.declare(declaration, self._connection)

    async def remove(self, declaration: Declaration) -> None:
        with self._operation():
            self._bus.remove(declaration)

    async def inspect(self, queue: str) -> QueueState:
        with self._operation():
            found = self._bus.queue(queue)
            return QueueState(len(found.ready), found.consumer_count)

    async def inspect_exchange(self, name: str) -> None:
        with self._operation():
            self._bus.exchange(name)

    async def consume(
        self, queue: str, prefetch: int, receiver: Receiver, arguments: Mapping[str, Any] | None = None
    ) -> str:
        batch: list[Delivery] = []

        def push(consumer: Consumer, source: StoredQueue, stored: Stored) -> None:
            if not batch:
                self._connection.post(hand_over)
            batch.append(self._deliver(source, stored, consumer))

        def hand_over() -> None:
            with self._bus.lock:
                deliveries = batch.copy()
                batch.clear()
            if self.is_open:
                receiver(deliveries)

        def cancelled() -> None:
            self._connection.post(partial(self.end, ConsumerCancelled(f"the queue {queue!r} was deleted")))

        with self._operation():
            source, consumer = self._bus.queue(queue), Consumer(prefetch, push, cancelled)
            if source.is_stream and (arguments or {}).get("x-stream-offset") != "first":
                consumer.offset = len(source.ready)
            name = next(self._consumer_names)
            self._consumers[name] = (source, consumer)
            source.consumers.append(consumer)
            self._bus.dispatch(source)
        return name

    async def cancel(self, consumer: str) -> None:
        with self._operation():
            queue, stopped = self._consumers.pop(consumer)
            queue.consumers.remove(stopped)
            self._bus.dispatch(queue)
        await asyncio.sleep(0)  # what was already on its way arrives first

    async def get(self, queue: str) -> Delivery | None:
        await asyncio.sleep(0)  # a loop of gets must not starve other tasks
        with self._operation():
            source = self._bus.queue(queue)
            if source.is_stream:
                raise BrokerError(f"the stream {queue!r} can only be consumed")
            return self._deliver(source, heapq.heappop(source.ready), None) if source.ready else None

    def ack(self, delivery: Delivery) -> None:
        self._settle(delivery.tag, _count_ack)

    def release(self, delivery: Delivery) -> None:
        self._settle(delivery.tag, self._bus.give_back)

    def reject(self, delivery: Delivery) -> None:
        self._settle(delivery.tag, partial(self._bus.dead_letter, reason="rejected"))

    async def confirm_to(self, listener: ConfirmListener) -> None:
        with self._operation():
            self._listener = listener

    def publish(self, message: Message, mandatory: bool) -> None:
        with suppress(BrokerError), self._operation():
            routed, accepted = self._bus.publish(Message(message.exchange, message.key, message.raw, message.body))
            self._published += 1
            returned = message if mandatory and not routed else None
            self._connection.post(partial(self._answer, self._published, returned, accepted))

    def close(self) -> None:
        self.end(BrokerUnavailable("the channel was closed"))

    def end(self, cause: BrokerError) -> None:
        with self._bus.lock:
            self._mark_closed(cause)
            self._connection.channels.discard(self)
            touched = {each[0] for each in self._consumers.values()} | {each[0] for each in self._unsettled.values()}
            for queue, consumer in self._consumers.values():
                queue.consumers.remove(consumer)
            for queue, stored, holder in self._unsettled.values():
                queue.let_go(holder or self)
                self._bus.give_back(queue, stored)
            self._consumers.clear()
            self._unsettled.clear()
            for queue in touched:
                self._bus.dispatch(queue)

    def _answer(self, number: int, returned: Message | None, accepted: bool) -> None:
        if returned and self.is_open:
            self.on_return(returned)
        if self._listener and self.is_open:
            self._listener.confirmed(number, False, accepted)

    def _deliver(self, queue: StoredQueue, stored: Stored, consumer: Consumer | None) -> Delivery:
        tag, message = next(self._tags), stored.message
        self._unsettled[tag] = (queue, stored, consumer)
        queue.holders[consumer or self] += 1
        counted = stored.returns and queue.is_quorum
        raw = with_header(message, b"x-delivery-count", stored.returns) if counted else message.raw
        return Delivery(message.exchange, message.key, raw, message.body, self, queue.name, tag, stored.returns > 0)

    def _settle(self, tag: int, fate: Callable[[StoredQueue, Stored], None]) -> None:
        with self._bus.lock:
            if tag in self._unsettled:
                queue, stored, consumer = self._unsettled.pop(tag)
                queue.let_go(consumer or self)
                fate(queue, stored)
                if consumer:
                    consumer.room += 1
                self._bus.dispatch(queue)

    @contextmanager
    def _operation(self) -> Iterator[None]:
        """As on RabbitMQ, a refused operation closes the channel."""
        if not self.is_open:
            raise self.closed.result()
        with self._bus.lock:
            self._bus.expire()
            try:
                yield
            except BrokerError as error:
                self.end(error)
                raise


def _count_ack(queue: StoredQueue, _: Stored) -> None:
    queue.acked += 1
