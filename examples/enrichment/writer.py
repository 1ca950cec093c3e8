"""Writes records to Redis."""

import json
from contextlib import asynccontextmanager

from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

# Messages repeat and overtake each other, so an old version must never replace a newer one.
SET_IF_NEWER = """
local cached = redis.call('GET', KEYS[1])
if not cached or cjson.decode(cached).version < tonumber(ARGV[2]) then redis.call('SET', KEYS[1], ARGV[1]) end
"""


class Writer:
    def __init__(self, redis: Redis) -> None:
        self._redis = redis

    async def write(self, key: str, record: dict) -> None:
        await self._redis.eval(SET_IF_NEWER, 1, key, json.dumps(record), record["version"])


@asynccontextmanager
async def open_writer(url: str):
    # The client's own retries would only hide an outage from the breaker.
    async with Redis.from_url(url, socket_timeout=10, retry=Retry(NoBackoff(), 0)) as redis:
        yield Writer(redis)
