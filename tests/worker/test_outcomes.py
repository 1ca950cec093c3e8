"""Each row of the outcomes table, on both brokers."""

import asyncio
import threading
import time
from dataclasses import dataclass

import pytest

from leveret import Client, Context, DeadLetter, Drop, Policy, Requeue, Retry, Service
from leveret.errors import WorkerFailed
from tests.support.bus import Outcomes, depth, put, raw_message, take
from tests.support.waiting import until

QUICK = Policy(retry_delays=(0.01, 0.01), requeue_delays=(0.5, 0.5))


@dataclass
class Usage:
    hours: int


def failing(error, plain=False, **options):
    """A service whose handler always raises, and the attempts that it sees."""
    service, attempts = Service("billing", policy=QUICK.overridden_by(Policy(**options))), []

    def charge(usage: Usage, ctx: Context):
        attempts.append((ctx.attempt, ctx.key, time.monotonic()))
        raise error

    async def charge_async(usage: Usage, ctx: Context):
        charge(usage, ctx)

    service.event()(charge if plain else charge_async)
    return service, Outcomes(service), attempts


@pytest.mark.parametrize("plain", [False, True], ids=["async", "def"])
async def test_retries_turn_into_requeues_and_then_a_dead_letter(url, plain):
    service, outcomes, attempts = failing(ConnectionError("database away"), plain)
    async with service.running(url), Client(url) as bus:
        id = await bus.publish(Usage(3), headers={"tenant": "acme"})
        [letter] = await take(url, "billing.dead")
        await outcomes.reach("dead")
    assert outcomes.names == ["retried", "retried", "requeued"] * 2 + ["retried", "retried", "dead"]
    assert [attempt[:2] for attempt in attempts] == [(number, "Usage") for number in range(1, 10)]
    assert attempts[3][2] - attempts[2][2] >= 0.5
    assert (letter.id, letter.body) == (id, b'{"hours":3}')
    headers = letter.headers
    assert abs(headers.pop("leveret-time") / 1000 - time.time()) < 60
    assert headers.pop("leveret-traceback").endswith("raise error\nConnectionError: database away\n")
    assert ".charge:" in headers.pop("leveret-raised-at")
    assert ".charge" in headers.pop("leveret-handler")
    assert all(headers.pop(name) for name in ("leveret-dead-id", "leveret-worker"))
    assert {name: value for name, value in headers.items() if not name.endswith("-count")} == {
        "tenant": "acme",
        "conversation_id": id,
        "leveret-reason": "exhausted",
        "leveret-error-type": "ConnectionError",
        "leveret-error": "database away",
        "leveret-queue": "billing.events",
        "leveret-exchange": "events",
        "leveret-key": "Usage",
        "leveret-attempts": 9,
        "leveret-requeues": 2,
        "leveret-unexpected": 0,
        "leveret-waited": 0,
    }
    assert await depth(url, "billing.events") == 0


@pytest.mark.parametrize(
    ("error", "plain", "names", "reason"),
    [
        (DeadLetter("no"), False, ["dead"], "rejected"),
        (Requeue(delay=0), False, ["requeued", "dead"], "exhausted"),
        (KeyError("bug"), False, ["requeued", "dead"], "unexpected"),
        (asyncio.CancelledError(), False, ["requeued", "dead"], "unexpected"),
        (SystemExit(1), False, ["requeued", "dead"], "unexpected"),
        (SystemExit(1), True, ["requeued", "dead"], "unexpected"),
        (StopIteration(), True, ["requeued", "dead"], "unexpected"),
    ],
    ids=repr,
)
async def test_ways_to_a_dead_letter(url, error, plain, names, reason):
    service, outcomes, _ = failing(error, plain)
    async with service.running(url), Client(url) as bus:
        await bus.publish(Usage(1))
        await outcomes.reach("dead")
    assert outcomes.names == names
    assert (await take(url, "billing.dead"))[0].headers["leveret-reason"] == reason


async def test_a_drop_is_logged_counted_and_acked(url, caplog):
    service, outcomes, _ = failing(KeyError("closed tenant"), drop_on=KeyError)
    async with service.running(url) as worker, Client(url) as bus:
        await bus.publish(Usage(1))
        await outcomes.reach("dropped")
    assert worker.counts == {"dropped": 1}
    assert "is dropped: KeyError: 'closed tenant'" in caplog.text
    assert (await depth(url, "billing.events"), await depth(url, "billing.dead")) == (0, 0)


async def test_a_requeue_waits_in_the_broker_for_this_service_alone(url):
    billing, email, seen = Service("billing", concurrency=1, prefetch=1), Service("email"), []

    @billing.event()
    async def charge(usage: Usage, ctx: Context):
        seen.append((usage.hours, ctx.exchange, ctx.headers.keys()))
        if usage.hours == 1 and ctx.attempt == 1:
            raise Requeue

    @email.event()
    async def notify(usage: Usage): ...

    outcomes = Outcomes(billing)
    async with email.running(url) as other, Client(url) as bus:
        async with billing.running(url):
            await bus.publish_many([Usage(1), Usage(2)])
            await outcomes.reach("handled")
        async with billing.running(url):
            await outcomes.reach("handled", 2)
    assert seen == [(hours, "events", {"conversation_id"}) for hours in (1, 2, 1)]
    assert other.counts == {"handled": 2}


async def test_each_retry_gets_a_fresh_payload_and_a_failed_attempt_sends_nothing(url):
    service, lines = Service("billing", policy=QUICK), []

    @service.event()
    async def charge(usage: Usage, ctx: Context):
        usage.hours += 1
        ctx.publish({"hours": usage.hours, "attempt": ctx.attempt}, key="line")
        if ctx.attempt < 3:
            raise Retry

    @service.event("line")
    async def line(body: dict):
        lines.append(body)

    outcomes = Outcomes(service)
    async with service.running(url), Client(url) as bus:
        await bus.publish(Usage(1))
        await outcomes.reach("handled", 2)
    assert lines == [{"hours": 2, "attempt": 3}]


BAD = [
    (b'{"hours":', "application/json", "undecodable", "not JSON"),
    (b"\xff\xfe\x00", "application/json", "undecodable", "not UTF-8"),
    (b"", "application/json", "undecodable", "empty"),
    (b"<hours/>", "application/xml", "undecodable", "application/xml"),
    (b"[" * 100_000, None, "undecodable", "nested"),
    (b"null", None, "invalid", "null"),
    (b'{"hours": "many"}', None, "invalid", "$.hours"),
]


async def test_bad_input_is_dead_lettered_intact_and_the_rest_is_read(url):
    service, hours = Service("billing", concurrency=1), []

    @service.event()
    async def charge(usage: Usage):
        hours.append(usage.hours)

    async with service.running(url):
        await put(
            url,
            *(raw_message("events", "Usage", body, content_type=label) for body, label, *_ in BAD),
            raw_message("events", "Usage", b'{"hours": 1}'),
            raw_message("events", "Usage", b'{"hours": 2}', content_type="Application/JSON; charset=utf-8"),
            raw_message("events", "Usage", b'\xef\xbb\xbf{"hours": 3}', content_type="application/json"),
        )
        letters = {letter.body: letter.headers for letter in await take(url, "billing.dead", len(BAD))}
        await until(lambda: hours == [1, 2, 3])
    for body, _, reason, cause in BAD:
        assert letters[body]["leveret-reason"] == reason
        assert cause in letters[body]["leveret-error"]


async def test_bad_input_can_be_dropped_but_what_is_past_a_limit_is_kept(url):
    service = Service("billing", policy=Policy(undecodable=Drop, invalid=Drop), max_body_size=100)

    @service.event()
    async def charge(usage: Usage): ...

    outcomes = Outcomes(service)
    async with service.running(url):
        await put(url, *(raw_message("events", "Usage", body) for body in (b"{", b"{}", b" " * 101)))
        await outcomes.reach("dropped", 2)
        assert "max_body_size" in (await take(url, "billing.dead"))[0].headers["leveret-error"]


async def test_a_rolling_deploy_and_its_rollback_lose_nothing(url):
    def version(*keys):
        service = Service("billing", policy=Policy(requeue_delays=(0.5,) * (30 if len(keys) == 1 else 1)))

        async def record(body: dict, ctx: Context):
            handled.append((ctx.key, body["n"]))

        for key in keys:
            service.event(key)(record)
        return service

    handled, old, new = [], version("Old"), version("Old", "New")
    outcomes = Outcomes(old)
    async with old.running(url), Client(url) as bus:
        async with new.running(url):
            for key in ("Old", "New"):
                await bus.publish_many(({"n": n} for n in range(10)), key)
            await until(lambda: len(handled) == 20)
        before = len(outcomes.of("requeued"))
        await bus.publish({"n": 10}, "New")
        await outcomes.reach("requeued", before + 1)
        async with new.running(url):
            await until(lambda: len(handled) == 21)
    assert sorted(handled) == [("New", n) for n in range(11)] + [("Old", n) for n in range(10)]


async def test_a_key_that_nobody_ever_handles_ends_as_a_dead_letter(url):
    service, _, attempts = failing(KeyError())
    async with service.running(url):
        await put(url, raw_message("", "billing.events", type="Renamed"))
        [letter] = await take(url, "billing.dead")
    assert [letter.headers[f"leveret-{name}"] for name in ("reason", "key", "requeues")] == ["unhandled", "Renamed", 2]
    assert not attempts


async def test_forged_origins_and_counts_are_ignored(url):
    service, outcomes, attempts = failing(KeyError())
    forged = {"leveret-key": "Other", "leveret-unexpected": 9, "leveret-attempts": "x", "x-death": ["junk"]}
    async with service.running(url):
        await put(url, raw_message("events", "Usage", b'{"hours": 1}', headers=forged))
        await outcomes.reach("dead")
    assert [attempt[:2] for attempt in attempts] == [(1, "Usage"), (2, "Usage")]


async def test_an_async_handler_is_cancelled_at_its_timeout_and_requeued(url):
    service = Service("billing", concurrency=1, policy=Policy(requeue_delays=(0.5,)))

    @service.event(policy=Policy(timeout=0.2))
    async def charge(usage: Usage):
        await asyncio.sleep(usage.hours * 3600)

    outcomes = Outcomes(service)
    async with service.running(url), Client(url) as bus:
        await bus.publish_many([Usage(1), Usage(0)])
        await outcomes.reach("dead")
    headers = (await take(url, "billing.dead"))[0].headers
    assert sorted(outcomes.names) == ["dead", "handled", "requeued"]
    assert headers["leveret-reason"] == "timeout"
    assert "await asyncio.sleep(usage.hours" in headers["leveret-traceback"]


async def test_the_timeout_covers_all_attempts_in_place(url):
    service, outcomes, attempts = failing(Retry(), plain=True, timeout=1, retry_delays=(600,))
    async with service.running(url), Client(url) as bus:
        await bus.publish(Usage(1))
        await outcomes.reach("requeued")
        assert (outcomes.names[:2], attempts[0][0]) == (["retried", "requeued"], 1)


async def test_hung_threads_are_dead_letters_and_end_the_worker_when_they_fill_the_pool(url):
    service, gate = Service("billing", concurrency=2, policy=Policy(timeout=0.5)), threading.Event()

    @service.event()
    def charge(usage: Usage):
        gate.wait(usage.hours * 60)

    outcomes = Outcomes(service)
    try:
        with pytest.raises(WorkerFailed, match="fill the thread pool"):
            async with service.running(url), Client(url) as bus:
                await bus.publish(Usage(1))
                await outcomes.reach("dead")
                await bus.publish(Usage(0))
                await outcomes.reach("handled")
                await bus.publish(Usage(1))
                await asyncio.Event().wait()
    finally:
        gate.set()
    assert [each.headers["leveret-reason"] for each in await take(url, "billing.dead", 2)] == ["timeout"] * 2
