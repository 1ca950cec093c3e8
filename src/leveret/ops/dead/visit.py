"""One operator's turn at a queue: the connections, the lock, and passes that leave the queue in order."""

from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress

from leveret.broker.interface import Broker, Channel, Connection, QueueState
from leveret.broker.message import Delivery
from leveret.clock import Clock, Signal
from leveret.errors import AccessRefused, BrokerError, BrokerUnavailable, LeveretError, NotFound
from leveret.ops import transfer
from leveret.sending.publisher import Publisher
from leveret.topology import Declaration, Queue

Progress = Callable[[int, int], object]  # messages done, and in all

POLL_SECONDS = 0.05
RETURN_SECONDS = 60
NAME = "leveret operator"


class QueueBusy(LeveretError):
    """Someone else holds or has taken some of the queue's messages, so the answer would be partial."""


class Visit:
    def __init__(self, broker: Broker, connection: Connection, cleanup: AsyncExitStack, wait: float) -> None:
        self.clock = broker.clock
        self._broker = broker
        self._connection = connection
        self._cleanup = cleanup
        self._wait = wait
        self._publisher: Publisher | None = None

    @classmethod
    @asynccontextmanager
    async def open(cls, broker: Broker, wait: float) -> AsyncIterator["Visit"]:
        """Nothing reconnects: what this connection held goes back to the queue with it."""
        async with AsyncExitStack() as cleanup:
            connection = await _connect(broker)
            cleanup.push_async_callback(connection.close)
            yield cls(broker, connection, cleanup, wait)

    @property
    def publisher(self) -> Publisher:
        async def prepare(_: Connection) -> None:
            pass

        if not self._publisher:
            self._publisher = Publisher(self._broker, NAME, [""], prepare)
            self._cleanup.push_async_callback(self._publisher.link.close)
        return self._publisher

    @property
    def room(self) -> int:
        return self._connection.max_properties

    @asynccontextmanager
    async def channel(self) -> AsyncIterator[Channel]:
        channel = await self._connection.channel()
        try:
            yield channel
        finally:
            channel.close()

    async def state(self, queue: str) -> QueueState | None:
        """None if there is no such queue."""
        with suppress(NotFound):
            async with self.channel() as channel:
                return await channel.inspect(queue)
        return None

    async def declare(self, *declarations: Declaration) -> None:
        async with self.channel() as channel:
            await channel.declare_all(declarations)

    async def declare_for_now(self, declaration: Declaration) -> None:
        async def remove() -> None:
            with suppress(BrokerError):
                async with self.channel() as channel:
                    await channel.remove(declaration)

        await self.declare(declaration)
        self._cleanup.push_async_callback(remove)

    async def lock(self, name: str) -> None:
        """Wait for other operators to finish. The lock is an exclusive queue, so it ends with its holder."""
        deadline = self.clock.now() + self._wait
        while True:
            try:
                return await self.declare(Queue(f"{name}.lock", exclusive=True))
            except AccessRefused:
                return None  # with no right to declare, `holding` still rules out a partial answer
            except BrokerError as error:
                if "exclusive access" not in str(error):
                    raise
            if self.clock.now() > deadline:
                raise QueueBusy(f"another operator is at work on {name!r}: try again when they have finished")
            await self.clock.sleep(4 * POLL_SECONDS)

    @asynccontextmanager
    async def holding(self, queue: str) -> AsyncIterator[tuple[Channel, int]]:
        """A channel to read all of a queue on, and the number of its messages. They are back when this ends."""
        async with self.channel() as watch:
            state = await self._unheld(watch, queue, self._wait)
            if state.consumers:
                raise QueueBusy(
                    f"the queue {queue!r} has {state.consumers} other consumer(s), which may hold some of its "
                    "messages: stop them, or try again when they have finished"
                )
            try:
                async with self.channel() as channel:
                    try:
                        yield channel, state.ready
                    except BaseException:
                        with suppress(BrokerError):
                            await _take_the_rest(channel, queue, self.clock)
                        raise
            finally:
                with suppress(BrokerError):
                    await self._unheld(watch, queue, RETURN_SECONDS)

    async def scan(self, queue: str, look: Callable[[Delivery], object], progress: Progress | None) -> None:
        """Show every message to `look`, or raise."""
        async with self.holding(queue) as (channel, count):
            done = 0
            async with aclosing(transfer.read(channel, queue, count, self.clock)) as batches:
                async for batch in batches:
                    for delivery in batch:
                        look(delivery)
                    done += len(batch)
                    if progress:
                        progress(done, count)
            check_complete(queue, done, count)

    async def _unheld(self, channel: Channel, queue: str, timeout: float) -> QueueState:
        deadline = self.clock.now() + timeout
        while (state := await channel.inspect(queue)).consumers and self.clock.now() < deadline:
            await self.clock.sleep(POLL_SECONDS / 5)
        return state


def check_complete(queue: str, read: int, count: int) -> None:
    if read < count:
        raise QueueBusy(
            f"only {read} of the {count} messages in {queue!r} could be read: "
            "the others expired, or someone else took them. Try again"
        )


async def _take_the_rest(channel: Channel, queue: str, clock: Clock) -> None:
    """What was read would come back behind what was not. For a very long rest that is the lesser evil."""
    missing, arrived = (await channel.inspect(queue)).ready, Signal()

    def count(deliveries: list[Delivery]) -> None:
        nonlocal missing
        missing -= len(deliveries)
        arrived.fire()

    if missing <= 2 * transfer.MOST_PREFETCH:
        consumers = [await channel.consume(queue, transfer.MOST_PREFETCH, count)]
        if missing > 0 and (await channel.inspect(queue)).ready:
            consumers.append(await channel.consume(queue, transfer.MOST_PREFETCH, count))
        # RabbitMQ 3 takes back in no order those that are still on their way.
        await arrived.until(lambda: missing <= 0 or not channel.is_open, clock, RETURN_SECONDS / 4)
        for consumer in consumers:
            await channel.cancel(consumer)


async def _connect(broker: Broker) -> Connection:
    for _ in range(broker.nodes - 1):
        with suppress(BrokerUnavailable):
            return await broker.connect(NAME)
    return await broker.connect(NAME)
