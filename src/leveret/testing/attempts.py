"""Running handlers: their asyncio timers, and whether they wait for virtual time or for the real world."""

import asyncio
import contextvars
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import Any

from leveret.clock import Timer
from leveret.context import Context
from leveret.testing.clock import VirtualClock
from leveret.worker.definition import CallNext

_current: contextvars.ContextVar["Attempt | None"] = contextvars.ContextVar("leveret.testing.attempt", default=None)

_LOCKS = (asyncio.Lock.acquire.__code__, asyncio.Semaphore.acquire.__code__)


def current_attempt() -> "Attempt | None":
    attempt = _current.get()
    return None if attempt is None or attempt.is_over else attempt


class Attempt:
    def __init__(self, clock: VirtualClock, key: str) -> None:
        self.clock = clock
        self.key = key
        self.is_over = False
        self.coroutines: dict[asyncio.Task[Any], object] = {}  # the handler's, then those of the tasks that it made
        self.timers: set[HandlerTimer] = set()

    def adopt(self, task: asyncio.Task[Any]) -> None:
        self.coroutines[task] = task.get_coro()
        task.add_done_callback(self.coroutines.pop)

    def end(self) -> None:
        """What outlives a handler, such as a pool's keep-alive, goes on in real time."""
        self.is_over = True
        for timer in self.timers:
            timer.make_real()

    def describe(self) -> str:
        places = [
            (frame, frame.f_lineno)
            for coroutine in self.coroutines.values()
            for frame in _frames(coroutine)
            if frame.f_globals.get("__name__", "").partition(".")[0] not in ("asyncio", "leveret")
        ]
        stack = "".join(traceback.StackSummary.extract(iter(places)).format()).rstrip()
        return f"the handler of {self.key!r} is still running" + (f", at:\n{stack}" if stack else " in its thread")


class HandlerTimer:
    """Stands in for an `asyncio.TimerHandle`."""

    def __init__(
        self, attempt: Attempt, delay: float, callback: Callable[[], object], sleeper: asyncio.Task[Any] | None
    ) -> None:
        self._attempt = attempt
        self._callback = callback
        self._sleeper = sleeper
        self._due = attempt.clock.now() + delay
        self._cancelled = False
        self._timer: Timer = attempt.clock.call_later(delay, self._run)
        attempt.timers.add(self)
        if sleeper:
            attempt.clock.sleepers.add(sleeper)

    def when(self) -> float:
        return self._due

    def cancelled(self) -> bool:
        return self._cancelled

    def cancel(self) -> None:
        self._cancelled = True
        self._timer.cancel()
        self._forget()

    def make_real(self) -> None:
        self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(self._due - self._attempt.clock.now(), self._run)

    def _run(self) -> None:
        self._forget()
        self._callback()

    def _forget(self) -> None:
        self._attempt.timers.discard(self)
        if self._sleeper:
            self._attempt.clock.sleepers.discard(self._sleeper)


class Attempts:
    def __init__(self, clock: VirtualClock) -> None:
        self.running: set[Attempt] = set()
        self.ended = 0
        self._clock = clock

    async def track(self, payload: Any, context: Context, call_next: CallNext) -> Any:
        """The outermost middleware."""
        attempt, task = Attempt(self._clock, context.key), asyncio.current_task()
        assert task
        _current.set(attempt)  # each attempt has context variables of its own
        self.running.add(attempt)
        try:
            attempt.coroutines[task] = work = call_next(payload, context)
            return await work
        finally:
            self.running.discard(attempt)
            self.ended += 1
            self._clock.stir()
            attempt.end()

    def wait_for_real_world(self) -> bool:
        """Ask while the loop is quiet. A wait not known to be virtual counts as real, which only costs time."""
        tasks = {task: work for attempt in self.running for task, work in attempt.coroutines.items()}
        awake = tasks.keys() - self._clock.sleepers
        is_ours = partial(_made_of, tasks)
        for task in awake:
            if is_ours(getattr(task, "_fut_waiter", None)):
                continue
            *_, frame = None, *_frames(tasks[task])
            if frame is None:
                return True
            module = frame.f_globals.get("__name__")
            if frame.f_code in _LOCKS or module == "asyncio.taskgroups":
                continue
            if module != "asyncio.tasks":
                return True
            # `asyncio.wait` and `wait_for` keep what they wait for in their frames.
            awaited = frame.f_locals.get("fs") or [frame.f_locals.get("fut")]
            if not all(map(is_ours, awaited)):
                return True
        # If they all wait for each other and none sleeps, somebody else holds the lock.
        return bool(tasks) and len(awake) == len(tasks)


def _made_of(tasks: dict[asyncio.Task[Any], object], future: Any) -> bool:
    """Whether a future ends when some of these tasks do."""
    if children := getattr(future, "_children", None):  # of `asyncio.gather`
        return all(_made_of(tasks, child) for child in children)
    return future is not None and (future in tasks or future.done())


def _frames(coroutine: object) -> Iterator[FrameType]:
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame
        coroutine = getattr(coroutine, "cr_await", None)
