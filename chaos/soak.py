"""`python -m chaos.soak`: does a long-lived worker or client grow? docs/chaos.md describes the run."""

import argparse
import asyncio
import logging
import os
import subprocess
import sys
import time
from contextlib import asynccontextmanager, contextmanager, suppress

from chaos.census import Census
from leveret import CallTimeout, Client, Context, DeadLetter, Drop, Requeue, Retry, Service, SyncClient
from leveret.cli.common import run_async
from tests.support.install import DEBIAN_SUITES
from tests.support.proxy import Proxy
from tests.support.rabbit import Cluster
from tests.support.vhost import Vhost
from tests.support.waiting import until

FAILURES = [Retry, lambda: Requeue(delay=0), Drop, DeadLetter, KeyError]
FAILURES_EVERY = 1000
PADDING = "x" * 200
PATIENCE = 120
WARM_UP = 2  # rounds, in which caches and pools fill
MOST_GROWTH = 1.1  # of memory and of allocations


class Workload:
    """A worker and a client that live through every round."""

    def __init__(self, proxy):
        self.sent = 0
        self.cuts = 0
        self._proxy = proxy
        self._awaited = set()
        self._dawdling = 0
        self._service = service = Service("soak", concurrency=32, prefetch=500)
        service.event("order")(self._relay)
        service.event("relayed")(self._receive)
        service.command("Echo")(_echo)
        service.command("Dawdle")(self._dawdle)
        self._visitor = Service("visitor")
        self._visitor.command("Echo")(_echo)

    @asynccontextmanager
    async def running(self):
        async with self._service.running(self._proxy.url) as self._worker, Client(self._proxy.url) as self._bus:
            yield self

    async def round(self, messages):
        """Relay messages through a cut of every connection, and return the census once they are done."""
        numbers = range(self.sent, self.sent + messages)
        self.sent += messages
        self._awaited = set(numbers)
        orders = ({"number": number, "padding": PADDING} for number in numbers)
        await asyncio.gather(self._bus.publish_many(orders, "order"), self._cut_when(messages // 2))
        await asyncio.gather(self._visit(), *(self._call_in_vain() for _ in range(4)))
        await until(lambda: not self._awaited, PATIENCE)
        assert await self._bus.call("soak.Echo", {"a": 1}, timeout=PATIENCE) == {"a": 1}
        await until(lambda: not self._dawdling, PATIENCE)
        await until(self._worker.health, PATIENCE)
        self._awaited = set()
        return Census.take()

    async def _cut_when(self, left):
        await until(lambda: len(self._awaited) <= left, PATIENCE)
        self._proxy.cut()
        self.cuts += 1

    async def _call_in_vain(self):
        await self._bus.call("soak.Echo", {}, timeout=PATIENCE)  # connected again
        with suppress(CallTimeout):
            await self._bus.call("soak.Dawdle", {}, timeout=0.2)
            raise AssertionError("the call should have timed out")

    async def _visit(self):
        """A worker and both kinds of client, which start, work and stop."""

        def call_from_a_thread():
            with SyncClient(self._proxy.url) as bus:
                bus.call("visitor.Echo", {})

        async with self._visitor.running(self._proxy.url), Client(self._proxy.url) as bus:
            await bus.call("visitor.Echo", {})
            await asyncio.to_thread(call_from_a_thread)

    async def _relay(self, order: dict, ctx: Context):
        number = order["number"]
        if ctx.attempt == 1 and number % FAILURES_EVERY < len(FAILURES):
            error = FAILURES[number % FAILURES_EVERY]()
            if isinstance(error, Drop | DeadLetter):
                self._awaited.discard(number)
            raise error
        ctx.publish({"number": number}, "relayed")

    async def _receive(self, output: dict):
        self._awaited.discard(output["number"])

    async def _dawdle(self, request: dict):
        self._dawdling += 1
        await asyncio.sleep(1)
        self._dawdling -= 1


def _echo(request: dict):
    return request


@contextmanager
def logs_discarded():
    """Records are still made, but nothing prints or keeps them."""
    log, nowhere = logging.getLogger("leveret"), logging.NullHandler()
    log.addHandler(nowhere)
    log.propagate = False
    try:
        yield
    finally:
        log.propagate = True
        log.removeHandler(nowhere)


def resident_megabytes():
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())])) / 1024


async def soak(proxy, messages, rounds):
    """Print a row for every fifth round, and return what has grown."""
    print("  messages  cuts  seconds  memory MB   objects  allocations  tasks  threads  sockets")
    started = time.monotonic()
    async with Workload(proxy).running() as workload:

        async def round():
            census = await workload.round(-(-messages // rounds))
            if workload.cuts % 5 == 0 or workload.cuts in (WARM_UP + 1, rounds):
                tasks, threads, sockets = census.resources.values()
                print(
                    f"{workload.sent:>10,}{workload.cuts:>6}{time.monotonic() - started:>9.0f}"
                    f"{resident_megabytes():>11.1f}{census.objects.total():>10,}{census.blocks:>13,}"
                    f"{tasks:>7}{threads:>9}{sockets:>9}",
                    flush=True,
                )
            return census

        for _ in range(WARM_UP):
            await round()
        early, early_memory = await round() & await round(), resident_megabytes()
        between = rounds - WARM_UP - 4
        for _ in range(between):
            await round()
        late, late_memory = await round() & await round(), resident_megabytes()
    sizes = {"allocations": (early.blocks, late.blocks), "MB": (early_memory, late_memory)}
    swollen = {name: int(after - before) for name, (before, after) in sizes.items() if after > before * MOST_GROWTH}
    return late.growth_since(early, between) | swollen


def main():
    parser = argparse.ArgumentParser(
        prog="python -m chaos.soak", description="Check that a worker and a client stay flat, on a throwaway broker."
    )
    parser.add_argument("--messages", type=int, default=1_000_000, help="default: %(default)s")
    parser.add_argument("--reconnects", type=int, default=50, help="one in each round (default: %(default)s)")
    parser.add_argument("--rabbitmq", choices=["system", *DEBIAN_SUITES], help="the broker's version")
    given = parser.parse_args()
    if given.reconnects < 15 or given.messages < 100 * given.reconnects:
        parser.error("a trend needs at least 15 reconnects, and 100 messages for each")
    with Cluster(given.rabbitmq) as cluster, Vhost(cluster.urls[0]) as vhost, Proxy(vhost.url) as proxy:
        print(f"RabbitMQ {cluster.version}")
        with logs_discarded():
            grown = run_async(soak(proxy, given.messages, given.reconnects))
    print(f"FAILED: these grew: {grown}" if grown else "PASSED")
    return 1 if grown else 0


if __name__ == "__main__":
    sys.exit(main())
