"""Runs the service through five faults, and waits to see each one's outcome."""

import asyncio
from collections.abc import Callable

from leveret import Client, Worker

from .consumer import RecordChanged
from .servers import RedisServer, Warehouse


async def cause_faults(worker: Worker, bus: Client, warehouse: Warehouse, redis: RedisServer) -> None:
    def load(kind: str, id: int) -> RecordChanged:
        warehouse.records[f"{kind}:{id}"] = {"version": 1, "name": f"{kind.title()} {id}"}
        return RecordChanged(kind, id)

    def all_handled() -> bool:
        return worker.counts["handled"] >= len(warehouse.records)

    print("0. All is well")
    await bus.publish_many([load("customer", id) for id in range(20)])
    await until(all_handled)

    print("1. Broken JSON")
    await bus.publish(b'{"kind": "order", "id": ', key="RecordChanged")
    await until(lambda: worker.counts["dead"])

    print("2. An unsupported kind")
    await bus.publish(RecordChanged("weather", 1))
    await until(lambda: worker.counts["dropped"])

    print("3. A record that is not there yet")
    await bus.publish(RecordChanged("order", 1))
    await until(lambda: worker.counts["requeued"])
    load("order", 1)
    await until(all_handled)

    print("4. The warehouse drops the connection")
    warehouse.hang_up_on.add("order:2")
    await bus.publish(load("order", 2))
    await until(all_handled)

    print("5. Redis is killed, and comes back")
    redis.kill()
    await bus.publish_many([load("order", id) for id in range(3, 31)])
    await until(lambda: worker.breaker_is_open)
    await asyncio.to_thread(redis.start)
    await until(all_handled)


async def until(condition: Callable[[], object]) -> None:
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.02)
