import time

import pytest

from leveret import Client, Context, DeadLetter, Policy, Requeue, Service
from leveret.ops.dead import DeadLetters, Interrupted, Selection, moves
from leveret.ops.delayed import Delayed
from leveret.topology import Binding, Exchange, Queue, Route
from tests.dead.letters import DEAD, EVENTS, LAYOUT, contents, declare, fill, ids, letter, numbered, reject
from tests.support.bus import Outcomes, depth, open_channel, put, raw_message, take

ALL = Selection()


async def test_only_the_failed_service_gets_a_replay_and_nothing_circles(url):
    billing, email = Service("billing", policy=Policy(requeue_delays=(0.1,))), Service("email")
    broken, seen, mailed = set(range(10)), [], []

    @billing.event("order.#")
    async def charge(order: dict, ctx: Context):
        seen.append((ctx.id, ctx.key, ctx.attempt, ctx.headers["tenant"]))
        if order["n"] in broken:
            raise Requeue(f"order {order['n']}")

    @email.event("order.#")
    async def mail(order: dict):
        mailed.append(order["n"])

    outcomes, dead = Outcomes(billing), DeadLetters("billing", url)
    async with billing.running(url), email.running(url), Client(url) as bus:
        for n in range(10):
            await bus.publish({"n": n}, key="order.paid", id=f"m{n}", headers={"tenant": 7})
        await outcomes.reach("dead", 10)
        [group] = await dead.groups()
        assert (group.count, group.reason, group.error_type) == (10, "exhausted", "Requeue")
        assert "raise Requeue" in (await dead.get("m0")).traceback

        broken -= set(range(7))
        seen.clear()
        assert (await dead.replay(ALL)).count == 10
        await outcomes.reach("dead", 13)
        assert sorted(seen) == sorted(
            [(f"m{n}", "order.paid", 1, 7) for n in range(10)] + [(f"m{n}", "order.paid", 2, 7) for n in broken]
        )
        await dead.replay(Selection(ids=["m9"]))
        await outcomes.reach("dead", 14)
    assert {each.id: each.replays for each in await dead.letters()} == {"m7": 1, "m8": 1, "m9": 2}
    assert sorted(mailed) == list(range(10))


async def test_a_slow_replay_in_laps_moves_only_what_was_there(url, monkeypatch):
    monkeypatch.setattr(moves, "LAP_SECONDS", 0.1)
    billing = Service("billing")

    @billing.event("order.paid")
    async def charge(order: dict):
        raise DeadLetter("still broken")

    outcomes, dead = Outcomes(billing), DeadLetters("billing", url)
    async with billing.running(url):
        await fill(url, 12)
        started = time.monotonic()
        assert (await dead.replay(ALL, rate=40)).count == 12
        assert time.monotonic() - started >= 0.15
        await outcomes.reach("dead", 12)
    assert {each.id: each.replays for each in await dead.letters()} == dict.fromkeys(numbered(range(12)), 1)


async def test_a_trial_and_a_rate(url, dead):
    await fill(url, 22)
    assert (await dead.replay(ALL, limit=1)).count == 1
    started = time.monotonic()
    await dead.replay(ALL, rate=40)
    assert time.monotonic() - started >= 0.5
    assert ids(await take(url, EVENTS, 22)) == numbered(range(22))


async def test_a_command_loses_its_deadline_and_keeps_the_rest(url, dead):
    headers = {"leveret-queue": "billing.commands", "leveret-deadline": 5, "leveret-requeues": 5, "mine": [1, b"\xff"]}
    headers["traceparent"] = f"00-{'a' * 32}-{'b' * 16}-01"
    await put(url, original := letter(1, key="billing.Quote", headers=headers, reply_to="r", correlation_id="c"))
    moved = await dead.replay(ALL)
    [copy] = await take(url, "billing.commands")
    assert (copy.id, copy.body, copy.entries[b"mine"]) == ("m1", original.body, original.entries[b"mine"])
    assert copy.headers["traceparent"] == headers["traceparent"]
    assert {name: value for name, value in copy.headers.items() if name.startswith("leveret-")} == {
        "leveret-key": "billing.Quote",
        "leveret-queue": "billing.commands",
        "leveret-exchange": "events",
        "leveret-replays": 1,
        "leveret-replayed-by": moved.action,
    }


async def test_one_that_the_broker_dead_lettered(url, dead):
    forged = {"leveret-key": "forged", "leveret-queue": "billing.commands", "leveret-replays": 50}
    await put(url, raw_message("events", "order.paid", message_id="m1", headers=forged))
    for replays in range(2):
        await reject(url, EVENTS, DEAD)
        found = (await dead.get("m1")).summary()
        assert (found.key, found.exchange, found.queue) == ("order.paid", "events", EVENTS)
        assert (found.reason, found.replays) == ("rejected", replays)
        assert found.time and "broker" in found.error
        await dead.discard(ALL)
        await dead.put_back(await dead.restorable())
        restored = (await dead.get(found.ref)).summary()
        assert (restored.group, restored.key, restored.time) == (found.group, found.key, found.time)
        await dead.replay(ALL)
    [copy] = await take(url, EVENTS)
    assert (copy.headers["leveret-key"], copy.headers["leveret-replays"]) == ("order.paid", 2)
    assert not [name for name in copy.headers if "death" in name]


async def test_a_missing_target_keeps_the_letters(url, dead):
    await fill(url, 3)
    async with open_channel(url) as channel:
        await channel.remove(Queue(EVENTS))
        moved = await dead.replay(ALL)
        assert (moved.count, moved.refusals.total()) == (0, 3)
        await channel.remove(Exchange(LAYOUT.back))
    with pytest.raises(Interrupted, match=r"billing\.back"):
        await dead.replay(ALL)
    assert ids(await contents(url, DEAD)) == numbered(range(3))


@pytest.fixture
async def theirs(url):
    work = Queue("work", {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dlq"})
    await declare(url, Exchange("shop"), Queue("dlq"), work, Queue("other"))
    await declare(url, *(Route(Binding("shop", "#"), name) for name in ("work", "other")))
    return DeadLetters(None, url, queue="dlq")


async def test_another_systems_queue_by_x_death(url, theirs):
    await put(url, raw_message("shop", "order.paid", message_id="m1"))
    for replays in range(2):
        await reject(url, "work", "dlq")
        found = (await theirs.get("m1")).summary()
        assert (found.queue, found.exchange, found.key, found.replays) == ("work", "shop", "order.paid", replays)
        assert (await theirs.replay(ALL)).count == 1
    assert [(each.id, each.key) for each in await take(url, "work")] == [("m1", "order.paid")]
    assert await depth(url, "other") == 1


async def test_springs_headers(url, theirs):
    def failed(number):
        trace = (
            "org.springframework.amqp.rabbit.support.ListenerExecutionFailedException: Listener threw exception\r\n"
            "\tat org.springframework.Invoker.invoke(Invoker.java:1)\r\n"
            f"Caused by: java.lang.IllegalStateException: order {number}\r\n\tat shop.Orders.pay(Orders.java:42)\r\n"
        )
        headers = {
            "x-exception-message": f"order {number}",
            "x-exception-stacktrace": trace,
            "x-original-exchange": "shop",
            "x-original-routingKey": "order.paid",
        }
        return raw_message("", "dlq", headers=headers)

    await put(url, failed(1), failed(2))
    [group] = await theirs.groups()
    assert (group.error, group.keys) == ("java.lang.IllegalStateException: order 1", {"order.paid": 2})
    assert group.place == "shop.Orders.pay(Orders.java:42)"
    [(cause, count)] = (await theirs.replay(ALL)).refusals.items()
    assert count == 2 and "--to" in cause
    assert (await theirs.replay(ALL, to="nowhere")).count == 0
    assert (await theirs.replay(ALL, to="work")).count == 2
    assert [(each.key, each.header(b"x-exception-message")) for each in await take(url, "work", 2)] == [
        ("order.paid", None)
    ] * 2


async def test_odd_headers_do_not_stop_a_look(url, theirs):
    odd = [
        {"x-death": "text"},
        {"x-death": [{"queue": 5, "routing-keys": 7, "time": "then", "reason": None}]},
        {"leveret-time": 2**52, "leveret-key": b"\xff", "leveret-replays": "many", "leveret-ref": "zz"},
    ]
    await put(url, *(raw_message("", "dlq", headers=each, timestamp=2**60 // 1000) for each in odd))
    assert len((await theirs.page()).letters) == sum(each.count for each in await theirs.groups()) == 3


async def test_delayed_messages_are_listed_and_released_once(url):
    billing, runs = Service("billing"), []

    @billing.event("order.paid")
    async def charge(order: dict):
        runs.append(order["n"])
        if runs.count(order["n"]) == 1:
            raise Requeue("no tariff", delay=order["delay"])
        if order["n"] == 0:
            raise Requeue("still none", delay=60)

    outcomes, delayed = Outcomes(billing), Delayed("billing", url)
    async with billing.running(url), Client(url) as bus:
        for n, delay in enumerate([3000, 60, 600]):
            await bus.publish({"n": n, "delay": delay}, key="order.paid", id=f"m{n}")
        await outcomes.reach("requeued", 3)
        waiting = list(await delayed.waiting())
        assert [(each.id, each.key, each.error) for each in waiting] == [
            (f"m{n}", "order.paid", "Requeue: no tariff") for n in (0, 2, 1)
        ]
        assert 2900 < waiting[0].due.timestamp() - time.time() <= 3001

        assert (await delayed.release(Selection(ids=["m2"]))).moved == 1
        assert (await delayed.release(ALL)).moved == 2
        await outcomes.reach("handled", 2)
        await outcomes.reach("requeued", 4)
    assert [(each.id, each.attempts) for each in await delayed.waiting()] == [("m0", 2)]


async def test_a_message_still_comes_back_after_it_was_listed(url, dead):
    await declare(url, *LAYOUT.delay_declarations(1.5))
    await put(url, raw_message(*LAYOUT.delay_route(1.5, "events"), message_id="m1"))
    await Delayed("billing", url).waiting()
    assert ids(await take(url, EVENTS)) == ["m1"]


async def test_a_pinned_plan_moves_no_letter_that_died_after_it(url, dead):
    await fill(url, 3)
    plan = await dead.plan(ALL, pin=True)
    await dead.discard(ALL, limit=2)
    await fill(url, 3, start=3)
    assert (await dead.discard(plan.selection, limit=plan.count)).count == 1
    assert await depth(url, DEAD) == 3
