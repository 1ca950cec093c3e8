import asyncio
import http.server
import threading
from contextlib import ExitStack, contextmanager

import httpx
import psycopg
import pytest

from leveret import Client, Context, Policy, Service
from leveret.broker.message import Message
from leveret.clock import Clock
from leveret.worker.breaker import Breaker
from tests.support.bus import Outcomes, depth, open_channel
from tests.support.ports import reserved_port
from tests.support.postgres import Postgres
from tests.support.waiting import until

NO_SECOND_CHANCE = Policy(retry_delays=(0,), requeue_delays=(0.5,))


async def consumers(url):
    async with open_channel(url) as channel:
        return (await channel.inspect("billing.events")).consumers


async def breaker_open(worker):
    async def said():
        return "breaker is open" in (await worker.health()).reason

    await until(said)


async def through_an_outage(url, work, stop, start):
    """With the default policy: the backlog waits in the queue, and all of it is handled afterwards."""
    service, done = Service("billing"), set()

    @service.event("Usage")
    async def charge(number: int):
        await work(number)
        done.add(number)

    outcomes = Outcomes(service)
    async with service.running(url) as worker, Client(url) as bus:
        await bus.publish_many(range(10), "Usage")
        await outcomes.reach("handled", 10)
        await asyncio.to_thread(stop)
        await bus.publish_many(range(10, 200), "Usage")
        await breaker_open(worker)

        async def paused():
            return await consumers(url) == 0 and await depth(url, "billing.events") >= 180

        await until(paused)
        await outcomes.reach("requeued", len(outcomes.of("requeued")) + 1)
        assert len(outcomes.of("requeued")) < 40
        await asyncio.to_thread(start)
        await until(lambda: len(done) == 200, timeout=60)
        assert await worker.health()
    assert not outcomes.of("dead")


async def test_a_stopped_postgresql(vhost):
    with Postgres() as database:

        async def work(number):
            async with await psycopg.AsyncConnection.connect(database.url) as connection:
                await connection.execute("select %s", [number])

        await through_an_outage(vhost.url, work, database.stop, database.start)


class Answering(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(204)
        self.end_headers()

    def log_message(self, *_): ...


@contextmanager
def http_server(port):
    with http.server.ThreadingHTTPServer(("127.0.0.1", port), Answering) as server:
        server.socket.listen(128)
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield
        finally:
            server.shutdown()


async def test_a_stopped_http_server(vhost):
    with reserved_port() as port, ExitStack() as serving:
        async with httpx.AsyncClient(trust_env=False) as client:

            async def work(number):
                (await client.get(f"http://127.0.0.1:{port}/{number}")).raise_for_status()

            def start():
                serving.enter_context(http_server(port))

            start()
            await through_an_outage(vhost.url, work, serving.close, start)


def picky(is_bad, **options):
    service, runs = Service("billing", **{"policy": NO_SECOND_CHANCE, **options}), []

    @service.event("Usage")
    async def charge(number: int, ctx: Context):
        runs.append(number)
        if is_bad(number):
            raise ConnectionError("away")

    return service, Outcomes(service), runs


@pytest.mark.parametrize("arguments", [{}, {"x-single-active-consumer": True}], ids=["shared", "single"])
async def test_probes_differ_and_cost_their_messages_nothing(url, arguments):
    down = True
    service, outcomes, runs = picky(lambda number: down, concurrency=1, queue_arguments=arguments)
    async with service.running(url) as worker, Client(url) as bus:
        await bus.publish_many(range(6), "Usage")
        await breaker_open(worker)
        await outcomes.reach("requeued", 7)
        assert runs[-1] != runs[-3]
        down = False
        await outcomes.reach("handled", 6)
    assert not outcomes.of("dead")


async def test_one_message_that_always_fails_dies_without_opening_it(url, caplog):
    service, outcomes, _ = picky(lambda number: True, policy=Policy(retry_delays=(), requeue_delays=(0,) * 5))
    async with service.running(url), Client(url) as bus:
        await bus.publish(1, "Usage")
        await outcomes.reach("dead")
    assert "breaker" not in caplog.text


async def test_a_handful_of_bad_messages_never_keeps_healthy_ones_waiting(url):
    service, outcomes, runs = picky(lambda number: number < 0)
    async with service.running(url) as worker, Client(url) as bus:
        await bus.publish_many(range(-8, 0), "Usage")
        await breaker_open(worker)
        await outcomes.reach("requeued", 8)
        before = len(runs)
        await bus.publish_many(range(100), "Usage")
        await outcomes.reach("handled", 100)
    assert runs[before:].index(0) <= 2


async def test_a_handler_that_still_works_does_not_end_anothers_outage(memory_url):
    down = True
    service, outcomes, _ = picky(lambda number: down, policy=Policy(retry_delays=(0,), requeue_delays=(0,)))

    @service.event("Audit")
    async def audit(number: int): ...

    async with service.running(memory_url), Client(memory_url) as bus:
        for number in range(10):
            await bus.publish(number, "Usage")
            await bus.publish(number, "Audit")
            await outcomes.reach("handled", number + 1)
        while len(outcomes.of("requeued")) < 30:
            before = len(outcomes.of("handled"))
            await bus.publish(0, "Audit")
            await outcomes.reach("handled", before + 1)
    assert not outcomes.of("dead")


async def test_an_outage_that_hangs_opens_it_too(memory_url):
    service = Service("billing", policy=Policy(timeout=0.05))

    @service.event("Usage")
    async def charge(number: int):
        await asyncio.Event().wait()

    async with service.running(memory_url) as worker, Client(memory_url) as bus:
        await bus.publish_many(range(5), "Usage")
        await breaker_open(worker)


class Timeline:
    def __init__(self):
        self.time, clock = 0, Clock()
        clock.now = lambda: self.time
        self.breaker = Breaker("billing", clock, lambda: None)

    def fail(self, numbers):
        for number in numbers:
            self.breaker.failed("charge", Message("", "", b"\0\0", b"%d" % number), "away")


def test_probes_slow_down_and_an_outage_ends_after_a_day():
    timeline, delays = Timeline(), []
    breaker = timeline.breaker
    timeline.fail([0, 1, 2, 3, 3])
    assert not breaker.is_open
    timeline.fail([4])
    for _ in range(6):
        delays.append(breaker.next_probe)
        breaker.probe_failed()
    assert delays == [1, 2, 4, 8, 10, 10]
    for timeline.time in range(0, 24 * 3600, 3600):
        timeline.fail([0])
        assert breaker.outage_age("charge") == timeline.time
    timeline.time = 24 * 3600
    assert (breaker.is_open, breaker.outage_age("charge")) == (True, None)


def test_with_nothing_left_to_probe_it_consumes_again_until_the_next_failure():
    timeline = Timeline()
    timeline.fail(range(5))
    for timeline.time, is_open in ((5, True), (30, False)):
        timeline.breaker.found_nothing_to_probe()
        assert timeline.breaker.is_open == is_open
    timeline.fail([9])
    assert (timeline.breaker.is_open, timeline.breaker.outage_age("charge")) == (True, 30)
