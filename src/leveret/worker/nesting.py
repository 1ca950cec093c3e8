"""Breaks the deadlock of handlers that all wait for commands which only this service can run."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

from leveret import envelope
from leveret.broker.message import Delivery
from leveret.clock import Clock
from leveret.errors import BrokerError
from leveret.worker.definition import Definition
from leveret.worker.neighbours import Neighbours
from leveret.worker.scheduler import Scheduler

STALLED_AFTER = 0.02
LOOK_AHEAD = 1000


class NestedCalls:
    """While every slot waits in `ctx.call`, it looks ahead in the queue for commands that a handler sent."""

    def __init__(
        self,
        definition: Definition,
        scheduler: Scheduler,
        take: Callable[[str], Awaitable[Delivery | None]],
        clock: Clock,
        neighbours: Neighbours,
    ) -> None:
        self._definition = definition
        self._scheduler = scheduler
        self._take = take
        self._clock = clock
        self._neighbours = neighbours
        self._calls = 0
        self._task: asyncio.Task[None] | None = None
        neighbours.on_call.append(self._start_watching)

    @contextmanager
    def calling(self) -> Iterator[None]:
        self._calls += 1
        self._neighbours.calls += 1
        for start_watching in self._neighbours.on_call:
            start_watching()
        try:
            yield
        finally:
            self._calls -= 1
            self._neighbours.calls -= 1

    def close(self) -> None:
        self._neighbours.on_call.remove(self._start_watching)
        if self._task:
            self._task.cancel()

    def _start_watching(self) -> None:
        if "commands" in self._definition.bindings and (self._task is None or self._task.done()):
            self._task = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        while self._neighbours.calls:
            await self._clock.polling.sleep(STALLED_AFTER)
            with suppress(BrokerError):  # the intake reconnects
                while self._is_stalled() and (nested := await self._find()):
                    await self._clock.wait(self._scheduler.start_now(nested), timeout=STALLED_AFTER)

    def _is_stalled(self) -> bool:
        scheduler, slots = self._scheduler, min(self._definition.concurrency, self._definition.prefetch)
        no_room = scheduler.busy >= slots or bool(scheduler.holds)
        # While a suspect is tried, the caller may be a handler of another service in this process.
        callers = self._neighbours.calls if scheduler.holds & {"suspects", "neighbour"} else self._calls
        return no_room and callers > 0 and self._calls >= scheduler.busy and "stop" not in scheduler.holds

    async def _find(self) -> Delivery | None:
        waiting = self._scheduler.waiting
        for delivery in waiting:
            if isinstance(delivery, Delivery) and envelope.NESTED in delivery.entries:
                waiting.remove(delivery)
                return delivery
        queue, most = self._definition.layout.queue("commands"), self._definition.prefetch + LOOK_AHEAD
        while self._is_stalled() and len(waiting) < most and (taken := await self._take(queue)):
            if envelope.NESTED in taken.entries:
                return taken
            self._scheduler.submit([taken])
        return None
