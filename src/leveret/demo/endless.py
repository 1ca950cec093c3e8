"""The story without an end, for the console: with commands and logs to watch, and a classic queue to migrate."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from itertools import count

from leveret.broker import Url, open_broker
from leveret.client import Client
from leveret.demo import MACHINES, emit
from leveret.demo.story import CENTS_AN_HOUR, billing_service, reporting_service
from leveret.errors import CallTimeout
from leveret.logs import BusLogHandler
from leveret.ops.connecting import connected
from leveret.topology import Binding, Queue, Route

OLD_QUEUE = "legacy.invoices"


@asynccontextmanager
async def endless_story(url: Url) -> AsyncIterator[None]:
    """For the embedded bus only: it uses plain names, and removes nothing. It is entered with trouble to show."""
    billing, broker = billing_service(), open_broker(url)

    @billing.command("Quote")
    async def quote(request: dict[str, str]) -> dict[str, int]:
        return {"cents_an_hour": CENTS_AN_HOUR[request["flavor"]]}

    async with AsyncExitStack() as stack:
        log, handler = logging.getLogger("leveret"), BusLogHandler("cloud", broker)
        log.addHandler(handler)
        stack.callback(handler.close)
        stack.callback(log.removeHandler, handler)
        for service in (billing, reporting_service()):
            await stack.enter_async_context(service.running(broker))
        async with connected(broker, "leveret demo") as connection:
            old = Queue(OLD_QUEUE, {"x-message-ttl": 3_600_000}), Route(Binding("events", "vm.deleted"), OLD_QUEUE)
            await (await connection.channel()).declare_all(old)
        client = await stack.enter_async_context(Client(broker, name="cloud"))
        async for _ in emit(client, range(1, 3 * MACHINES + 1), pace=0):
            pass
        traffic = asyncio.create_task(_go_on(client))
        try:
            yield
        finally:
            traffic.cancel()
            with suppress(asyncio.CancelledError):
                await traffic


async def _go_on(client: Client) -> None:
    for number in count(3 * MACHINES + 1):
        async for _ in emit(client, [number], pace=0.2 + 0.12 * math.sin(number / 4)):  # in waves, for the charts
            pass
        if number % 3 == 0:
            with suppress(CallTimeout):  # the computer has slept
                await client.call("billing.Quote", {"flavor": "medium"})
