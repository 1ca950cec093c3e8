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


def test_probes_slow_down_and_an_outage_ends_after_a_day():
    clock, time = Clock(), 0
    clock.now = lambda: time
    breaker, delays = Breaker("billing", clock, lambda: None), []
    for number in range(5):
        assert not breaker.is_open
        breaker.retries_used_up(Message("", "", b"\0\0", b"%d" % number), "away")
    for _ in range(6):
        delays.append(breaker.next_probe)
        breaker.probe_failed()
    assert (delays, breaker.in_outage) == ([1, 2, 4, 8, 10, 10], True)
    time = 24 * 3600
    assert (breaker.is_open, breaker.in_outage) == (True, False)
