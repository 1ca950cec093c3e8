"""What users declare: a service and its handlers."""

import asyncio
import inspect
import ssl
import sys
from collections.abc import AsyncIterator, Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import Any, TypeVar

from leveret import keys, limits
from leveret.broker import Url, open_broker
from leveret.client import CONNECT_TIMEOUT
from leveret.codec import Format
from leveret.errors import UsageError, check_count
from leveret.handlers import LONGEST_HOLD, Batch, Handler, Kind, bare_type, is_async
from leveret.policy import Policy
from leveret.sending.settings import Settings
from leveret.sending.tracing import Tracer
from leveret.topology import Binding, Exchange, ExchangeNames, Lane, Layout
from leveret.worker import GRACE, Worker
from leveret.worker.definition import Definition, Middleware, Report
from leveret.worker.replacing import check_replaces

F = TypeVar("F", bound=Callable[..., Any])
M = TypeVar("M", bound=Middleware)
R = TypeVar("R", bound=Callable[[Report], object])

PREFETCH_PER_SLOT = 4
MOST_PREFETCH = 65535


class Service:
    """A name with handlers. Making one does no I/O; docs/api.md describes each option."""

    def __init__(
        self,
        name: str,
        *,
        policy: Policy | None = None,
        concurrency: int = 16,
        prefetch: int | None = None,
        order_by: Callable[[Any], Hashable] | None = None,
        lifespan: Callable[..., Any] | None = None,
        middleware: Iterable[Middleware] = (),
        format: Format = "json",
        exchanges: Iterable[Exchange] = (),
        bindings: Iterable[Binding] = (),
        queue_arguments: Mapping[str, Any] | None = None,
        replaces: Iterable[str] = (),
        names: ExchangeNames | None = None,
        declare: bool = True,
        max_body_size: int = limits.BODY_BYTES,
        tracing: Tracer | None = None,
    ) -> None:
        check_count("concurrency", concurrency, most=MOST_PREFETCH)
        if prefetch is not None:
            check_count("prefetch", prefetch, most=MOST_PREFETCH)
        if order_by is not None and (not _takes(order_by, "payload") or is_async(order_by)):
            raise UsageError("order_by is a plain function of the payload, as in order_by=lambda vm: vm.id")
        if lifespan is not None and not _takes(lifespan):
            raise UsageError("lifespan is a function of no arguments, given uncalled: lifespan=open_database")
        settings = Settings(name, names or ExchangeNames(), format, max_body_size, declare, tracing)
        own_bindings = _all_of(Binding, "bindings", bindings)
        self.name = name
        self._given_prefetch = prefetch
        self.definition = Definition(
            settings,
            Layout(name, settings.names, queue_arguments, ordered=order_by is not None),
            Policy().overridden_by(policy),
            concurrency,
            _prefetch(prefetch, concurrency, []),
            order_by,
            lifespan,
            _all_of(Exchange, "exchanges", exchanges),
            {"events": own_bindings} if own_bindings else {},
        )
        self.definition.replaces = check_replaces(replaces, self.definition)
        for each in (tracing.process, *middleware) if tracing else middleware:
            self.middleware(each)

    def event(
        self,
        key: str | None = None,
        *,
        policy: Policy | None = None,
        exchange: str | None = None,
        batch: Batch | None = None,
        rate_limit: float | None = None,
    ) -> Callable[[F], F]:
        """Handle the events whose key is `key`, or matches it as a topic pattern.

        The key defaults to the name of the payload's type, and `exchange` to the bus's events exchange.
        With `batch`, the handler takes a list of payloads. `rate_limit` is its runs a second in each worker.
        """
        return self._registrar("event", key, policy, rate_limit, exchange, batch)

    def command(
        self, name: str | None = None, *, policy: Policy | None = None, rate_limit: float | None = None
    ) -> Callable[[F], F]:
        """Handle the command `<service>.<name>`. The return value is its result."""
        return self._registrar("command", name, policy, rate_limit)

    def result(
        self, name: str | None = None, *, policy: Policy | None = None, rate_limit: float | None = None
    ) -> Callable[[F], F]:
        """Handle the results of commands sent with `ctx.send(..., reply_to=name)`.

        Annotate the payload as `Quote | CommandError` to get error results too; otherwise they are dead letters.
        """
        return self._registrar("result", name, policy, rate_limit)

    def middleware(self, function: M) -> M:
        """Wrap every attempt of every handler. The first one added is the outermost."""
        if not (_takes(function, "payload", "ctx", "call_next") and is_async(function)):
            raise UsageError(
                "middleware looks like: async def timing(payload, ctx, call_next): return await call_next(payload, ctx)"
            )
        self.definition.middleware.append(function)
        return function

    def on_outcome(self, observer: R) -> R:
        """Call a quick, plain function with a `Report` of each outcome. Its errors are only logged."""
        if not _takes(observer, "report") or is_async(observer):
            raise UsageError("on_outcome takes a plain function of one Report")
        self.definition.observers.append(observer)
        return observer

    @asynccontextmanager
    async def running(
        self,
        url: Url = None,
        *,
        grace: float = GRACE,
        connect_timeout: float | None = CONNECT_TIMEOUT,
        tls: ssl.SSLContext | None = None,
    ) -> AsyncIterator[Worker]:
        """Run a worker in this event loop: entered once it consumes, and left by a graceful stop.

        If the worker cannot go on, the block is cancelled and the cause is raised from it.
        """
        async with self.starting(url, grace=grace, tls=tls) as worker:
            await worker.wait_until_consuming(connect_timeout)
            yield worker

    @asynccontextmanager
    async def starting(
        self, url: Url = None, *, grace: float = GRACE, tls: ssl.SSLContext | None = None
    ) -> AsyncIterator[Worker]:
        """Like `running`, but entered at once: the worker connects in the background, however long that takes."""
        broker = open_broker(url, tls)
        if not any(self.definition.handlers.values()):
            raise UsageError(f"the service {self.name!r} has no handlers: add one with @service.event(...)")
        async with AsyncExitStack() as stack:
            worker = Worker(self.definition, broker, await self._enter_lifespan(stack))
            stack.push_async_callback(worker.stop, grace)
            with _interrupted_by(worker.failed):
                yield worker

    def __repr__(self) -> str:
        return f"<Service {self.name!r}>"

    def _registrar(
        self,
        kind: Kind,
        key: str | None,
        policy: Policy | None,
        rate_limit: float | None,
        exchange: str | None = None,
        batch: Batch | None = None,
    ) -> Callable[[F], F]:
        if key is not None and not isinstance(key, str):
            raise UsageError(
                f"write @service.{kind}() or @service.{kind}('Name'); the payload's type is its annotation"
            )
        definition, names = self.definition, self.definition.settings.names
        if batch and definition.order_by:
            raise UsageError("a service with order_by cannot take batches: a failed batch is split, which reorders it")
        merged = definition.policy.overridden_by(policy)

        def register(function: F) -> F:
            handler = Handler(
                function, kind, merged, definition.settings.max_body_size, sys._getframe(1).f_locals, batch, rate_limit
            )
            name = keys.key_of(bare_type(handler.payload_type)) if key is None else key
            if name is None:
                raise UsageError(
                    f"{handler.name}: its payload type has no name to use, so write @service.{kind}('Name')"
                )
            lane: Lane = "events" if kind == "event" else "commands"
            if kind == "event":
                binding = Binding(names.events if exchange is None else exchange, name)
            elif keys.is_pattern(name) or not name:
                raise UsageError(f"{handler.name}: a {kind} has one exact name, and {name!r} is not one")
            else:
                binding = Binding(names.commands, name if name.startswith(f"{self.name}.") else f"{self.name}.{name}")
            handlers = [handler, *(each for _, each in definition.all_handlers())]
            prefetch = _prefetch(self._given_prefetch, definition.concurrency, handlers)
            definition.handlers[lane].add(binding.key, handler)
            definition.prefetch = prefetch
            definition.bindings.setdefault(lane, []).append(binding)
            return function

        return register

    async def _enter_lifespan(self, stack: AsyncExitStack) -> Any:
        lifespan = self.definition.lifespan
        if lifespan is None:
            return None
        if inspect.isasyncgenfunction(lifespan):
            lifespan = asynccontextmanager(lifespan)
        elif inspect.isgeneratorfunction(lifespan):
            lifespan = contextmanager(lifespan)
        manager: Any = lifespan()
        # It sees no exception, so that code after a bare `yield` runs however the worker ends.
        if hasattr(manager, "__aenter__"):
            state = await manager.__aenter__()
            stack.push_async_callback(manager.__aexit__, None, None, None)
        elif hasattr(manager, "__enter__"):
            state = manager.__enter__()
            stack.callback(manager.__exit__, None, None, None)
        else:
            if inspect.iscoroutine(manager):
                manager.close()
            raise UsageError("lifespan must yield its state once, or return a context manager")
        return state


@contextmanager
def _interrupted_by(failed: asyncio.Future[BaseException]) -> Iterator[None]:
    """Cancel the block when the future is done, and raise its result there instead."""
    task, active, cancelled = asyncio.current_task(), True, False
    assert task

    def interrupt(_: object) -> None:
        nonlocal cancelled
        cancelled = active and task.cancel()

    failed.add_done_callback(interrupt)
    try:
        yield
    except asyncio.CancelledError:
        if not cancelled or task.cancelling() > 1:
            raise
    finally:
        active = False
        if cancelled:
            task.uncancel()
    if failed.done():
        raise failed.result()


def _prefetch(given: int | None, concurrency: int, handlers: list[Handler]) -> int:
    """Enough to fill the slots and the batches, but no more than a rate limit gets through in ten minutes."""
    sizes = [handler.batch.size for handler in handlers if handler.batch]
    rates = [each.rate_limit * (each.batch.size if each.batch else 1) for each in handlers if each.rate_limit]
    least, most = max(sizes, default=1), round(min([MOST_PREFETCH, *(rate * LONGEST_HOLD for rate in rates)]))
    prefetch = given or min(max(concurrency, sum(sizes)) * PREFETCH_PER_SLOT, most)
    if prefetch > most:
        raise UsageError(f"at this rate_limit, prefetched messages would outlast the ack timeout: use prefetch={most}")
    if prefetch < least:
        raise UsageError(f"a batch of {least} can never fill with a prefetch of {prefetch}")
    return prefetch


def _takes(function: Callable[..., Any], *arguments: str) -> bool:
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return False
    except ValueError:  # a built-in that does not say
        pass
    return True


def _all_of(kind: type[Any], option: str, values: Iterable[Any]) -> list[Any]:
    listed = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else None
    if listed is None or not all(isinstance(each, kind) for each in listed):
        raise UsageError(f"{option} takes a list of {kind.__name__}(...), not {values!r}")
    return listed
