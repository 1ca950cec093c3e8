"""Odd handlers and payloads, none of which may lose a message or leave one unsettled."""

import asyncio
import threading
from dataclasses import dataclass
from typing import Annotated, Generic, TypeVar

import pydantic
import pytest

from leveret import Batch, Client, CommandError, Context, InvalidMessage, Policy, Retry, Service
from leveret.codec import JSON, encode
from tests.support.bus import Outcomes, take
from tests.support.waiting import until

STRICT = Policy(retry_delays=(0,), unexpected_requeues=0)
T = TypeVar("T")


async def outcome_of(service, url, payload=None, key="Usage"):
    outcomes = Outcomes(service)
    async with service.running(url), Client(url) as bus:
        await bus.publish({} if payload is None else payload, key)
        await until(lambda: outcomes and outcomes[-1].outcome != "retried")
    return outcomes[-1]


async def test_a_payload_that_stops_being_valid_between_attempts(memory_url):
    service, readings = Service("billing", policy=STRICT), []

    @dataclass
    class Offer:
        def __post_init__(self):
            readings.append(self)
            if len(readings) > 1:
                raise ValueError("expired")

    @service.event("Usage")
    async def charge(offer: Offer):
        raise Retry

    report = await outcome_of(service, memory_url)
    assert report.outcome == "dead"
    assert "expired" in str(report.error)


async def test_a_result_whose_own_code_fails_while_it_is_encoded(memory_url):
    class Average(pydantic.BaseModel):
        @pydantic.computed_field
        def value(self) -> float:
            return 1 / 0

    service = Service("billing")

    @service.command("Average")
    async def average(body: None):
        return {"average": Average()}

    async with service.running(memory_url), Client(memory_url) as bus:
        with pytest.raises(CommandError, match="division by zero"):
            await bus.call("billing.Average")


async def test_an_exception_that_is_falsy_is_still_a_failure(memory_url):
    class Problems(Exception):
        def __len__(self):
            return 0

    service = Service("billing", policy=STRICT)

    @service.event("Usage")
    def charge(body: dict):
        raise Problems

    assert (await outcome_of(service, memory_url)).outcome == "dead"


async def forgetful(payload, ctx, call_next):
    return call_next(payload, ctx)


@pytest.mark.parametrize("middleware", [[], [forgetful]])
async def test_a_forgotten_await_is_not_taken_for_success(memory_url, middleware):
    service = Service("billing", policy=STRICT, middleware=middleware)

    async def work():
        await asyncio.sleep(0)
        raise KeyError

    @service.event("Usage")
    async def charge(body: dict):
        return work()

    assert isinstance((await outcome_of(service, memory_url)).error, KeyError)


async def test_a_thread_that_middleware_gave_up_on_is_not_run_again(memory_url):
    async def impatient(payload, ctx, call_next):
        async with asyncio.timeout(0.05):
            return await call_next(payload, ctx)

    service, gate = Service("billing", middleware=[impatient]), threading.Event()

    @service.event("Usage")
    def charge(body: dict):
        gate.wait(60)

    report = await outcome_of(service, memory_url)
    gate.set()
    assert (report.outcome, report.reason) == ("dead", "timeout")


async def test_in_a_batch_a_refused_output_fails_only_its_own_message(url):
    service = Service("billing")

    @service.event("Usage", batch=Batch(10, wait=30))
    async def store(numbers: list[int], ctx: Context):
        ctx.publish(sum(numbers), "Sum")
        ctx.items[3].send("nobody.Home")

    outcomes = Outcomes(service)
    async with service.running(url), Client(url) as bus:
        await bus.publish_many(range(10), "Usage")
        await outcomes.reach("handled", 9)
        assert (await take(url, "billing.dead"))[0].body == b"3"


class Box(pydantic.BaseModel, Generic[T]):
    item: T


async def test_annotated_and_generic_types(memory_url):
    service, seen = Service("billing"), []

    @service.event()
    async def boxed(box: Annotated[Box[int], "doc"], ctx=None):
        seen.append((box.item, ctx.key))

    @service.event("Raw")
    async def raw(body: Annotated[bytes, "doc"], context: Annotated[Context, "doc"]):
        seen.append((body, context.key))

    async with service.running(memory_url), Client(memory_url) as bus:
        await bus.publish_many([Box(item=1), Box[int](item=2)])
        await bus.publish(b"\xff", "Raw")
        await until(lambda: seen == [(1, "Box"), (2, "Box"), (b"\xff", "Raw")])


@pytest.mark.parametrize("number", [float("nan"), float("inf"), -float("inf")])
def test_json_refuses_a_number_that_it_would_turn_into_null(number):
    for payload in ({"amounts": [number]}, [2**70, number], Box[float](item=number)):
        with pytest.raises(InvalidMessage, match="NaN or infinity"):
            encode(payload, JSON)
    assert encode([None, b"\xcb\x7f\xf8"], JSON) == b'[null,"y3/4"]'
