"""The state of the bus, sampled while somebody is looking. Any number of open pages cost the broker the same."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from leveret.broker.interface import Broker
from leveret.errors import BrokerError
from leveret.ops.connecting import connected
from leveret.ops.doctor import Finding, diagnose
from leveret.ops.status import ServiceStatus, status
from leveret.service import Service

SAMPLE_SECONDS = 1.5
DOCTOR_SECONDS = 10
CHART_SECONDS = 300


@dataclass(frozen=True)
class Sample:
    time: float  # seconds since 1970
    ready: int | None
    in_rate: float | None
    ack_rate: float | None


@dataclass(frozen=True)
class Overview:
    """Services in trouble come first. `samples` has each one's last five minutes, as far as anyone was looking."""

    services: list[ServiceStatus]
    findings: list[Finding]
    samples: dict[str, list[Sample]]


class Sampler:
    def __init__(self, broker: Broker, services: Sequence[Service]) -> None:
        self._broker = broker
        self._services = services
        self._turn = asyncio.Lock()
        self._latest: Overview | BrokerError = Overview([], [], {})
        self._findings: list[Finding] = []
        self._samples: dict[str, deque[Sample]] = {}
        self._sampled = self._diagnosed = -math.inf

    async def overview(self) -> Overview:
        async with self._turn:
            if time.monotonic() - self._sampled > SAMPLE_SECONDS:
                try:
                    self._latest = await self._sample()
                except BrokerError as error:
                    self._latest, self._diagnosed = error, -math.inf
                self._sampled = time.monotonic()
        if isinstance(self._latest, BrokerError):
            raise self._latest.with_traceback(None)
        return self._latest

    def forget(self) -> None:
        self._sampled = self._diagnosed = -math.inf

    async def _sample(self) -> Overview:
        if time.monotonic() - self._diagnosed > DOCTOR_SECONDS:
            # AMQP first: when the whole broker is away, its management API is not the one to blame.
            async with connected(self._broker, "leveret console"):
                self._findings = await diagnose(self._broker, services=self._services)
            self._diagnosed = time.monotonic()
        services, now = await status(self._broker), time.time()
        self._samples = {each.service: self._samples.get(each.service, deque()) for each in services}
        for each in services:
            samples = self._samples[each.service]
            samples.append(Sample(now, each.ready, each.in_rate, each.ack_rate))
            while samples[0].time < now - CHART_SECONDS:
                samples.popleft()
        services.sort(key=lambda each: (each.state not in ("down", "stopped"), not each.dead))
        return Overview(services, self._findings, {name: list(each) for name, each in self._samples.items()})
