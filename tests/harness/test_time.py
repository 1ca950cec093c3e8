"""Virtual time: what it skips, and what it must wait for."""

import asyncio
import threading
import time
from contextlib import suppress
from datetime import timedelta

import pytest
import uvloop

from leveret import Context, Policy, Requeue, Service
from leveret.testing import Harness, NotIdle
from leveret.testing.clock import VirtualClock

DAY = 24 * 3600


def service_of(handler, **options):
    service = Service("billing", **options)
    service.event("job")(handler)
    return service


async def run_one(handler, **options):
    async with Harness(service_of(handler, **options)) as bus:
        await bus.publish({}, "job")
        await bus.idle(allow_dead=True)
        return bus.elapsed, [each.outcome for each in bus.outcomes]


async def not_yet(job: dict):
    raise Requeue("not yet")


async def test_requeues_take_exactly_their_delays():
    assert await run_one(not_yet) == (1 + 10 + 60 + 600 + 3600, ["requeued"] * 5 + ["dead"])


@pytest.mark.parametrize("delay", [0.5, 60, 3599.5, 7 * DAY])
async def test_advance_runs_what_is_due_and_nothing_later(delay):
    async with Harness(service_of(not_yet, policy=Policy(requeue_delays=(delay, delay)))) as bus:
        await bus.publish({}, "job")
        await bus.advance(delay - 0.01)
        assert len(bus.requeued) == 1
        await bus.advance(timedelta(milliseconds=10))
        assert (len(bus.requeued), bus.elapsed) == (2, delay)


async def test_a_quiet_week_takes_a_few_steps(monkeypatch):
    steps, move_to = [], VirtualClock.move_to
    monkeypatch.setattr(VirtualClock, "move_to", lambda clock, moment: (steps.append(moment), move_to(clock, moment)))
    async with Harness(service_of(not_yet, policy=Policy(requeue_delays=(7 * DAY,)))) as bus:
        await bus.publish({}, "job")
        await bus.advance(timedelta(days=14), allow_dead=True)
        assert (len(bus.dead), bus.elapsed) == (1, 14 * DAY)
    assert len(steps) < 200  # the worker polls 604,800 times in that span


async def test_time_stands_still_between_waits():
    async with Harness(service_of(not_yet, policy=Policy(requeue_delays=(0.5,)))) as bus:
        await bus.publish({}, "job")
        await asyncio.sleep(0.6)
        assert (len(bus.outcomes), bus.elapsed) == (1, 0)


async def test_the_tests_own_timeout_is_real():
    async with asyncio.timeout(60):
        assert (await run_one(not_yet))[0] > 60


async def in_generator():
    async def slow():
        await asyncio.sleep(300)
        yield

    async for _ in slow():
        pass


async def in_task_group():
    async with asyncio.TaskGroup() as group:
        group.create_task(asyncio.sleep(100))
        group.create_task(asyncio.sleep(300))


async def behind_a_lock():
    async def turn():
        async with lock:
            await asyncio.sleep(100)

    lock = asyncio.Lock()
    await asyncio.gather(turn(), turn(), turn())


async def under_timeout():
    with suppress(TimeoutError):
        async with asyncio.timeout(300):
            await asyncio.sleep(500)


async def under_wait_for():
    with suppress(TimeoutError):
        await asyncio.wait_for(asyncio.sleep(500), 300)


SLEEPS = {
    "sleep": lambda: asyncio.sleep(300),
    "task": lambda: asyncio.create_task(asyncio.sleep(300)),
    "gather": lambda: asyncio.gather(asyncio.sleep(1), asyncio.sleep(300)),
    "wait": lambda: asyncio.wait([asyncio.create_task(asyncio.sleep(each)) for each in (1, 300)]),
    **{each.__name__: each for each in (in_generator, in_task_group, behind_a_lock, under_timeout, under_wait_for)},
}


@pytest.mark.parametrize("new_loop", [asyncio.new_event_loop, uvloop.new_event_loop], ids=["asyncio", "uvloop"])
@pytest.mark.parametrize("sleep", SLEEPS)
def test_a_handlers_sleep_is_virtual(sleep, new_loop):
    async def handler(job: dict):
        started = asyncio.get_running_loop().time()
        await SLEEPS[sleep]()
        assert asyncio.get_running_loop().time() - started == pytest.approx(300)

    with asyncio.Runner(loop_factory=new_loop) as runner:
        assert runner.run(run_one(handler)) == (300, ["handled"])
        assert "call_soon" not in vars(runner.get_loop())


async def test_a_sleeping_handler_times_out():
    async def handler(job: dict):
        await asyncio.sleep(DAY)

    assert await run_one(handler, policy=Policy(requeue_delays=(10,))) == (600 + 10 + 600, ["requeued", "dead"])


async def test_time_waits_for_a_plain_handler():
    def handler(job: dict):
        time.sleep(0.1)

    elapsed, outcomes = await run_one(handler)
    assert outcomes == ["handled"]
    assert elapsed < 20


@pytest.fixture
async def read_slowly():
    async def answer(_, writer):
        await asyncio.sleep(0.1)
        writer.close()

    async def read():
        reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
        await reader.read()
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1") as server:
        yield read


async def beside_a_heartbeat(read):
    async def beat():
        while True:
            await asyncio.sleep(10)

    beating = asyncio.create_task(beat())
    await read()
    beating.cancel()


@pytest.mark.parametrize(
    "wait",
    [
        lambda read: read(),
        lambda read: asyncio.wait_for(read(), 30),
        lambda read: asyncio.gather(read(), asyncio.sleep(0.01)),
        lambda read: asyncio.to_thread(time.sleep, 0.1),
        lambda read: asyncio.wait_for(asyncio.get_running_loop().run_in_executor(None, time.sleep, 0.1), 30),
        beside_a_heartbeat,
    ],
)
async def test_time_waits_for_real_io(wait, read_slowly):
    async def handler(job: dict):
        await wait(read_slowly)

    elapsed, outcomes = await run_one(handler)
    assert outcomes == ["handled"]
    assert elapsed < 20


async def test_each_timeout_gets_its_full_real_time():
    async def handler(job: dict):
        for _ in range(30):
            async with asyncio.timeout(1):
                await asyncio.to_thread(time.sleep, 0.04)

    assert (await run_one(handler))[1] == ["handled"]


async def test_a_hung_thread_times_out_in_real_time():
    released = threading.Event()

    def handler(job: dict):
        released.wait(30)

    try:
        assert await run_one(handler, policy=Policy(timeout=0.1)) == (0.1, ["dead"])
    finally:
        released.set()


async def test_a_timer_that_outlives_its_handler_becomes_real():
    rang = asyncio.Event()

    async def handler(job: dict):
        asyncio.get_running_loop().call_later(0.05, rang.set)

    assert await run_one(handler) == (0, ["handled"])
    await asyncio.wait_for(rang.wait(), 20)


async def test_a_stuck_handler_is_shown_where_it_waits():
    async def handler(job: dict):
        await released.wait()  # for ever

    released = asyncio.Event()
    async with Harness(service_of(handler), patience=1) as bus:
        await bus.publish({}, "job")
        with pytest.raises(NotIdle, match=r"(?s)real time.*billing.events has 1 message.*# for ever"):
            await bus.idle()
        released.set()


async def test_an_endless_conversation_is_cut_short():
    async def handler(job: dict, ctx: Context):
        await asyncio.sleep(60)
        ctx.publish(job, "job")

    async with Harness(service_of(handler)) as bus:
        await bus.publish({}, "job")
        with pytest.raises(NotIdle, match="within 3600 virtual seconds"):
            await bus.idle(within=timedelta(hours=1))
        assert (len(bus.handled), bus.elapsed) == (60, 3600)


async def test_patience_lasts_while_time_races_to_a_deadline():
    async def handler(job: dict, ctx: Context):
        await asyncio.sleep(60)
        time.sleep(0.02)
        ctx.publish(job, "job")

    async with Harness(service_of(handler), patience=1) as bus:
        await bus.publish({}, "job")
        await bus.advance(3600)
        assert len(bus.handled) == 60


async def test_an_endless_loop_in_no_time_runs_out_of_patience():
    async def handler(job: dict, ctx: Context):
        ctx.publish(job, "job")

    async with Harness(service_of(handler), patience=1) as bus:
        await bus.publish({}, "job")
        with pytest.raises(NotIdle, match=r"(?s)real time.*'job' .* handled"):
            await bus.idle()


async def test_a_message_that_always_asks_for_its_own_delay_ends_as_a_dead_letter():
    async def handler(job: dict):
        raise Requeue(delay=30)

    assert await run_one(handler) == (143 * 30, ["requeued"] * 143 + ["dead"])


class Outage:
    def __init__(self, **policy):
        self.is_on = True
        self.service = service_of(self.handle, policy=Policy(**policy))

    async def handle(self, job: dict):
        if self.is_on:
            raise ConnectionError("the database is down")


@pytest.mark.parametrize(("requeue_delay", "latest"), [(1, 620), (300, 1000)], ids=["open", "opens-and-closes"])
async def test_an_outage_opens_the_breaker_and_costs_nothing(requeue_delay, latest):
    outage = Outage(requeue_delays=(requeue_delay,) * 3)
    async with Harness(outage.service) as bus:
        await bus.publish_many([{}] * 10, "job")
        with pytest.raises(NotIdle, match="the breaker of billing is open") as failure:
            await bus.idle()
        assert isinstance(failure.value.__cause__, ConnectionError)
        assert 600 <= bus.elapsed < latest
        outage.is_on = False
        await bus.idle()
        assert len(bus.handled) == 10


async def test_the_breakers_day_can_be_sat_out(caplog):
    caplog.set_level("CRITICAL", "leveret")
    async with Harness(Outage(retry_delays=(), requeue_delays=(3600,)).service) as bus:
        await bus.publish_many([{}] * 5, "job")
        await bus.idle(within=timedelta(days=2), allow_dead=True)
        assert [each.reason for each in bus.dead] == ["exhausted"] * 5
        assert DAY < bus.elapsed < DAY + 2 * 3600 + 60
