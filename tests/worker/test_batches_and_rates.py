import asyncio
import time

import pytest

from leveret import Batch, Client, Context, DeadLetter, Drop, Policy, Retry, Service, UsageError
from tests.support.bus import Outcomes, has_depth, take
from tests.support.waiting import until


def batching(work, batch, plain=False, **options):
    service, batches = Service("billing", **options), []

    def store(numbers: list[int], ctx: Context):
        batches.append(numbers.copy())
        return work(numbers, ctx)

    async def store_async(numbers: list[int], ctx: Context):
        if waiting := store(numbers, ctx):
            await waiting

    service.event("Usage", batch=batch)(store if plain else store_async)
    return service, Outcomes(service), batches


async def backlog(service, url, payloads):
    async with service.running(url):
        pass
    async with Client(url) as bus:
        return await bus.publish_many(payloads, "Usage")


@pytest.mark.parametrize("plain", [False, True], ids=["async", "def"])
async def test_a_batch_runs_when_full_or_after_its_wait(url, plain):
    def work(numbers, ctx):
        seen.extend(item.id for item in ctx.items)
        ctx.publish(sum(numbers), "Sum")
        ctx.items[0].publish(-1, "Sum")

    (service, outcomes, batches), seen, sums = batching(work, Batch(100, wait=1), plain, concurrency=1), [], []

    @service.event("Sum")
    async def total(number: int):
        sums.append(number)

    ids = await backlog(service, url, range(250))
    async with service.running(url):
        await outcomes.reach("handled", 256)
    assert batches == [list(range(100)), list(range(100, 200)), list(range(200, 250))]
    assert (seen, sorted(sums)) == (ids, [-1, -1, -1, 4950, 11225, 14950])


async def test_only_the_guilty_get_the_outcome(url):
    def work(numbers, ctx):
        for number, outcome in ((13, DeadLetter), (40, Drop)):
            if number in numbers:
                numbers.clear()
                raise outcome
        stored.extend(numbers)

    (service, outcomes, batches), stored = batching(work, Batch(64, wait=30)), []
    await backlog(service, url, ["not a number", *range(64)])
    async with service.running(url):
        await until(lambda: len(outcomes) == 65)
    assert sorted(stored) == [number for number in range(64) if number not in (13, 40)]
    assert sorted(letter.body for letter in await take(url, "billing.dead", 2)) == [b'"not a number"', b"13"]
    assert (len(outcomes.of("dropped")), len(batches)) == (1, 23)


async def test_a_passing_fault_retries_the_whole_batch(url):
    def work(numbers, ctx):
        if ctx.attempt == 1:
            raise Retry

    service, outcomes, batches = batching(work, Batch(10, wait=30))
    await backlog(service, url, range(10))
    async with service.running(url):
        await outcomes.reach("handled", 10)
    assert batches == [list(range(10))] * 2


async def test_an_outage_opens_the_breaker_and_costs_no_message(url):
    def work(numbers, ctx):
        if down:
            raise ConnectionError

    down = True
    service, outcomes, batches = batching(work, Batch(50, wait=1), policy=Policy(retry_delays=(0,)))
    await backlog(service, url, range(100))
    async with service.running(url):
        await outcomes.reach("requeued", 5)
        await until(lambda: len(batches[-1]) == 1)
        down = False
        await outcomes.reach("handled", 100)
    assert not outcomes.of("dead")


async def test_a_batch_that_times_out_runs_again_one_by_one(url):
    def work(numbers, ctx):
        return asyncio.sleep(3600 if 3 in numbers else 0)

    service, outcomes, _ = batching(work, Batch(8, wait=30), policy=Policy(timeout=0.3, requeue_delays=()))
    await backlog(service, url, range(8))
    async with service.running(url):
        await until(lambda: len(outcomes) == 8)
    assert (await take(url, "billing.dead"))[0].body == b"3"


async def test_a_stop_hands_back_a_batch_that_has_not_filled(url):
    service, _, batches = batching(lambda numbers, ctx: None, Batch(10, wait=600))
    await backlog(service, url, range(3))
    async with service.running(url):
        await has_depth(url, "billing.events", 0)
    await has_depth(url, "billing.events", 3)
    assert not batches


async def test_a_rate_limit_spaces_runs_and_retries_and_holds_no_slot(url):
    service, starts, order = Service("billing", concurrency=1, prefetch=50, policy=Policy(retry_delays=(0,))), [], []

    @service.event("Usage", rate_limit=10)
    async def limited(number: int, ctx: Context):
        starts.append(time.monotonic())
        order.append(number)
        if number == 2 and ctx.attempt == 1:
            raise Retry

    @service.event("Other")
    async def free(number: int):
        order.append(number)

    outcomes = Outcomes(service)
    await backlog(service, url, range(6))
    async with Client(url) as bus:
        await bus.publish(-1, "Other")
    began = time.monotonic()
    async with service.running(url):
        await outcomes.reach("handled", 7)
    assert order.index(-1) < order.index(5)
    assert [number for number in order if number >= 0] == [0, 1, 2, 2, 3, 4, 5]
    assert all(start - began >= number * 0.1 for number, start in enumerate(starts))


def lists(numbers: list[int]): ...
def single(number: int): ...


@pytest.mark.parametrize(
    ("options", "prefetch"), [({"batch": Batch(500)}, 2000), ({"rate_limit": 1 / 60}, 10), ({"rate_limit": 5}, 64)]
)
def test_the_prefetch_follows(options, prefetch):
    service = Service("billing")
    service.event("Usage", **options)(lists)
    assert service.definition.prefetch == prefetch


@pytest.mark.parametrize(
    ("options", "handler", "cure"),
    [
        ({"batch": Batch(5)}, single, r"list\[Payload\]"),
        ({"batch": 5}, lists, r"Batch\(size, wait\)"),
        ({"batch": Batch(51)}, lists, "never fill"),
        ({"rate_limit": 0}, single, "runs a second"),
        ({"rate_limit": 1 / 60}, single, "prefetch=10"),
    ],
)
def test_what_cannot_work_is_refused(options, handler, cure):
    with pytest.raises(UsageError, match=cure):
        Service("billing", prefetch=50).event("Usage", **options)(handler)
