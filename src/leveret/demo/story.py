"""A small cloud's billing: its events, two services that consume them, and a source that misbehaves."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from leveret.context import Context
from leveret.errors import DeadLetter, Drop, Requeue
from leveret.keys import keyed
from leveret.service import Service
from leveret.topology import ExchangeNames

CENTS_AN_HOUR = {"small": 2, "medium": 8, "large": 32}


@keyed("vm.created")
@dataclass
class VmCreated:
    vm: str
    flavor: str


@keyed("vm.deleted")
@dataclass
class VmDeleted:
    vm: str
    hours: int  # over its whole life


@keyed("usage.reported")
@dataclass
class UsageReported:
    vm: str
    hours: int
    busy_minutes: int = 0
    meter: str = "cpu"


@dataclass
class Account:
    cents_an_hour: int
    # By message id: delivery is at least once, and a duplicate must not be billed twice.
    hours: dict[str | None, int] = field(default_factory=dict)


class Billing:
    """Stands in for a database, and for a tariff server with a flaky network."""

    def __init__(self) -> None:
        self.accounts: dict[str, Account] = {}
        self.invoiced_cents: dict[str, int] = {}
        self._lookups = count(1)

    async def tariff(self, flavor: str) -> int:
        await asyncio.sleep(0.01)
        if next(self._lookups) % 7 == 0:
            raise ConnectionError("the tariff server hung up")
        return CENTS_AN_HOUR[flavor]


def billing_service(name: str = "billing", names: ExchangeNames | None = None) -> Service:
    async def open_database() -> AsyncIterator[Billing]:
        yield Billing()

    billing = Service(name, names=names, lifespan=open_database)

    @billing.event()
    async def open_account(event: VmCreated, ctx: Context) -> None:
        price = await ctx.state.tariff(event.flavor)  # a ConnectionError is retried, with no code here
        ctx.state.accounts.setdefault(event.vm, Account(price))

    @billing.event()
    async def charge(usage: UsageReported, ctx: Context) -> None:
        if usage.meter != "cpu":
            raise Drop(f"the {usage.meter} meter is not supported")
        if usage.hours < 0:
            raise DeadLetter(f"{usage.vm} reports {usage.hours} hours")
        if usage.vm not in ctx.state.accounts:
            raise Requeue(f"early: {usage.vm} has no account yet", delay=1)
        ctx.state.accounts[usage.vm].hours[ctx.id] = usage.hours

    @billing.event()
    async def close_account(event: VmDeleted, ctx: Context) -> None:
        account = ctx.state.accounts.get(event.vm)
        if account is None or sum(account.hours.values()) < event.hours:
            raise Requeue(f"early: {event.vm} has usage to come", delay=1)
        # The account stays, for usage that an operator corrects and replays later.
        ctx.state.invoiced_cents[event.vm] = event.hours * account.cents_an_hour

    return billing


def reporting_service(name: str = "reporting", names: ExchangeNames | None = None) -> Service:
    reporting = Service(name, names=names)
    lifecycle: Counter[str] = Counter()
    load: Counter[str] = Counter()

    @reporting.event("vm.*")
    async def count_lifecycle(event: dict[str, Any], ctx: Context) -> None:
        lifecycle[ctx.key] += 1

    @reporting.event()
    async def rate_load(usage: UsageReported) -> None:
        # A bug, on purpose: zero hours. That event gets one more try and is then kept, while billing handles it.
        load["busy" if usage.busy_minutes / usage.hours > 30 else "idle"] += 1

    return reporting


def life_of_vm(number: int) -> Iterator[tuple[str, object]]:
    """The keys and payloads that one machine causes. Every forty machines hold each kind of trouble."""
    vm, turn = f"vm-{number:03}", number % 40
    created = VmCreated(vm, list(CENTS_AN_HOUR)[number % len(CENTS_AN_HOUR)])
    usage = [UsageReported(vm, hours, busy_minutes=number * hours % 60) for hours in (1, 2, 3)]
    early = usage[:1] if turn % 10 == 3 else []
    trouble = {
        5: UsageReported(vm, 1, meter="gpu"),  # unsupported
        8: b'{"vm": "%b", "hou' % vm.encode(),  # corrupt: cut short
        12: UsageReported(vm, 0),  # finds the bug in reporting
        17: UsageReported(vm, 4, meter="licence"),
        21: {"vm": vm, "hours": "three"},  # corrupt: the wrong type
        26: UsageReported(vm, -8),
        35: UsageReported(vm, 2, meter="gpu"),
    }

    yield from (("usage.reported", each) for each in early)
    yield "vm.created", created
    if turn in trouble:
        yield "usage.reported", trouble[turn]
    yield from (("usage.reported", each) for each in usage[len(early) :])
    yield "vm.deleted", VmDeleted(vm, sum(each.hours for each in usage))
