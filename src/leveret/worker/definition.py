"""A service as its workers see it, and what they report back."""

from collections.abc import Awaitable, Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from leveret.context import Context
from leveret.handlers import Handler, Handlers
from leveret.policy import Policy, Reason
from leveret.sending.settings import Settings
from leveret.topology import Binding, Declaration, Exchange, Lane, Layout

CallNext = Callable[[Any, Context], Awaitable[Any]]
Middleware = Callable[[Any, Context, CallNext], Awaitable[Any]]
OutcomeName = Literal["handled", "retried", "requeued", "dropped", "dead"]


@dataclass(frozen=True, slots=True)
class Report:
    """What has just become of a message."""

    service: str
    outcome: OutcomeName
    key: str
    id: str | None
    error: BaseException | None = None
    reason: Reason | None = None  # a dead letter's


@dataclass
class Definition:
    settings: Settings
    layout: Layout
    policy: Policy
    concurrency: int
    prefetch: int
    order_by: Callable[[Any], Hashable] | None
    lifespan: Callable[..., Any] | None
    exchanges: list[Exchange]
    bindings: dict[Lane, list[Binding]]  # has only the lanes that are used
    handlers: dict[Lane, Handlers] = field(default_factory=lambda: {"events": Handlers(), "commands": Handlers()})
    middleware: list[Middleware] = field(default_factory=list)
    observers: list[Callable[[Report], object]] = field(default_factory=list)
    replaces: list[str] = field(default_factory=list)

    def lane_for(self, exchange: str) -> Lane:
        """Where a replaced queue's messages from this exchange belong."""
        is_command = exchange == self.settings.names.commands and "commands" in self.bindings
        return "commands" if is_command or "events" not in self.bindings else "events"

    def ordered_queues(self) -> list[str]:
        """Those whose messages must keep their place, and so are never handed back one by one."""
        return [self.layout.queue("events"), *self.replaces] if self.order_by else []

    def all_handlers(self) -> list[tuple[str, Handler]]:
        return [each for lane in self.handlers.values() for each in lane]

    def queues(self) -> list[str]:
        return [self.layout.queue(lane) for lane in self.bindings]

    def declarations(self) -> Iterator[Declaration]:
        """All that a worker declares when it connects. Delay queues follow when they are first needed."""
        yield from self.settings.names.exchanges()
        yield from self.exchanges
        yield from self.layout.declarations(self.bindings)
