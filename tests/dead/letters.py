"""Dead letters for tests, encoded by pika."""

from leveret.broker import open_broker
from leveret.ops.dead.visit import Visit
from leveret.topology import Binding, ExchangeNames, Layout
from tests.support.bus import has_depth, open_channel, put, raw_message
from tests.support.waiting import until

LAYOUT = Layout("billing", ExchangeNames())
DEAD, EVENTS = "billing.dead", "billing.events"


async def declare(url, *declarations):
    async with open_channel(url) as channel:
        await channel.declare_all(declarations)


async def declare_billing(url):
    bindings = {"events": [Binding("events", "#")], "commands": []}
    await declare(url, *ExchangeNames().exchanges(), *LAYOUT.declarations(bindings))


def letter(number, error_type="KeyError", key="order.paid", body=None, **properties):
    headers = {
        "leveret-key": key,
        "leveret-queue": EVENTS,
        "leveret-exchange": "events",
        "leveret-reason": "unexpected",
        "leveret-dead-id": f"dead-{number}",
        "leveret-time": 1_800_000_000_000 + number * 1000,
        "leveret-error-type": error_type,
        "leveret-error": f"order {number}",
        "leveret-raised-at": "billing.app.charge:10",
        "leveret-traceback": "Traceback (most recent call last):\n  ...",
        "leveret-attempts": 2,
    } | properties.pop("headers", {})
    properties = {"message_id": f"m{number}", "content_type": "application/json", "delivery_mode": 2} | properties
    body = b'{"n": %d}' % number if body is None else body
    return raw_message("dead-letters", "billing", body, headers=headers, **properties)


async def fill(url, count, start=0):
    await put(url, *(letter(n, "KeyError" if n % 3 else "ValueError") for n in range(start, start + count)))


async def reject(url, queue, dead_queue):
    async with open_channel(url) as channel:
        channel.reject(await until(lambda: channel.get(queue)))
        await has_depth(url, dead_queue, 1)


async def look_often(url, queue, times):
    """Each look takes and returns every message as a command does, without connecting and checking anew."""
    seen = []
    async with Visit.open(open_broker(url), 30) as visit:
        for _ in range(times):
            await visit.scan(queue, seen.append, None)
    return len(seen)


def ids(messages):
    return [each.id for each in messages]


def numbered(numbers):
    return [f"m{number}" for number in numbers]


async def contents(url, queue):
    """Everything in a queue, in order. Nothing is removed, but each counts as delivered."""
    found = []
    async with open_channel(url) as channel:
        if ready := (await channel.inspect(queue)).ready:
            await channel.consume(queue, ready, found.extend)
            await until(lambda: len(found) == ready)
    return found
