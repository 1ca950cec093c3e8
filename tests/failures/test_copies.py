"""A failed message's copy keeps everything, and the original stays until the copy is safe."""

import struct

import pytest

from leveret import DeadLetter, Policy, Requeue, Service
from leveret.broker import properties
from leveret.broker.message import Message
from leveret.topology import Binding, Exchange, Queue, Route
from tests.support.bus import Outcomes, depth, has_depth, open_channel, put, raw_message, take
from tests.support.waiting import until


def failing(error, requeues=1, **options):
    service = Service("billing", policy=Policy(requeue_delays=(0,) * requeues), **options)

    @service.event("Usage")
    async def charge(body: dict):
        if not body:
            raise error

    return service, Outcomes(service)


def with_entries(entries):
    fields = [None] * 14
    fields[properties.HEADERS] = properties.join_table(entries)
    return Message("events", "Usage", properties.join(fields), b"{}")


def sized(tag, content):
    return tag + struct.pack(">I", len(content)) + content


async def test_odd_header_values_keep_their_types_through_every_hop(url):
    odd = {
        b"text": sized(b"S", b"\xff\xfe"),
        b"bytes": sized(b"x", b"\x00\x01"),
        b"short": b"s" + struct.pack(">h", 128),
        b"tiny": b"b\x80",
        b"long": b"l" + struct.pack(">q", -1),
        b"float": b"f" + struct.pack(">f", 1.5),
        b"double": b"d" + struct.pack(">d", 3.5),
        b"void": b"V",
        b"decimal": b"D\x02" + struct.pack(">i", 125),
        b"far future": b"T" + struct.pack(">Q", 2**50),
        b"table": sized(b"F", b"\x01k" + b"s\x00\x01"),
    }
    async with failing(Requeue())[0].running(url):
        await put(url, with_entries(odd))
        [letter] = await take(url, "billing.dead")
    assert odd.items() <= letter.entries.items()
    assert letter.headers["leveret-requeues"] == 1


async def test_headers_that_cannot_be_decoded_are_dead_lettered(url):
    value = b"V"
    for _ in range(100):
        value = sized(b"A", value)
    service, outcomes = failing(AssertionError("it must not run"))
    async with service.running(url):
        await put(url, with_entries({b"deep": value}), raw_message("events", "Usage", b'{"ok": 1}'))
        [letter] = await take(url, "billing.dead")
        await outcomes.reach("handled")
    assert (letter.entries[b"deep"], letter.headers["leveret-reason"]) == (value, "undecodable")


async def test_a_key_that_is_not_utf8_is_kept(url):
    service = Service("billing", policy=Policy(unhandled=DeadLetter), bindings=[Binding("amq.fanout")])
    service.event("Usage")(failing(None)[0].definition.handlers["events"].find("Usage").function)
    async with service.running(url):
        await put(url, raw_message("amq.fanout", "caf\udce9"))
        assert (await take(url, "billing.dead"))[0].headers["leveret-key"] == b"caf\xe9"


async def test_harmful_properties_move_into_headers(vhost):
    vhost.channel().queue_declare("bystander", durable=True)
    async with failing(Requeue())[0].running(vhost.add_user()):
        vhost.channel().queue_bind("bystander", "dead-letters", "copy")
        user = vhost.url.removeprefix("amqp://").partition(":")[0]
        vhost.publish("events", "Usage", b"{}", user_id=user, expiration="60000", headers={"CC": ["copy"]})
        await until(lambda: vhost.depth("billing.dead"))
    [(_, kept, _)] = vhost.drain("billing.dead")
    assert (kept.user_id, kept.expiration, kept.delivery_mode, vhost.depth("bystander")) == (None, None, 2, 0)
    assert [kept.headers[f"leveret-{name}"] for name in ("user-id", "expiration", "cc")] == [user, "60000", ["copy"]]


@pytest.mark.parametrize("history", ["text", [], ["text"]])
async def test_a_malformed_x_death_is_left_behind(url, history):
    service, outcomes = failing(Requeue(), requeues=2)
    async with service.running(url):
        await put(url, raw_message("events", "Usage", headers={"x-death": history}))
        [letter] = await take(url, "billing.dead")
    assert len(outcomes.of("requeued")) == 2
    assert "x-death" not in letter.headers


async def test_a_huge_error_is_cut_to_fit(url):
    async with failing(ValueError("é" * 200_000))[0].running(url):
        await put(url, raw_message("events", "Usage", headers={"big": "x" * 65_500}))
        [letter] = await take(url, "billing.dead")
    assert letter.headers["leveret-reason"] == "unexpected"
    assert letter.headers["leveret-error"].startswith("éé")


@pytest.mark.parametrize(("spare", "by_broker"), [(90, False), (5, True)])
async def test_headers_that_nearly_fill_a_frame_still_reach_the_dead_letters(vhost, proxy, spare, by_broker):
    service, outcomes = failing(KeyError())
    big = "x" * (131_072 - 20 - 15 - spare)
    async with service.running(proxy.url):
        await put(vhost.url, raw_message("events", "Usage", headers={"big": big}))
        [letter] = await take(vhost.url, "billing.dead")
        await outcomes.reach("dead")
    assert (letter.headers["big"], "x-death" in letter.headers, proxy.accepted) == (big, by_broker, 2)


@pytest.mark.parametrize(
    "gone",
    [
        Queue("billing.dead"),
        Exchange("dead-letters", "direct"),
        Route(Binding("dead-letters", "billing"), "billing.dead"),
        Queue("billing.delay.0.5s"),
        Exchange("billing.delay.0.5s"),
    ],
    ids=repr,
)
async def test_a_missing_target_is_declared_again(url, gone):
    service, outcomes = failing(Requeue())
    async with service.running(url), open_channel(url) as channel:
        await put(url, raw_message("events", "Usage"))
        await take(url, "billing.dead")
        await channel.remove(gone)
        await put(url, raw_message("events", "Usage"))
        await outcomes.reach("dead", 2)
    assert await depth(url, "billing.dead") == 1


async def test_a_message_whose_copy_has_nowhere_to_go_is_kept_and_blocks_nothing(url, caplog):
    service, outcomes = failing(DeadLetter(), declare=False, concurrency=1)
    route = Route(Binding("dead-letters", "billing"), "billing.dead")
    async with open_channel(url) as channel:
        await channel.declare_all(service.definition.declarations())
        await channel.remove(route)
        async with service.running(url):
            await put(url, raw_message("events", "Usage"), raw_message("events", "Usage", b'{"ok": 1}'))
            await outcomes.reach("handled")
            await until(lambda: "nowhere to go" in caplog.text)
        await has_depth(url, "billing.events", 1)
        async with service.running(url):
            await channel.declare(route)
            await outcomes.reach("dead")
    assert (await depth(url, "billing.dead"), await depth(url, "billing.events")) == (1, 0)
