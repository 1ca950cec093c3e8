"""Counts that can be believed. The broker reports nothing in a quorum queue that is slow to answer."""

import asyncio

from leveret.broker.interface import Channel, Connection, QueueState
from leveret.broker.message import Delivery
from leveret.clock import Clock
from leveret.errors import BrokerUnavailable

PATIENCE = 30
_AGAIN_AFTER = 0.1


async def recount(connection: Connection, queue: str, clock: Clock) -> QueueState:
    """Check a report of no messages and no consumers. If it was false, one message is delivered and handed back."""
    channel = await connection.channel()
    answer = asyncio.create_task(_count_as_consumer(channel, queue, clock))
    try:
        await clock.wait(answer, timeout=PATIENCE)
        if not answer.done():
            raise BrokerUnavailable(f"the queue {queue!r} does not answer: it is overloaded, or lacks a majority")
        return answer.result()
    finally:
        answer.cancel()
        channel.close()


async def _count_as_consumer(channel: Channel, queue: str, clock: Clock) -> QueueState:
    taken: list[Delivery] = []
    consumer = await channel.consume(queue, 1, taken.extend)
    while not (state := await channel.inspect(queue)).consumers:  # a true answer includes this one
        await clock.sleep(_AGAIN_AFTER)
    await channel.cancel(consumer)
    for delivery in taken:
        channel.release(delivery)
    return QueueState(state.ready + len(taken), state.consumers - 1)
