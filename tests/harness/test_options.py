"""Ordering, batches and rate limits in virtual time."""

import asyncio
from dataclasses import dataclass

from leveret import Batch, Context, DeadLetter, Requeue, Service
from leveret.testing import Harness


@dataclass
class Step:
    vm: str
    number: int


async def test_a_batch_waits_until_it_is_full_or_its_time_is_up():
    service, sizes = Service("billing"), []

    @service.event(batch=Batch(size=10, wait=300))
    def store(steps: list[Step]):
        if Step("bad", 0) in steps:
            raise DeadLetter
        sizes.append(len(steps))

    async with Harness(service) as bus:
        await bus.publish_many(Step("a", number) for number in range(13))
        await bus.advance(280)
        assert sizes == [10]
        await bus.idle()
        assert sizes == [10, 3]
        ids = await bus.publish_many([Step("a", 1), Step("bad", 0), Step("a", 2)])
        await bus.idle(allow_dead=True)
        assert ([each.id for each in bus.dead], len(bus.handled)) == ([ids[1]], 15)


async def test_a_rate_limit_spaces_out_runs():
    service, times = Service("billing"), []

    @service.event(rate_limit=1 / 60)
    async def run(step: Step):
        times.append(bus.elapsed)

    async with Harness(service) as bus:
        await bus.publish_many(Step("a", number) for number in range(100))
        await bus.advance(60)
        assert times == [0, 60]
        await bus.idle()
    assert times == [60 * number for number in range(100)]


async def test_a_failing_message_holds_up_only_its_own_value():
    service, done = Service("billing", order_by=lambda step: step.vm), []

    @service.event()
    async def run(step: Step, ctx: Context):
        if step == Step("never", 1) or (step == Step("late", 1) and ctx.attempt == 1):
            raise Requeue(delay=100)
        await asyncio.sleep(5)
        done.append((step.vm, step.number, bus.elapsed))

    async with Harness(service) as bus:
        await bus.start(service)  # a second worker stands by
        await bus.publish_many(Step(vm, number) for number in (1, 2) for vm in ("never", "late", "fine"))
        await bus.idle(allow_dead=True)
    assert done == [("fine", 1, 5), ("fine", 2, 10), ("late", 1, 105), ("late", 2, 110), ("never", 2, 605)]
    assert len(bus.dead) == 1


async def test_a_service_that_replaces_an_old_queue_starts():
    service = Service("billing", replaces=["old"])

    @service.event()
    async def run(step: Step): ...

    async with Harness(service) as bus:
        await bus.publish(Step("a", 1))
        await bus.advance(7 * 24 * 3600)
        assert len(bus.handled) == 1
