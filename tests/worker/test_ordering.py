import asyncio
import random
from collections import defaultdict
from dataclasses import dataclass

import pytest

from leveret import Batch, Client, Context, Policy, Requeue, Service, SyncClient, UsageError
from leveret.worker import ordering
from tests.support.bus import Outcomes, take
from tests.support.process import Leveret, lines
from tests.support.waiting import until, wait_until


@dataclass
class Change:
    vm: int | None
    step: int


def changes(vms, steps):
    return [Change(vm, step) for step in range(steps) for vm in range(vms)]


def ordered(work, **options):
    """A service that checks that no vm runs twice at once, and each vm's finished steps."""
    service = Service("billing", order_by=lambda change: change.vm, **options)
    running, done = set(), defaultdict(list)

    @service.event()
    async def apply(change: Change, ctx: Context):
        if change.vm in running:
            done[change.vm].append("overlap")
        running.add(change.vm)
        try:
            await work(change, ctx, running)
        finally:
            running.discard(change.vm)
        done[change.vm].append(change.step)

    return service, Outcomes(service), done


async def test_values_run_side_by_side_and_each_in_order(url):
    chance, widest = random.Random(1), []

    async def work(change, ctx, running):
        widest.append(len(running))
        await asyncio.sleep(chance.random() / 200)
        if change.step % 2:
            ctx.publish({}, "Line")

    service, outcomes, done = ordered(work)
    async with service.running(url) as first, service.running(url) as standby, Client(url) as bus:
        await bus.publish_many(changes(8, 20))
        await outcomes.reach("handled", 160)
    assert done == {vm: list(range(20)) for vm in range(8)}
    assert (max(widest), first.counts.total(), standby.counts.total()) == (8, 160, 0)


async def test_a_failing_message_waits_in_place_and_holds_up_only_its_own_value(url):
    async def work(change, ctx, running):
        if change == Change(0, 0) and len(done[1]) < 3:
            raise Requeue(delay=0)

    service, outcomes, done = ordered(work, concurrency=1)
    async with service.running(url), Client(url) as bus:
        await bus.publish_many(changes(2, 3))
        await outcomes.reach("handled", 6)
    assert done == {0: [0, 1, 2], 1: [0, 1, 2]}
    assert outcomes.names[0] == "retried"


async def test_the_wait_in_place_ends_in_a_dead_letter(url, monkeypatch):
    async def work(change, ctx, running):
        if change.step == 0:
            raise Requeue

    monkeypatch.setattr(ordering, "LONGEST_WAIT", 0.3)
    service, outcomes, done = ordered(work)
    async with service.running(url), Client(url) as bus:
        await bus.publish_many(changes(1, 3))
        await outcomes.reach("handled", 2)
    assert outcomes.names == ["retried", "dead", "handled", "handled"]
    assert ((await take(url, "billing.dead"))[0].headers["leveret-reason"], done) == ("exhausted", {0: [1, 2]})


async def test_the_breaker_keeps_the_order(url):
    down = True

    async def work(change, ctx, running):
        if down:
            raise ConnectionError

    service, outcomes, done = ordered(work, prefetch=20, policy=Policy(retry_delays=(), requeue_delays=(0,)))
    async with service.running(url) as worker, service.running(url) as standby, Client(url) as bus:
        await bus.publish_many(changes(8, 10))
        await outcomes.reach("retried", 6)
        assert "breaker" in (await worker.health()).reason
        down = False
        await outcomes.reach("handled", 80)
    assert (done, standby.counts.total()) == ({vm: list(range(10)) for vm in range(8)}, 0)


@pytest.mark.parametrize("grace", [5, 0])
async def test_stopping_hands_over_in_order(url, grace):
    async def work(change, ctx, running):
        await asyncio.sleep(0.003 * (change.vm + 1))

    service, outcomes, done = ordered(work, prefetch=30)
    async with service.running(url), Client(url):
        pass
    async with Client(url) as bus:
        await bus.publish_many(changes(4, 60))
    workers = [service.running(url, grace=grace) for _ in range(5)]
    for worker in workers:
        await worker.__aenter__()
    for number, worker in enumerate(workers, 1):
        await outcomes.reach("handled", 240 if number == 5 else number * 15)
        await worker.__aexit__(None, None, None)
    assert done == {vm: list(range(60)) for vm in range(4)}


async def test_after_a_cut_a_value_waits_for_its_handler_that_still_runs(vhost, proxy):
    gate = asyncio.Event()

    async def work(change, ctx, running):
        if change.vm == 0:
            await gate.wait()

    service, outcomes, done = ordered(work)
    async with service.running(proxy.url), Client(vhost.url) as bus:
        await bus.publish_many([*changes(1, 3), Change(1, 0)])
        await outcomes.reach("handled")
        proxy.cut()
        await bus.publish(Change(2, 0))
        await until(lambda: done[2])
        gate.set()
        await until(lambda: 2 in done[0])
    assert done[0] == [0, 0, 1, 2]


async def test_none_is_no_value_and_a_failing_order_by_is_a_dead_letter(memory_url):
    service, both = Service("billing", order_by=lambda body: body["vm"]), asyncio.Barrier(2)

    @service.event("Change")
    async def apply(body: dict):
        await both.wait()

    outcomes = Outcomes(service)
    async with service.running(memory_url), Client(memory_url) as bus:
        await bus.publish_many([{"vm": None}, {}, {"vm": []}, {"vm": None}], "Change")
        await outcomes.reach("handled", 2)
        assert all("order_by failed" in str(report.error) for report in await outcomes.reach("dead", 2))


def test_batches_are_refused():
    with pytest.raises(UsageError, match="cannot take batches"):
        Service("billing", order_by=id).event(batch=Batch())


APP = """
    import asyncio, os
    from leveret import Service

    billing = Service("billing", order_by=lambda number: number % 4)

    @billing.event("Change")
    async def apply(number: int):
        await asyncio.sleep(0.001)
        if number in (21, 25):
            os._exit(1)
        with open("handled", "a") as ledger:
            print(number, file=ledger)
"""


def test_crash_isolation_keeps_the_order(vhost, tmp_path):
    with Leveret(tmp_path, "run", "app:billing", "--workers", "1", url=vhost.url, app=APP) as run:
        run.says("is consuming")
        with SyncClient(vhost.url) as bus:
            bus.publish_many(range(100), "Change")
        wait_until(lambda: len(set(lines(tmp_path / "handled"))) == 98, timeout=120)
        assert run.stop() == 0
    dead = [(int(body), properties.headers["leveret-reason"]) for _, properties, body in vhost.drain("billing.dead")]
    assert dead == [(21, "crashed"), (25, "crashed")]
    first_runs = list(dict.fromkeys(map(int, lines(tmp_path / "handled"))))
    for value in range(4):
        assert [n for n in first_runs if n % 4 == value] == [n for n in range(value, 100, 4) if n not in (21, 25)]
    assert vhost.depth("billing.trials") == 0
