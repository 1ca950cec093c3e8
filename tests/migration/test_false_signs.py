"""A queue can look idle when it is not."""

import asyncio
from contextlib import suppress

import pytest

from leveret import Binding, Exchange, Service
from leveret.ops.migration import Migration, migrate, plan
from tests.migration.support import bodies_in, fill, leftovers, old_queue
from tests.support.waiting import until

pytestmark = pytest.mark.broker


@pytest.fixture
def stall(quick_broker, site):
    """While a quorum queue is stalled, a passive declare reports no messages and no consumers."""

    def suspend(queue):
        quick_broker.nodes[0].ctl(
            "eval",
            f'{{ok, Q}} = rabbit_amqqueue:lookup(rabbit_misc:r(<<"{site.name}">>, queue, <<"{queue}">>)), '
            "{Name, _} = amqqueue:get_pid(Q), sys:suspend(Name), timer:apply_after(4000, sys, resume, [Name]).",
        )

    return suspend


def once(queue, step, action):
    pending = [action]
    return lambda at: (at.queue, at.step) == (queue, step) and pending and pending.pop()()


async def test_a_slow_holding_queue_is_not_deleted_with_the_backlog(site, stall):
    old_queue(site)
    backlog, holding = fill(site, 20), "orders.leveret-holding"
    migration = Migration("orders", bindings=[Binding("shop", "order.#")], delete_unverified=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("leveret.ops.migration.session.Session.use", no_inventory)
        report = await migrate(migration, site.url, progress=once(holding, "stragglers", lambda: stall(holding)))
    assert report.finished, report
    assert bodies_in(site, "orders") == backlog


async def no_inventory(session, inventory):
    session.amqp_only = "no plugin"


async def test_a_last_message_in_a_slow_queue_is_not_deleted(site, stall):
    old_queue(site, queue_type="quorum")

    def arrive():
        site.publish("", "orders", b"late")
        stall("orders")

    await migrate(Migration("orders", "new"), site.url, progress=once("orders", "delete", arrive))
    assert bodies_in(site, "new") == [b"late"]


async def test_a_slow_bounded_queue_is_not_taken_to_have_room(site, stall):
    old_queue(site, max_length=10)
    backlog = fill(site, 10)
    newer = [b"%d" % number for number in range(8)]

    def crowd():
        for body in newer:
            site.publish("shop", "order.paid", body)
        stall("new")

    await migrate(Migration("orders", "new"), site.url, progress=once("orders", "stragglers", crowd))
    assert sorted(bodies_in(site, "new") + bodies_in(site, "orders")) == sorted(newer + backlog)


async def test_the_backlog_of_a_slow_replaced_queue_still_comes_first(site, stall):
    old_queue(site, queue_type="quorum")
    backlog, seen, go_on = fill(site, 200), [], asyncio.Event()
    service = Service("billing", exchanges=[Exchange("shop")], replaces=["orders"], concurrency=1, prefetch=5)

    @service.event("order.#", exchange="shop")
    async def handle(body: bytes):
        seen.append(body)
        await go_on.wait()

    async with service.running(site.url):
        await until(lambda: seen)
        site.publish("shop", "order.paid", b"new")
        await asyncio.to_thread(stall, "orders")
        go_on.set()
        await until(lambda: len(seen) == 201, 30)
    assert seen == [*backlog, b"new"]


async def test_the_name_is_not_given_up_while_a_retry_queue_holds_messages_for_it(site):
    old_queue(site)
    old_queue(site, "retry", (), message_ttl=600_000, dead_letter_exchange="", dead_letter_routing_key="orders")

    def retry():
        fill(site, 1, "retry", "", "retry")

    report = await migrate(Migration("orders"), site.url, progress=once("orders", "switch", retry))
    assert not report.finished and "'retry'" in report.to_do[0]
    assert "'retry'" in " ".join((await plan(Migration("orders"), site.url)).notes)
    bodies_in(site, "retry")
    assert (await migrate(Migration("orders"), site.url)).finished


async def test_a_kill_does_not_hide_that_messages_came_by_name(site):
    old_queue(site)
    fill(site, 3, exchange="", key="orders")
    migration = Migration("orders", "new")
    run = asyncio.create_task(
        migrate(migration, site.url, progress=lambda at: at.step == "drain" and at.done and run.cancel())
    )
    with suppress(asyncio.CancelledError):
        await run

    report = await migrate(migration, site.url, wait=5)
    assert not report.finished and "by name" in report.to_do[0]
    assert (await migrate(migration, site.url)).finished
    assert leftovers(site) == []
