import asyncio
import threading
import traceback
from dataclasses import dataclass
from datetime import timedelta

import pytest

from leveret import (
    CallTimeout,
    Client,
    CommandError,
    Context,
    Drop,
    ExchangeNames,
    Policy,
    Requeue,
    Retry,
    Service,
    SyncClient,
    UsageError,
)
from leveret.errors import WorkerFailed
from leveret.testing import DeadLettered, Harness, SyncHarness


@dataclass
class Used:
    hours: int


@dataclass
class Charged:
    cents: int


def make_billing(**options):
    billing = Service("billing", **options)

    @billing.event()
    async def charge(used: Used, ctx: Context):
        if used.hours < 0:
            raise Drop("negative")
        ctx.publish(Charged(100 // used.hours), headers={"tenant": "a"})

    @billing.command("Quote")
    async def quote(hours: int, ctx: Context) -> Charged:
        if ctx.attempt == 1:
            raise Retry
        return Charged(100 // hours)

    return billing


async def test_what_was_published_dropped_and_dead():
    async with Harness(make_billing()) as bus:
        ids = await bus.publish_many([Used(4), Used(-1), Used(0)])
        broken = await bus.publish(b"{", "Used")
        await bus.idle(allow_dead=True)
    assert bus.published(Charged) == [Charged(25)]
    assert bus.published("#") == bus.published(dict, key="Charged") == [{"cents": 25}]
    [message] = bus.messages()
    assert (message.sender, message.payload) == ("billing", {"cents": 25})
    assert message.headers == {"tenant": "a", "conversation_id": ids[0]}
    assert [each.id for each in bus.handled + bus.dropped + bus.requeued] == ids
    assert [(each.id, each.reason) for each in bus.dead] == [(broken, "undecodable"), (ids[2], "unexpected")]


async def test_a_dead_letter_fails_the_test_once_with_the_handlers_traceback():
    async with Harness(make_billing()) as bus:
        await bus.publish(Used(0))
        with pytest.raises(DeadLettered, match=r"billing: 'Used' .* \(unexpected\): ZeroDivisionError") as failure:
            await bus.idle()
        assert [frame.name for frame in traceback.extract_tb(failure.value.__cause__.__traceback__)] == ["charge"]
        await bus.idle()


async def test_calls_let_time_pass_and_show_the_handlers_error():
    async with Harness(make_billing()) as bus:
        assert await bus.call("billing.Quote", 4, result=Charged) == Charged(25)
        assert 0.1 <= bus.elapsed <= 0.125
        with pytest.raises(CommandError) as failure:
            await bus.call("billing.Quote", 0)
        assert isinstance(failure.value.__cause__, ZeroDivisionError)


async def test_a_call_times_out_in_virtual_time():
    billing = make_billing()
    async with Harness(billing) as bus:
        await bus.stop(billing)
        with pytest.raises(CallTimeout):
            await bus.call("billing.Quote", 1, timeout=3600)
        assert bus.elapsed == 3600


async def test_nested_calls_within_and_between_services():
    shop = Service("shop", concurrency=1)

    @shop.command("Total")
    async def total(depth: int, ctx: Context) -> int:
        if depth:
            return 1 + await ctx.call("shop.Total", depth - 1, timeout=None)
        await asyncio.sleep(300)
        return (await ctx.call("billing.Quote", 4, result=Charged)).cents

    async with Harness(shop, make_billing()) as bus:
        assert await bus.call("shop.Total", 3, timeout=None) == 28
        assert 300 < bus.elapsed < 301


async def test_results_reach_result_handlers():
    shop, results = Service("shop"), []

    @shop.command("Ask")
    def ask(hours: int, ctx: Context):
        ctx.send("billing.Quote", hours, reply_to="Quoted")

    @shop.result("Quoted")
    def quoted(result: Charged):
        results.append(result)

    async with Harness(shop, make_billing()) as bus:
        await bus.send("shop.Ask", 5)
        await bus.idle()
    assert (bus.published("billing.Quote"), results) == ([5], [Charged(20)])


async def test_duplicates_reach_every_service_but_do_not_multiply():
    ledger, seen = Service("ledger"), []

    @ledger.event()
    async def book(charged: Charged, ctx: Context):
        seen.append(ctx.id)

    async with Harness(make_billing(), ledger, duplicates=True) as bus:
        await bus.publish(Used(1))
        await bus.idle()
    assert [each.service for each in bus.handled].count("billing") == 2
    assert (len(seen), len(set(seen))) == (3, 1)


async def test_a_stopped_service_catches_up():
    billing = make_billing()
    async with Harness(billing) as bus:
        await bus.stop(billing)
        await bus.publish(Used(1))
        await bus.idle()
        assert bus.outcomes == []
        await bus.start(billing)
        await bus.idle()
        assert len(bus.handled) == 1
    assert billing.definition.middleware == billing.definition.observers == []


async def test_a_lifespan_runs_unless_state_replaces_it():
    events = []

    async def lifespan():
        await asyncio.sleep(0.01)
        yield "real"
        events.append("closed")

    service = Service("billing", lifespan=lifespan)

    @service.event()
    async def note(used: Used, ctx: Context):
        events.append(ctx.state)

    for options in {}, {"state": None}:
        async with Harness(service, **options) as bus:
            await bus.publish(Used(1))
            await bus.idle()
    assert events == ["real", "closed", None]


def test_a_failing_lifespan_fails_the_start():
    def lifespan():
        raise KeyError("DATABASE_URL")

    with pytest.raises(KeyError, match="DATABASE_URL"), SyncHarness(make_billing(), make_billing(lifespan=lifespan)):
        pass


def test_a_failed_worker_fails_the_wait():
    service, released = Service("billing", concurrency=1, policy=Policy(timeout=0.05)), threading.Event()

    @service.event()
    def hang(used: Used):
        released.wait(30)

    with SyncHarness(service) as bus:
        bus.publish_many([Used(1), Used(2)])
        with pytest.raises(WorkerFailed):
            bus.idle()
    released.set()


async def test_other_exchange_names():
    async with Harness(make_billing(names=ExchangeNames(events="e", commands="c", dead_letters="d"))) as bus:
        await bus.publish_many([Used(1), Used(0)])
        await bus.send("billing.Quote", 1)
        await bus.idle(allow_dead=True)
    assert [(each.exchange, each.key) for each in bus.messages()] == [("e", "Charged"), ("c", "leveret.nobody")]


async def test_two_harnesses_share_nothing():
    async with Harness(make_billing()) as first, Harness(make_billing()) as second:
        await first.publish(Used(0))
        await asyncio.gather(first.idle(allow_dead=True), second.advance(5))
        assert (first.elapsed, len(first.dead), second.elapsed, second.outcomes) == (1, 1, 5, [])


async def test_the_applications_own_client():
    async with Harness(make_billing()) as bus, Client(bus.url, name="web") as client:
        await client.publish(Used(1))
        assert await client.call("billing.Quote", 4, result=Charged) == Charged(25)
        await bus.idle()
        assert bus.published(Used) == [Used(1)]


def test_the_applications_own_sync_client_in_the_test_and_in_a_handler():
    shop = Service("shop")

    @shop.command("Total")
    def total(hours: int) -> Charged:
        return client.call("billing.Quote", hours, result=Charged)

    with SyncHarness(shop, make_billing()) as bus, SyncClient(bus.url) as client:
        assert client.call("billing.Quote", 4, result=Charged) == Charged(25)
        assert bus.call("shop.Total", 5, result=Charged) == Charged(20)


def test_the_blocking_harness():
    billing = make_billing()

    @billing.event("later")
    def later(body: dict, ctx: Context):
        if ctx.attempt == 1:
            raise Requeue(delay=3600)

    with SyncHarness() as bus:
        bus.start(billing)
        bus.publish({}, "later")
        bus.publish_many(Used(hours) for hours in (1, 0))
        bus.send("billing.Quote", 1)
        with pytest.raises(DeadLettered):
            bus.advance(timedelta(minutes=59))
        assert (bus.published(Charged), len(bus.handled)) == ([Charged(100)], 2)
        bus.idle()
        assert len(bus.handled) == 3
        bus.stop(billing)


async def test_misuse_names_its_cure():
    with pytest.raises(UsageError, match="runs services"):
        Harness("billing")
    with pytest.raises(UsageError, match="enter it first"):
        await Harness(make_billing()).publish(Used(1))
    with pytest.raises(UsageError, match="enter it first"):
        SyncHarness(make_billing()).idle()
    with pytest.raises(UsageError, match="async with"), SyncHarness(make_billing()):
        pass
    async with Harness(make_billing()) as bus:
        for span in -1, float("nan"), float("inf"), "1h":
            with pytest.raises(UsageError, match="seconds or a timedelta"):
                await bus.advance(span)
        with pytest.raises(UsageError, match="no key of its own"):
            bus.published(dict)
        with pytest.raises(UsageError, match="not running"):
            await bus.stop(make_billing())
