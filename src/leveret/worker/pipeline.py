"""One delivery's path, top to bottom: find the handler, decode, run, decide, settle."""

import asyncio
import contextvars
import inspect
import math
import random
import types
from collections.abc import Callable, Coroutine, Generator
from dataclasses import replace
from functools import partial
from typing import Any

from leveret import envelope, limits
from leveret.broker import properties
from leveret.broker.message import Delivery
from leveret.context import Context, Scope
from leveret.errors import (
    CommandError,
    DeadLetter,
    Drop,
    HandlerTimeout,
    InvalidPayload,
    PastLimit,
    Undecodable,
    Unhandled,
    WorkerFailed,
)
from leveret.handlers import Handler
from leveret.policy import Counts, Decision, Reason, decide
from leveret.sending.composer import handling
from leveret.sending.results import read_error
from leveret.worker.breaker import Breaker
from leveret.worker.definition import CallNext, Definition
from leveret.worker.failure import Failure
from leveret.worker.scheduler import Scheduler, Slot
from leveret.worker.settler import Settler
from leveret.worker.threads import Threads

_FRESH = Counts()
_PLAIN_PROPERTIES = 165  # too few bytes for headers that are too large or nested too deeply


class Pipeline:
    def __init__(
        self,
        definition: Definition,
        scope: Scope,
        settler: Settler,
        breaker: Breaker,
        threads: Threads,
        fail_worker: Callable[[BaseException], None],
    ) -> None:
        self.scheduler: Scheduler
        self._definition = definition
        self._layout = definition.layout
        self._handlers = {self._layout.queue(lane): each for lane, each in definition.handlers.items()}
        self._indirect = self._layout.private_exchanges | {""}
        self._scope = scope
        self._clock = scope.sender.clock
        self._publisher = scope.sender.publisher
        self._settler = settler
        self._breaker = breaker
        self._threads = threads
        self._fail_worker = fail_worker
        self._chains: dict[Handler, CallNext] = {}

    async def run(self, delivery: Delivery, slot: Slot) -> None:
        if not delivery.channel.is_open:
            return  # the broker has taken it back
        queue, key, counts = delivery.queue, delivery.key, _FRESH
        if delivery.exchange in self._indirect or queue not in self._handlers:
            queue, _, key = self._settler.origin(delivery)
            counts = self._settler.counts(delivery)
        handlers = self._handlers[queue]
        handler = handlers.found.get(key) or handlers.find(key)

        try:
            if len(delivery.raw) > _PLAIN_PROPERTIES:
                _check_headers(delivery, counts)
            if handler is None:
                raise Unhandled(f"{self._layout.service} has no handler for the key {key!r}")
            if handler.kind == "event":
                payload = envelope.read_payload(delivery, handler.decoder)
            else:
                payload = self._read_command_or_result(delivery, handler, counts)
        except (Undecodable, InvalidPayload, Unhandled, Drop, DeadLetter) as error:
            self._never_ran(delivery, handler, counts, error)
            return

        slot.deadline = slot.started + handler.policy.timeout
        if slot.deadline < self.scheduler.timeouts.due:
            self.scheduler.timeouts.ring_by(slot.deadline)
        context = Context(self._scope, delivery, key, counts.attempts + 1)
        try:
            while True:
                try:
                    result = await _in_own_variables(self._call, handler, payload, context)
                    break
                except (KeyboardInterrupt, GeneratorExit):
                    raise
                except BaseException as error:
                    context._outputs = None
                    counts = replace(counts, attempts=context.attempt)
                    retry = await self._attempt_failed(delivery, handler, context, counts, slot, error)
                if retry is None:
                    return
                counts = retry
                context = Context(self._scope, delivery, key, counts.attempts + 1)
                if not isinstance(payload, CommandError):
                    payload = envelope.read_payload(delivery, handler.decoder)  # the last attempt may have changed it
        finally:
            slot.deadline = math.inf
            if slot.expired:
                slot.expired = False
                while slot.task.uncancel():
                    pass

        outputs, context._outputs = context._outputs, None
        if self._breaker.failed:
            self._breaker.succeeded()
        if outputs or handler.kind == "command":
            self._settler.finish(delivery, handler, context, outputs or [], result)
            if self._publisher.is_full:
                await self._publisher.wait_for_room()
        else:
            self._settler.handled(delivery, key)

    def _read_command_or_result(self, delivery: Delivery, handler: Handler, counts: Counts) -> Any:
        if handler.kind == "command":
            deadline = envelope.number_header(delivery, envelope.DEADLINE) / 1000
            if deadline and not counts.attempts and self._clock.wall() > deadline:
                raise Drop("the call's deadline passed before any worker started it")
        elif error := read_error(delivery):
            if not handler.takes_errors:
                raise DeadLetter(
                    f"an error result came, but {handler.name} does not take a CommandError: {error.type}: {error}"
                )
            return error
        return envelope.read_payload(delivery, handler.decoder)

    def _never_ran(self, delivery: Delivery, handler: Handler | None, counts: Counts, error: Exception) -> None:
        if isinstance(error, PastLimit):  # the message may be sound, so no policy may drop it
            decision = Decision("dead", "undecodable", counts)
        else:
            reasons: dict[type, Reason] = {
                Undecodable: "undecodable",
                InvalidPayload: "invalid",
                Unhandled: "unhandled",
            }
            policy = handler.policy if handler else self._definition.policy
            decision = decide(error, policy, counts, reason=reasons.get(type(error)), outage=self._breaker.in_outage)
        self._settler.fail(Failure(delivery, handler, error, decision, raised=False))

    def _call(self, handler: Handler, payload: Any, context: Context) -> Any:
        handling.set(context)
        if self._definition.middleware:
            return self._through_middleware(handler, payload, context)
        return self._call_handler(handler, payload, context)

    def _call_handler(self, handler: Handler, payload: Any, context: Context) -> Any:
        if not handler.is_async:
            return self._call_in_thread(handler, payload, context)
        return handler.call(payload, context) if handler.takes_context else handler.call(payload)

    async def _call_in_thread(self, handler: Handler, payload: Any, context: Context) -> Any:
        arguments = (payload, context) if handler.takes_context else (payload,)
        result = await self._threads.run(context, handler.call, *arguments)
        # A plain decorator around an async function hands back work that is still to be done.
        return await result if result is not None and inspect.isawaitable(result) else result

    async def _through_middleware(self, handler: Handler, payload: Any, context: Context) -> Any:
        chain = self._chains.get(handler)
        if chain is None:
            chain = partial(self._call_handler, handler)
            for middleware in reversed(self._definition.middleware):
                chain = partial(_call_middleware, middleware, chain)
            self._chains[handler] = chain
        return await chain(payload, context)

    async def _attempt_failed(
        self,
        delivery: Delivery,
        handler: Handler,
        context: Context,
        counts: Counts,
        slot: Slot,
        error: BaseException,
    ) -> Counts | None:
        """Wait and return the counts for a retry in place, or else give the message its outcome."""
        if slot.aborted:
            self._settler.hand_back(delivery)
            return None
        if slot.expired:
            self._timed_out(delivery, handler, context, counts, error)
            return None
        if isinstance(error, CommandError) and handler.kind == "command":
            self._breaker.succeeded()
            self._settler.finish(delivery, handler, context, [], error)
            return None

        decision = decide(error, handler.policy, counts, outage=self._breaker.in_outage)
        failure = Failure(delivery, handler, error, decision)
        if decision.retries_used_up:
            self._breaker.retries_used_up(delivery, failure.summary)
            failure.decision = decide(error, handler.policy, counts, outage=self._breaker.in_outage)
        if decision.action != "retry":
            self._settler.fail(failure)
            return None
        self._settler.report(failure)
        try:
            await self._clock.sleep(decision.delay * random.uniform(1, 1.25))
        except asyncio.CancelledError:
            if slot.expired:
                self._timed_out(delivery, handler, context, counts, error)
            else:
                self._settler.hand_back(delivery)
            return None
        return decision.counts if delivery.channel.is_open else None

    def _timed_out(
        self, delivery: Delivery, handler: Handler, context: Context, counts: Counts, last: BaseException
    ) -> None:
        error = HandlerTimeout(f"{handler.name} did not finish in {handler.policy.timeout:g} s")
        error.__cause__ = last  # its traceback shows where the handler was
        abandoned = self._threads.abandoned
        if context in abandoned.values():
            decision = Decision("dead", "timeout", counts)  # it still runs, so it must not run again
        else:
            decision = decide(error, handler.policy, counts, reason="timeout", outage=self._breaker.in_outage)
        self._settler.fail(Failure(delivery, handler, error, decision))
        if len(abandoned) >= self._definition.concurrency:
            self._fail_worker(
                WorkerFailed(
                    f"{len(abandoned)} plain handler(s) outlasted their timeout and fill the thread pool, the last "
                    f"being {handler.name}. A thread cannot be stopped: give its blocking calls timeouts of their own"
                )
            )


def _call_middleware(middleware: Any, call_next: CallNext, payload: Any, context: Context) -> Any:
    return middleware(payload, context, call_next)


def _check_headers(delivery: Delivery, counts: Counts) -> None:
    raw = delivery.raw
    if len(raw) > limits.HEADER_BYTES and counts is _FRESH:  # later on, ours and the broker's add to them
        size = len(delivery.fields[properties.HEADERS] or b"")
        if size > limits.HEADER_BYTES:
            raise PastLimit(f"the headers are {size} bytes, and the limit is {limits.HEADER_BYTES}")
    if raw.count(b"A\0") + raw.count(b"F\0") > limits.HEADER_NESTING:  # how arrays and tables begin
        for name, entry in delivery.entries.items():
            try:
                properties.decode_value(entry)
            except ValueError:
                what = f"cannot be decoded, or is nested more than {limits.HEADER_NESTING} levels deep"
                raise PastLimit(f"the header {name.decode(errors='replace')!r} {what}") from None


@types.coroutine
def _in_own_variables(start: Callable[..., Coroutine[Any, Any, Any]], *args: Any) -> Generator[Any, Any, Any]:
    """Await `start(*args)` with context variables of its own, as a new task would, without the cost of one."""
    run = contextvars.copy_context().run
    coroutine = run(start, *args)
    step: Callable[[Any], Any] = coroutine.send
    value = None
    while True:
        try:
            waited_for = run(step, value)
        except StopIteration as finished:
            return finished.value
        try:
            step, value = coroutine.send, (yield waited_for)
        except BaseException as error:
            step, value = coroutine.throw, error
