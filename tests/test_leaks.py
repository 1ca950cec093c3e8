import asyncio
import socket

from chaos.census import Census
from chaos.soak import Workload, logs_discarded
from leveret.cli.common import run_async

ROUNDS = 4


def test_nothing_piles_up_through_reconnects_failures_timed_out_calls_and_restarts(proxy):
    async def growth():
        async with Workload(proxy).running() as workload:
            await workload.round(1000)
            early = await workload.round(200)
            for _ in range(ROUNDS):
                late = await workload.round(200)
            if late.growth_since(early, ROUNDS):  # a duplicate may have been in flight
                late &= await workload.round(200)
        return late.growth_since(early, ROUNDS)

    # On the loop of `leveret run`: asyncio's own keeps up to a hundred cancelled timers, which look like a leak.
    with logs_discarded():
        assert run_async(growth()) == {}


async def test_the_census_sees_a_leak():
    class Kept:
        pass

    before = Census.take()
    kept = [Kept() for _ in range(ROUNDS)]
    task = asyncio.create_task(asyncio.Event().wait())
    with socket.socket():
        grown = Census.take().growth_since(before, ROUNDS)
    task.cancel()
    assert {Kept.__qualname__: len(kept), "tasks": 1, "sockets": 1}.items() <= grown.items()
