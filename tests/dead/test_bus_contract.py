"""What the dead-letter tools need of both brokers."""

import pytest

from leveret.errors import BrokerError, NotFound
from leveret.topology import Binding, Exchange, Queue, Route, quorum_arguments
from tests.support.bus import open_channel, put, raw_message
from tests.support.waiting import until


async def test_a_stream_is_read_again_from_the_first_or_from_now(url):
    async with open_channel(url) as channel:
        await channel.declare(Queue("log", {"x-queue-type": "stream"}))
        await put(url, *(raw_message("", "log", b"%d" % n) for n in range(5)))
        one, two, late = [], [], []

        def into(bodies):
            return lambda batch: [(bodies.append(int(each.body)), channel.ack(each)) for each in batch]

        await channel.consume("log", 2, into(one), {"x-stream-offset": "first"})
        await until(lambda: len(one) == 5)
        await channel.consume("log", 2, into(two), {"x-stream-offset": "first"})
        await channel.consume("log", 2, into(late))
        await put(url, raw_message("", "log", b"5"))
        await until(lambda: len(one) == len(two) == 6 and late)
        assert (one, two, late) == ([*range(6)], [*range(6)], [5])


async def test_an_exclusive_queue_is_locked_until_its_connection_ends(url):
    async def can_lock():
        async with open_channel(url) as other:
            try:
                await other.declare(Queue("lock", exclusive=True))
            except BrokerError as error:
                assert "exclusive access" in str(error)
                return False
            return True

    async with open_channel(url) as channel:
        await channel.declare(Queue("lock", exclusive=True))
        assert not await can_lock()
    await until(can_lock)


async def test_a_quorum_queue_counts_a_cancelled_consumer_that_holds_messages(url):
    async with open_channel(url) as channel:
        await channel.declare(Queue("work", quorum_arguments(1000)))
        await put(url, raw_message("", "work"))
        held = []
        consumer = await channel.consume("work", 1, held.extend)
        await until(lambda: held)
        await channel.cancel(consumer)
        assert await channel.inspect("work") == (0, 1)
        channel.ack(held[0])

        async def free():
            return await channel.inspect("work") == (0, 0)

        await until(free)


async def test_auto_delete_exchanges_go_with_their_last_binding(url):
    async with open_channel(url) as channel:
        await channel.declare_all([Exchange(name, "fanout", auto_delete=True) for name in ("outer", "inner")])
        await channel.declare_all([Queue("a"), Queue("b"), Route(Binding("outer"), "inner", to_exchange=True)])
        await channel.declare_all([Route(Binding("inner"), "a"), Route(Binding("inner"), "b")])
        await channel.remove(Queue("a"))
        await channel.declare(Route(Binding("outer"), "inner", to_exchange=True))
        await channel.remove(Queue("b"))
        await channel.declare(Queue("c"))
        with pytest.raises(NotFound, match="outer"):
            await channel.declare(Route(Binding("outer"), "c"))
