"""Each service's queues, summed up."""

import ssl
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, TypeVar

from leveret.broker import Url
from leveret.errors import UsageError
from leveret.ops.inventory import QueueInfo
from leveret.ops.management import open_inventory
from leveret.topology import ExchangeNames, Layout

N = TypeVar("N", int, float)
State = Literal["consuming", "stopped", "down", "unknown"]


@dataclass(frozen=True)
class ServiceStatus:
    """Figures are up to 10 s old, and None where the broker has not reported them.

    A service is `stopped` if one of its queues has no consumer: no worker runs, or their breakers are open.
    """

    service: str
    state: State
    workers: int | None
    ready: int | None
    unacked: int | None
    in_rate: float | None  # messages a second
    ack_rate: float | None
    delayed: int | None
    suspects: int | None
    dead: int | None


@dataclass(frozen=True)
class ServiceQueues:
    layout: Layout
    work: list[QueueInfo]
    delays: list[QueueInfo]
    suspects: list[QueueInfo]
    dead: list[QueueInfo]

    @property
    def all(self) -> list[QueueInfo]:
        return [*self.work, *self.delays, *self.suspects, *self.dead]


async def status(url: Url = None, *, tls: ssl.SSLContext | None = None) -> list[ServiceStatus]:
    """Every service on the bus, by name. Raises `ManagementUnavailable`."""
    async with open_inventory(url, tls) as inventory:
        return [_summed(each) for each in services_among(await inventory.queues())]


def services_among(queues: Iterable[QueueInfo]) -> list[ServiceQueues]:
    """Other libraries name queues `<service>.events` too, but only Leveret keeps a queue of suspects."""
    by_name = {each.name: each for each in queues}
    found = []
    for name in sorted(each.removesuffix(".suspects") for each in by_name if each.endswith(".suspects")):
        try:
            layout = Layout(name, ExchangeNames())
        except UsageError:
            continue
        if work := _named(by_name, layout.queue("events"), layout.queue("commands")):
            delays = _named(by_name, *layout.delay_queues())
            suspects = _named(by_name, layout.suspects, layout.trials)
            found.append(ServiceQueues(layout, work, delays, suspects, _named(by_name, layout.dead)))
    return found


def _named(queues: Mapping[str, QueueInfo], *names: str) -> list[QueueInfo]:
    return [queues[name] for name in names if name in queues]


def _summed(service: ServiceQueues) -> ServiceStatus:
    work = service.work
    consumers = [each.consumers for each in work if each.consumers is not None]
    state: State = "stopped" if 0 in consumers else "consuming" if len(consumers) == len(work) else "unknown"
    return ServiceStatus(
        service=service.layout.service,
        state="down" if any(each.is_down for each in work) else state,
        workers=max(consumers, default=None),
        ready=_total([each.ready for each in work]),
        unacked=_total([each.unacked for each in work]),
        in_rate=_total([each.in_rate for each in work]),
        ack_rate=_total([each.ack_rate for each in work]),
        delayed=_total([_held(each) for each in service.delays]),
        suspects=_total([_held(each) for each in service.suspects]),
        dead=_total([_held(each) for each in service.dead]),
    )


def _held(queue: QueueInfo) -> int | None:
    """Unacked messages count too: an operator who looks at dead letters holds them meanwhile."""
    return None if queue.ready is None else queue.ready + (queue.unacked or 0) + (queue.stuck or 0)


def _total(figures: list[N | None]) -> N | None:
    known = [each for each in figures if each is not None]
    return sum(known) if len(known) == len(figures) else None
