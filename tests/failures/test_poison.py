"""Messages that kill the process, and innocent ones that only look as if they did."""

import asyncio
from collections import Counter

from leveret import Client, Context, Service, SyncClient
from tests.support.bus import Outcomes, depth, put, raw_message
from tests.support.process import Leveret, lines
from tests.support.waiting import until, wait_until

APP = """
    import ctypes, os, resource, signal
    from leveret import Service

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    billing = Service("billing", prefetch=100)
    DEATHS = {
        100: lambda: os._exit(1),
        101: lambda: ctypes.string_at(0),
        700: lambda: os.kill(os.getpid(), signal.SIGKILL),
    }

    @billing.event("Usage")
    async def charge(number: int):
        with open("deaths" if number in DEATHS else "handled", "a") as ledger:
            print(number, file=ledger)
        DEATHS.get(number, int)()
"""


def test_exactly_the_three_guilty_messages_die(vhost, tmp_path):
    with Leveret(tmp_path, "run", "app:billing", "--workers", "1", url=vhost.url, app=APP) as run:
        run.says("is consuming")
        with SyncClient(vhost.url) as bus:
            bus.publish_many(range(1000), "Usage")
        run.says("is a dead letter", times=3, timeout=150)
        wait_until(lambda: len(set(lines(tmp_path / "handled"))) == 997)
        assert run.stop() == 0
    letters = {int(body): properties.headers for _, properties, body in vhost.drain("billing.dead")}
    assert {number: (each["leveret-reason"], each["leveret-crashes"]) for number, each in letters.items()} == {
        100: ("crashed", 3),
        101: ("crashed", 3),
        700: ("crashed", 3),
    }
    assert run.output.count("is a dead letter") == 3
    assert all(3 <= deaths <= 5 for deaths in Counter(lines(tmp_path / "deaths")).values())
    assert vhost.depth("billing.events") == vhost.depth("billing.suspects") == 0


def slow_service():
    service, gate, running = Service("billing", concurrency=2), asyncio.Event(), []

    @service.event("Usage")
    async def charge(number: int):
        running.append(number)
        await gate.wait()

    return service, Outcomes(service), gate, running


async def test_many_graceful_restarts_blame_nobody(url):
    service, outcomes, gate, running = slow_service()
    async with Client(url) as bus:
        for restart in range(25):
            async with service.running(url, grace=0):
                if not restart:
                    await bus.publish_many(range(3), "Usage")
                await until(lambda: running)
            running.clear()
    gate.set()
    async with service.running(url):
        await outcomes.reach("handled", 3)
    assert (sorted(running), await depth(url, "billing.dead")) == ([0, 1, 2], 0)


async def test_many_cuts_blame_nobody(vhost, proxy):
    service, gates = Service("billing"), asyncio.Queue()

    @service.event("Usage")
    async def charge(number: int):
        gates.put_nowait(gate := asyncio.Event())
        await gate.wait()

    outcomes = Outcomes(service)
    async with service.running(proxy.url) as worker:
        vhost.publish("events", "Usage", b"1")
        for _ in range(7):
            gate, times_up = await asyncio.wait_for(gates.get(), 30), worker._link.times_up
            proxy.cut()
            await until(lambda: worker._link.times_up > times_up)  # noqa: B023
            gate.set()
        (await asyncio.wait_for(gates.get(), 30)).set()
        await outcomes.reach("handled")
    assert vhost.depth("billing.dead") == 0


async def test_suspects_that_another_worker_left_behind_run_with_nothing_else(url):
    service, at_once, most_beside_suspect = Service("billing"), set(), []

    @service.event("Usage")
    async def charge(number: int):
        at_once.add(number)
        await asyncio.sleep(0.01)
        if any(each < 0 for each in at_once):
            most_beside_suspect.append(len(at_once))
        at_once.remove(number)

    outcomes = Outcomes(service)
    async with service.running(url), Client(url) as bus:
        origin = {"leveret-key": "Usage", "leveret-queue": "billing.events"}
        await put(url, *(raw_message("billing.back", "suspects", b"%d" % n, headers=origin) for n in (-1, -2)))
        published = 0
        while len(most_beside_suspect) < 2:
            published += len(await bus.publish_many(range(published, published + 20), "Usage"))
            await outcomes.reach("handled", published - 10)
    assert most_beside_suspect == [1, 1]


async def test_a_suspect_stops_the_other_services_of_its_process_but_may_call_them(url):
    billing, pricing, running, beside = Service("billing"), Service("pricing"), set(), []

    @billing.event("Usage")
    async def charge(number: int, ctx: Context):
        await ctx.call("pricing.Quote")
        beside.append(len(running))

    @pricing.command("Quote")
    async def quote(body: None): ...

    @pricing.event("Tariff")
    async def tariff(number: int):
        running.add(number)
        await asyncio.sleep(0.05)
        running.remove(number)

    async with billing.running(url):
        origin = {"leveret-key": "Usage", "leveret-queue": "billing.events"}
    await put(url, raw_message("billing.back", "suspects", b"1", headers=origin))
    async with pricing.running(url) as other, Client(url) as bus:
        await bus.publish_many(range(400), "Tariff")
        async with billing.running(url):
            await until(lambda: other.counts["handled"] == 401)
    assert beside == [0]


async def test_a_rolling_deploy_makes_no_suspects(url, caplog):
    service, _, _, running = slow_service()
    for restart in range(4):
        async with service.running(url, grace=0), Client(url) as bus:
            if not restart:
                await bus.publish_many(range(6), "Usage")
            await until(lambda: len(running) == 2)
        running.clear()
    assert "keep coming back" not in caplog.text
