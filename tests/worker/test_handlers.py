"""What handlers see and send, on both brokers."""

import asyncio
import contextvars
import functools
import threading
from dataclasses import dataclass

import cbor2
import pytest

from leveret import Binding, Client, Context, Exchange, ExchangeNames, Policy, Retry, Service, UsageError
from leveret.broker import properties
from leveret.errors import NotFound
from leveret.topology import Queue, Route
from tests.support.bus import Outcomes, depth, has_depth, open_channel, put, raw_message, take
from tests.support.waiting import until


@dataclass
class Usage:
    hours: int


async def subscribe(url, key):
    async with open_channel(url) as channel:
        await channel.declare_all([Exchange("events"), Queue("out"), Route(Binding("events", key), "out")])


@pytest.mark.parametrize("plain", [False, True], ids=["async", "def"])
async def test_outputs_follow_the_wire_format_and_repeat_their_ids(url, plain):
    service = Service("billing", format="cbor", concurrency=1)

    def charge(usage: Usage, ctx: Context):
        assert (threading.current_thread() is threading.main_thread()) != plain
        for _ in range(2):
            ctx.publish({"price": usage.hours * 2}, key="line", headers=ctx.headers)

    async def charge_async(usage: Usage, ctx: Context):
        charge(usage, ctx)

    service.event()(charge if plain else charge_async)
    await subscribe(url, "line")
    async with service.running(url), Client(url) as bus:
        for id in ("same", "same", "other"):
            await bus.publish(Usage(2), id=id, headers={"conversation_id": "talk", "tenant": 7})
        await put(url, *[raw_message("events", "Usage", b'{"hours": 2}')] * 2)
        lines = await take(url, "out", 10)
    ids = [line.id for line in lines]
    assert ids[:2] == ids[2:4]
    assert len(set(ids)) == 8
    first = lines[0]
    assert (cbor2.loads(first.body), first.headers) == ({"price": 4}, {"conversation_id": "talk", "tenant": 7})
    labels = [first.text(at) for at in (properties.CONTENT_TYPE, properties.TYPE, properties.APP_ID)]
    assert labels == ["application/cbor", "line", "billing"]
    assert first.fields[properties.DELIVERY_MODE] == b"\x02"
    assert first.fields[properties.TIMESTAMP]
    assert lines[6].headers == lines[7].headers != lines[8].headers


async def test_the_input_is_acked_only_after_its_outputs_are_confirmed(url):
    service = Service("billing")

    @service.event()
    async def charge(usage: Usage, ctx: Context):
        ctx.publish({}, key="line")
        ran.set()

    ran = asyncio.Event()
    async with open_channel(url) as channel:
        full = Queue("out", {"x-max-length": 0, "x-overflow": "reject-publish"})
        await channel.declare_all([Exchange("events"), full, Route(Binding("events", "line"), "out")])
    async with service.running(url) as worker, Client(url) as bus:
        await bus.publish(Usage(1))
        await ran.wait()
    assert not worker.counts
    await has_depth(url, "billing.events", 1)


@pytest.mark.parametrize(
    ("options", "cause"), [({"exchange": "missing"}, "missing"), ({"require_subscriber": True}, "no receiver")]
)
async def test_an_output_that_is_refused_for_good_dead_letters_its_input(url, options, cause):
    service = Service("billing")

    @service.event()
    async def charge(usage: Usage, ctx: Context):
        ctx.publish({}, key="line", **(options if usage.hours == 2 else {}))

    outcomes = Outcomes(service)
    async with service.running(url) as worker, Client(url) as bus:
        await bus.publish_many(Usage(hours) for hours in range(5))
        [letter] = await take(url, "billing.dead")
        await outcomes.reach("handled", 4)
    assert (letter.body, letter.headers["leveret-reason"], worker.unrouted) == (b'{"hours":2}', "rejected", 4)
    assert cause in letter.headers["leveret-error"]


async def test_a_context_sends_nothing_after_its_handler_has_ended(memory_url):
    service, kept = Service("billing"), []

    @service.event()
    async def charge(usage: Usage, ctx: Context):
        kept.append(ctx)

    async with service.running(memory_url), Client(memory_url) as bus:
        await bus.publish(Usage(1))
        await until(lambda: kept)
        with pytest.raises(UsageError, match="has ended"):
            kept[0].publish(Usage(2))


async def test_lifespan_middleware_and_failing_hooks(url):
    story, tenant = [], contextvars.ContextVar("tenant", default=None)

    async def lifespan():
        story.append("open")
        yield {"price": 3}
        story.append("close")

    async def outer(payload, ctx, call_next):
        story.append(("outer", ctx.attempt, tenant.get()))
        tenant.set("acme")
        return await call_next(Usage(payload.hours + 1), ctx)

    service = Service("billing", lifespan=lifespan, middleware=[outer], policy=Policy(retry_delays=(0,)))

    @service.middleware
    async def inner(payload, ctx, call_next):
        try:
            return await call_next(payload, ctx)
        except KeyError as error:
            raise Retry from error

    @service.event()
    def charge(usage: Usage, ctx: Context):
        story.append((usage.hours * ctx.state["price"], tenant.get()))
        if ctx.attempt == 1:
            raise KeyError

    service.on_outcome(lambda report: 1 / 0)
    outcomes = Outcomes(service)
    with pytest.raises(ZeroDivisionError):
        async with service.running(url), Client(url) as bus:
            await bus.publish(Usage(1))
            await outcomes.reach("handled")
            raise ZeroDivisionError
    assert story == ["open", ("outer", 1, None), (6, "acme"), ("outer", 2, None), (6, "acme"), "close"]


@pytest.mark.parametrize("plain", [False, True], ids=["async", "def"])
async def test_context_variables_do_not_leak_between_messages(memory_url, plain):
    service, tenant, seen = Service("billing", concurrency=1), contextvars.ContextVar("tenant", default=None), []

    def charge(usage: Usage):
        seen.append(tenant.get())
        tenant.set(usage.hours)

    async def charge_async(usage: Usage):
        charge(usage)
        await asyncio.sleep(0)
        assert tenant.get() == usage.hours

    service.event()(charge if plain else charge_async)
    outcomes = Outcomes(service)
    async with service.running(memory_url), Client(memory_url) as bus:
        await bus.publish_many([Usage(1), Usage(2)])
        await outcomes.reach("handled", 2)
    assert seen == [None, None]


async def test_an_async_handler_behind_a_plain_decorator_still_runs(memory_url):
    service, seen = Service("billing"), []

    async def charge(usage: Usage):
        seen.append(usage)

    service.event()(functools.wraps(charge)(lambda usage: charge(usage)))
    async with service.running(memory_url), Client(memory_url) as bus:
        await bus.publish(Usage(1))
        await until(lambda: seen == [Usage(1)])


async def test_a_handler_that_cancels_its_own_task_does_not_take_a_slot_with_it(memory_url):
    service = Service("billing", concurrency=1, policy=Policy(unexpected_requeues=0))

    @service.event()
    async def charge(usage: Usage):
        if usage.hours:
            asyncio.current_task().cancel()
        await asyncio.sleep(0)

    outcomes = Outcomes(service)
    async with service.running(memory_url), Client(memory_url) as bus:
        await bus.publish_many([Usage(1), Usage(0)])
        await until(lambda: sorted(outcomes.names) == ["dead", "handled"])


async def test_an_exact_key_beats_a_pattern_and_bytes_take_anything(url):
    service, seen = Service("a b;c"), []

    @service.event("audit.login")
    async def login(body: dict):
        seen.append(body)

    @service.event("audit.#")
    async def audit(body: bytes, ctx: Context):
        seen.append((ctx.key, ctx.id, body))

    async with service.running(url):
        await put(url, raw_message("events", "audit.login"), raw_message("events", "audit", b"\xff", content_type="x"))
        await until(lambda: seen == [{}, ("audit", None, b"\xff")])


async def test_one_at_a_time_keeps_the_queues_order(url):
    service, seen = Service("billing", concurrency=1, prefetch=10), []

    @service.event()
    async def charge(usage: Usage):
        await asyncio.sleep(usage.hours % 3 / 1000)
        seen.append(usage.hours)

    async with service.running(url), Client(url) as bus:
        await bus.publish_many(Usage(hours) for hours in range(100))
        await until(lambda: len(seen) == 100)
    assert seen == list(range(100))


async def test_defaults_are_finite_so_a_second_worker_gets_work(url):
    service, gate, running = Service("billing"), asyncio.Event(), []

    @service.event()
    async def charge(usage: Usage):
        running.append(usage)
        await gate.wait()

    async with service.running(url) as first, Client(url) as bus:
        await bus.publish_many(Usage(hours) for hours in range(200))
        await until(lambda: len(running) == 16)
        await has_depth(url, "billing.events", 200 - 64)
        async with service.running(url) as second:
            await until(lambda: len(running) == 32)
            gate.set()
            await until(lambda: first.counts["handled"] + second.counts["handled"] == 200)
    assert sorted(usage.hours for usage in running) == list(range(200))


async def test_a_slow_message_holds_back_no_acks(url):
    service = Service("billing", concurrency=2, prefetch=3)

    @service.event()
    async def charge(usage: Usage):
        await asyncio.sleep(3600 if usage.hours == 0 else 0)

    outcomes = Outcomes(service)
    async with service.running(url, grace=0), Client(url) as bus:
        await bus.publish_many(Usage(hours) for hours in range(50))
        await outcomes.reach("handled", 49)
    assert (await take(url, "billing.events"))[0].body == b'{"hours":0}'


async def test_own_exchanges_bindings_arguments_and_names(url):
    names = ExchangeNames(events="shop.facts", dead_letters="shop.morgue")
    service = Service(
        "billing",
        names=names,
        exchanges=[Exchange("legacy", "fanout")],
        bindings=[Binding("legacy")],
        queue_arguments={"x-max-length-bytes": 2**31},
        policy=Policy(requeue_delays=(0,)),
    )
    seen = []

    async def record(body: dict, ctx: Context):
        if ctx.attempt == 1:
            raise KeyError
        seen.append((ctx.exchange, ctx.key))

    service.event("")(record)
    service.event("Mine")(record)
    service.event("Theirs", exchange="partner")(record)
    with pytest.raises(NotFound, match="partner"):
        async with service.running(url):
            pass
    async with open_channel(url) as channel:
        await channel.declare(Exchange("partner", "direct"))
    async with service.running(url), Client(url, names=names) as bus:
        await bus.publish({}, "Mine")
        await bus.publish({}, "", exchange="legacy")
        await bus.publish({}, "Theirs", exchange="partner")
        await until(lambda: sorted(seen) == [("legacy", ""), ("partner", "Theirs"), ("shop.facts", "Mine")])


@pytest.mark.parametrize(("grace", "finished"), [(10, 2), (0.1, 0)])
async def test_a_stop_finishes_what_it_can_and_hands_back_the_rest(url, grace, finished):
    service, started, stopping = Service("billing", concurrency=2), [], asyncio.Event()

    @service.event()
    async def charge(usage: Usage, ctx: Context):
        started.append(usage)
        await stopping.wait()
        await asyncio.sleep(0.1 if finished else 3600)
        ctx.publish({}, key="line")

    await subscribe(url, "line")
    async with service.running(url, grace=grace) as worker, Client(url) as bus:
        await bus.publish_many(Usage(hours) for hours in range(20))
        await until(lambda: len(started) == 2)
        stopping.set()
    await has_depth(url, "billing.events", 20 - finished)
    assert (len(started), worker.counts.total(), await depth(url, "out")) == (2, finished, finished)
    assert await depth(url, "billing.dead") == 0


async def test_a_stop_in_mid_stream_repeats_nothing(vhost):
    service, seen = Service("billing", concurrency=200), []

    @service.event()
    async def charge(usage: Usage):
        await asyncio.sleep(usage.hours * 7 % 10 / 1000)
        seen.append(usage.hours)

    async with service.running(vhost.url):
        pass
    async with Client(vhost.url) as bus:
        await bus.publish_many(Usage(hours) for hours in range(8000))
    while len(set(seen)) < 8000:
        before = len(seen)
        async with service.running(vhost.url):
            await until(lambda: len(seen) > before)  # noqa: B023
    assert len(seen) == 8000
