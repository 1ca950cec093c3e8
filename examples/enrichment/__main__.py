import asyncio
import json
import logging
import os
import shutil
import sys

from redis import Redis

from leveret import Client, LeveretError

from .consumer import enrichment
from .faults import cause_faults
from .servers import RedisServer, Warehouse


async def main() -> bool:
    with Warehouse() as warehouse, RedisServer() as redis:
        os.environ.update(WAREHOUSE_URL=warehouse.url, REDIS_URL=redis.url)
        async with enrichment.running(connect_timeout=5) as worker, Client() as bus:
            await cause_faults(worker, bus, warehouse, redis)
        with Redis.from_url(redis.url) as cache:
            cached = sum(json.loads(cache.get(key) or "null") == record for key, record in warehouse.records.items())
    print(f"The cache holds {cached} of {len(warehouse.records)} records. Outcomes: {dict(worker.counts)}")
    return cached == len(warehouse.records)


if not shutil.which("redis-server"):
    sys.exit("This example starts a Redis of its own, and needs redis-server on the PATH.")
logging.basicConfig(stream=sys.stdout, format="   %(message)s")
logging.getLogger("leveret").setLevel(logging.INFO)
logging.getLogger("pika").setLevel(logging.CRITICAL)
try:
    sys.exit(0 if asyncio.run(main()) else 1)
except LeveretError as error:
    sys.exit(str(error))
