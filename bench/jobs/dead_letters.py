"""`leveret dead groups` against a bare pika reader, and `replay --all` against a get, publish, confirm, ack loop.

Each contender is a whole process, timed from its start to its exit.
"""

import asyncio
import json
import time

from bench.results import Result, Target, ratio
from leveret.broker import open_broker
from leveret.topology import ExchangeNames, Layout
from tests.support.bus import put, raw_message
from tests.support.waiting import wait_until

DEAD, EVENTS = "billing.dead", "billing.events"
ERRORS = "KeyError", "ValueError", "TimeoutError"
BODY = json.dumps({"padding": "x" * 1009}).encode()
TRACEBACK = (
    "Traceback (most recent call last):\n" + '  File "/srv/billing/app.py", line 10, in charge\n    step()\n' * 16
)

# Every child prints its own peak memory as it ends.
REPORT = "import atexit; from bench.usage import peak_mb; atexit.register(lambda: print(peak_mb()))\n"
LEVERET = "from leveret.cli import main; main()"
PIKA = """
import sys, pika
connection, count = pika.BlockingConnection(pika.URLParameters(sys.argv[1])), int(sys.argv[2])
channel = connection.channel()
"""
# Like `groups` it must leave them in the queue, so it acks nothing, and one prefetch is not enough.
PIKA_READ = f"""{PIKA}
read = 0
def take(*_):
    global read
    read += 1
for start in range(0, count, 50_000):
    channel.basic_qos(prefetch_count=50_000)
    channel.basic_consume({DEAD!r}, take)
    while read < min(start + 50_000, count):
        connection.process_data_events(1)
"""
PIKA_LOOP = f"""{PIKA}
channel.confirm_delivery()
for _ in range(count):
    method, properties, body = channel.basic_get({DEAD!r})
    channel.basic_publish("billing.back", "events", body, properties, mandatory=True)
    channel.basic_ack(method.delivery_tag)
connection.close()
"""


def dead_letter(number):
    headers = {
        "leveret-key": f"order.{number % 5}",
        "leveret-reason": "unexpected",
        "leveret-queue": EVENTS,
        "leveret-exchange": "events",
        "leveret-dead-id": f"{number:032x}",
        "leveret-time": int(time.time() * 1000),
        "leveret-worker": "host:1234",
        **{f"leveret-{name}": 1 for name in ("attempts", "requeues", "unexpected", "waited")},
        "leveret-error-type": ERRORS[number % 3],
        "leveret-handler": "billing.app.charge",
        "leveret-raised-at": "billing.app.charge:10",
        "leveret-error": f"order {number}",
        "leveret-traceback": TRACEBACK,
        "conversation_id": f"{number:032x}",
    }
    properties = {"message_id": f"{number:032x}", "content_type": "application/json", "delivery_mode": 2}
    return raw_message("", DEAD, BODY, headers=headers, **properties)


async def fill(url, count):
    connection = await open_broker(url).connect("bench")
    await (await connection.channel()).declare_all(Layout("billing", ExchangeNames()).declarations({"events": []}))
    await connection.close()
    for start in range(0, count, 5000):
        await put(url, *map(dead_letter, range(start, min(start + 5000, count))))


def measure(lab, case, contender, count, program, *arguments):
    with lab.start("-c", REPORT + program, *arguments, timeout=1200) as process:
        *lines, peak = process.output().splitlines()
        seconds = process.seconds
    return Result(case, contender, rate=count / seconds, seconds=seconds, peak_mb=float(peak)), lines


def grouping(lab, count):
    case = f"group {count:,} dead letters"
    with lab.vhost() as vhost:
        asyncio.run(fill(vhost.url, count))

        def ours():
            arguments = "dead", "groups", "billing", "--json", "--url", vhost.url
            result, lines = measure(lab, case, "leveret", count, LEVERET, *arguments)
            assert len(lines) == len(ERRORS) and sum(json.loads(line)["count"] for line in lines) == count
            return result

        def theirs():
            result, _ = measure(lab, case, "pika", count, PIKA_READ, vhost.url, count)
            wait_until(lambda: vhost.depth(DEAD) == count, 120)
            return result

        return lab.medians(ours, theirs)


def replaying(lab, count, contender="leveret"):
    case = f"replay {count:,} dead letters"
    with lab.vhost() as vhost:
        asyncio.run(fill(vhost.url, count))
        if contender == "leveret":
            command = LEVERET, "dead", "replay", "billing", "--all", "--yes", "--url", vhost.url
        else:
            command = PIKA_LOOP, vhost.url, count
        result, _ = measure(lab, case, contender, count, *command)
        assert (vhost.depth(DEAD), vhost.depth(EVENTS)) == (0, count)
        return result


def run(lab):
    large = lab.size(100_000, quick=2_000)
    small = large // 10
    few_grouped, few_read = grouping(lab, small)
    grouped, read = grouping(lab, large)
    # The loop waits for the disk on every message, and would need many minutes for the large queue.
    few_replayed, looped, replayed = lab.medians(
        lambda: replaying(lab, small), lambda: replaying(lab, small // 2, "pika loop"), lambda: replaying(lab, large)
    )
    return [
        *(few_grouped, few_read, grouped, read, few_replayed, looped, replayed),
        Target(grouped.case, "time against pika's read", ratio(grouped, read, "seconds"), at_most=2),
        Target(replayed.case, "rate against the loop", ratio(replayed, looped), at_least=5),
        *(Target(each.case, "peak memory", each.peak_mb, at_most=150, unit="MB") for each in (grouped, replayed)),
        *(
            Target(many.case, "time for ten times as many", ratio(many, few, "seconds"), at_most=12)
            for many, few in ((grouped, few_grouped), (replayed, few_replayed))
        ),
    ]
