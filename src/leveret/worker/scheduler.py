"""Decides what runs next, and for how long."""

import asyncio
import contextvars
import math
from collections import deque
from collections.abc import Awaitable, Callable, Iterable

from leveret.clock import Alarm, Clock, Signal, resolve
from leveret.worker.job import Work

LONGEST_TURN = 0.005  # handlers that never wait must still let acks and heartbeats out
CANCEL_AGAIN_AFTER = 10


class Slot:
    """A long-lived task that runs one message after another, since a task for each would cost too much."""

    __slots__ = ("aborted", "deadline", "expired", "out_of_turn", "started", "task")

    def __init__(self) -> None:
        self.task: asyncio.Task[None]
        self.started = 0.0
        self.deadline = math.inf
        self.expired = False  # cancelled for its timeout
        self.aborted = False  # cancelled because the worker stops
        self.out_of_turn = False  # a probe, a suspect or a nested command, which must not be put off


class Scheduler:
    """Starts messages in the order of arrival, `concurrency` at a time, unless something holds it."""

    def __init__(self, concurrency: int, clock: Clock, changed: Signal) -> None:
        self.waiting: deque[Work] = deque()
        self.busy = 0
        self.holds: set[str] = set()
        self.timeouts = Alarm(clock, self._cancel_late)
        self.run: Callable[[Work, Slot], Awaitable[None]]
        self._concurrency = concurrency
        self._clock = clock
        self._changed = changed
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.copy_context()
        self._slots: set[Slot] = set()
        self._regular = 0
        self._idle: list[asyncio.Future[None]] = []
        self._turn_started = 0.0

    def submit(self, work: Iterable[Work]) -> None:
        self.waiting.extend(work)
        self._wake(1)
        if len(self.waiting) > 1:
            # If handlers do not wait, the first slot will have done them all by then.
            self._loop.call_soon(self._wake)

    def resume(self, *work: Work) -> None:
        """Put work that has waited elsewhere ahead of all that is new."""
        self.waiting.extendleft(reversed(work))
        self._wake(len(work))

    def start_now(self, work: Work) -> asyncio.Task[None]:
        """Run a message at once, whatever holds the others."""
        self.busy += 1
        slot = Slot()
        slot.started, slot.out_of_turn = self._clock.now(), True
        self._spawn(slot, self.run(work, slot))
        slot.task.add_done_callback(lambda _: self._finished())
        return slot.task

    def hold(self, reason: str) -> None:
        self.holds.add(reason)

    def release(self, reason: str) -> None:
        self.holds.discard(reason)
        self._wake()

    def take_waiting(self) -> list[Work]:
        taken = list(self.waiting)
        self.waiting.clear()
        return taken

    async def abort(self, timeout: float) -> None:
        """Cancel whatever still runs."""
        self.hold("stop")
        self.timeouts.cancel()
        for slot in self._slots:
            slot.aborted = True
            slot.task.cancel()
        await self._changed.until(lambda: not self._slots, self._clock, timeout)

    def _wake(self, most: int | None = None) -> None:
        if self.holds:
            return
        for _ in range(min(most or self._concurrency, len(self.waiting))):
            if self._idle:
                resolve(self._idle.pop())
            elif self._regular < self._concurrency:
                self._regular += 1
                slot = Slot()
                self._spawn(slot, self._work(slot))
            else:
                return

    def _spawn(self, slot: Slot, work: Awaitable[None]) -> None:
        def ended(task: asyncio.Task[None]) -> None:
            self._slots.discard(slot)
            self._changed.fire()

        slot.task = self._context.run(asyncio.ensure_future, work)
        slot.task.add_done_callback(ended)
        self._slots.add(slot)

    async def _work(self, slot: Slot) -> None:
        waiting, holds, now, run = self.waiting, self.holds, self._clock.now, self.run
        try:
            while not (slot.aborted or slot.task.cancelling()):
                if not waiting or holds:
                    woken = self._loop.create_future()
                    self._idle.append(woken)
                    await woken
                    self._turn_started = now()
                    continue
                slot.started = now()
                if slot.started - self._turn_started > LONGEST_TURN:
                    await asyncio.sleep(0)
                    slot.started = self._turn_started = now()
                    if not waiting or holds:
                        continue
                self.busy += 1
                try:
                    await run(waiting.popleft(), slot)
                finally:
                    self.busy -= 1
                    if holds:
                        self._changed.fire()
        finally:
            self._regular -= 1
            if not slot.aborted:  # a handler cancelled its own task
                self._loop.call_soon(self._wake)

    def _finished(self) -> None:
        self.busy -= 1
        self._changed.fire()

    def _cancel_late(self) -> None:
        now = self._clock.now()
        for slot in self._slots:
            if slot.deadline <= now:
                slot.expired, slot.deadline = True, now + CANCEL_AGAIN_AFTER
                slot.task.cancel()
        self.timeouts.ring_by(min((slot.deadline for slot in self._slots), default=math.inf))
