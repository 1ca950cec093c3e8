"""One suite for RabbitMQ and the embedded bus."""

import time

import pytest

from leveret.broker import open_broker
from leveret.errors import ConsumerCancelled, NotFound, TopologyMismatch
from leveret.topology import Binding, Exchange, ExchangeNames, Layout, Queue, Route, quorum_arguments
from tests.support.bus import depth, has_depth, open_channel, put, raw_message, take
from tests.support.waiting import until

WORK = Queue("work", quorum_arguments(1000))


@pytest.fixture
async def channel(url):
    async with open_channel(url) as channel:
        await channel.declare(WORK)
        yield channel


def numbered(count):
    return [raw_message("", "work", b"%d" % number) for number in range(count)]


def numbers(deliveries):
    return [int(delivery.body) for delivery in deliveries]


async def test_topic_matching(url, channel):
    keys = ["", "a", "b", "a.b", "a.b.c", "a.c", "b.a", "a..c", "a.*"]
    expected = {
        "a": ["a"],
        "*": ["a", "b"],
        "#": keys,
        "a.#": ["a", "a.b", "a.b.c", "a.c", "a..c", "a.*"],
        "a.*": ["a.b", "a.c", "a.*"],
        "#.a": ["a", "b.a"],
        "a.#.c": ["a.b.c", "a.c", "a..c"],
        "*.*.#": ["a.b", "a.b.c", "a.c", "b.a", "a..c", "a.*"],
    }
    await channel.declare(Exchange("topics"))
    for pattern in expected:
        await channel.declare_all([Queue(f"q {pattern}"), Route(Binding("topics", pattern), f"q {pattern}")])
    await put(url, *(raw_message("topics", key) for key in keys))
    for pattern, matching in expected.items():
        assert [each.key for each in await take(url, f"q {pattern}", len(matching))] == matching


async def test_other_exchange_types_and_one_copy_for_many_routes(url, channel):
    await channel.declare_all(
        [
            Exchange("rest", "fanout"),
            Exchange("kinds", "headers", {"alternate-exchange": "rest"}),
            Queue("other"),
            Route(Binding("rest"), "other"),
            Route(Binding("kinds", "", {"x-match": "any", "a": 1, "b": 2}), "work"),
            Route(Binding("kinds", "", {"a": 1}), "work"),
        ]
    )
    await put(url, *(raw_message("kinds", "", b"%d" % n, headers={"a": n}) for n in (1, 2)))
    assert numbers(await take(url, "work")) == [1]
    assert numbers(await take(url, "other")) == [2]


async def test_competing_consumers_and_prefetch(url, channel):
    first, second = [], []
    await put(url, *numbered(10))
    async with open_channel(url) as other:
        await channel.consume("work", 3, first.extend)
        await other.consume("work", 2, second.extend)
        await until(lambda: len(first + second) == 5)
        assert (numbers(first), numbers(second), await channel.inspect("work")) == ([0, 1, 2], [3, 4], (5, 2))
        other.ack(second[1])
        await until(lambda: len(second) == 3)
        assert (len(first), numbers(second)) == (3, [3, 4, 5])


async def test_only_the_unacked_come_back_in_order_and_marked(url, channel):
    held = []
    await put(url, *numbered(6))
    consumer = await channel.consume("work", 5, held.extend)
    await until(lambda: len(held) == 5)
    assert not any(each.redelivered for each in held)
    await channel.cancel(consumer)
    for position in (0, 2, 2, 4):
        channel.ack(held[position])
    channel.release(held[0])
    assert await depth(url, "work") == 1
    channel.close()
    await has_depth(url, "work", 3)
    back = await take(url, "work", 3)
    assert [(int(each.body), each.redelivered) for each in back] == [(1, True), (3, True), (5, False)]
    assert back[0].headers["x-delivery-count"] == 1


async def test_a_released_message_is_offered_again(url, channel):
    await put(url, *numbered(1))
    channel.release(await channel.get("work"))
    assert (await take(url, "work"))[0].redelivered


async def test_the_broker_dead_letters_on_reject_and_at_the_delivery_limit(url, channel):
    layout = Layout("shop", ExchangeNames(), {"x-delivery-limit": 1})
    await channel.declare_all(layout.declarations({"events": []}))
    await put(url, raw_message("", "shop.events", b"1"), raw_message("", "shop.events", b"2"))
    channel.reject(await channel.get("shop.events"))
    for _ in range(2):
        async with open_channel(url) as doomed:
            await until(lambda: doomed.get("shop.events"))
    deaths = {int(each.body): each.headers["x-death"][0] for each in await take(url, "shop.dead", 2)}
    assert {number: (death["reason"], death["queue"]) for number, death in deaths.items()} == {
        1: ("rejected", "shop.events"),
        2: ("delivery_limit", "shop.events"),
    }


async def test_delays_are_never_early_and_a_short_one_overtakes(url, channel):
    layout, arrived = Layout("shop", ExchangeNames()), []
    delays = [7 * 86400, 2.5, 1.2, 0]
    await channel.declare_all(layout.declarations({"events": []}))
    for delay in delays:
        await channel.declare_all(layout.delay_declarations(delay))
    await channel.consume("shop.events", 9, lambda batch: arrived.extend((each, time.monotonic()) for each in batch))
    sent = time.monotonic()
    await put(url, *(raw_message(*layout.delay_route(delay, "events"), b"%f" % delay) for delay in delays))
    await until(lambda: len(arrived) == 3)
    assert [float(each.body) for each, _ in arrived] == [0, 1.2, 2.5]
    assert all(at - sent >= float(each.body) for each, at in arrived)
    assert all(each.exchange in layout.private_exchanges for each, _ in arrived)
    assert await depth(url, "shop.delay.524288s") == 1


async def test_returns_come_before_confirms_and_a_full_queue_nacks(channel):
    answers = []

    class Listener:
        def confirmed(self, number, multiple, accepted):
            answers.append((number, accepted))

    await channel.declare(Queue("small", {"x-max-length": 1, "x-overflow": "reject-publish"}))
    await channel.confirm_to(Listener())
    channel.on_return = lambda message: answers.append(message.key)
    for number, key in enumerate(["nowhere", "small", "small"], 1):
        channel.publish(raw_message("", key), mandatory=True)
        await until(lambda: len(answers) == number + 1)  # noqa: B023
    assert answers == ["nowhere", (1, True), (2, True), (3, False)]


async def test_refusals_close_the_channel(url, channel):
    with pytest.raises(TopologyMismatch, match=r"'work' exists with x-delivery-limit = '?1000'?, but '?5'? is needed"):
        await channel.declare(Queue("work", quorum_arguments(5)))
    assert not channel.is_open
    async with open_channel(url) as other:
        other.publish(raw_message("missing", ""), mandatory=False)
        await until(other.closed.done)
        with pytest.raises(NotFound, match="missing"):
            await other.inspect("work")


async def test_deleting_a_queue_ends_its_consumers(url, channel):
    await channel.consume("work", 1, print)
    async with open_channel(url) as other:
        await other.remove(WORK)
    await until(channel.closed.done)
    assert isinstance(channel.closed.result(), ConsumerCancelled)


async def test_an_exclusive_queue_ends_with_its_connection(url):
    connection = await open_broker(url).connect("owner")
    await (await connection.channel()).declare(Queue("mine", exclusive=True))
    await connection.close()
    with pytest.raises(NotFound):
        await until(lambda: has_depth(url, "mine", -1))


@pytest.mark.parametrize("size", [0, 1, 131_064, 131_065, 3_000_000])
async def test_bodies_of_any_size_arrive_whole(url, channel, size):
    body, received = bytes(range(251)) * (size // 251) + b"x" * (size % 251), []
    await channel.consume("work", 1, received.extend)
    await put(url, raw_message("", "work", body))
    await until(lambda: received)
    assert received[0].body == body
