"""Where a tracer hooks in. `leveret.integrations.otel` has the one implementation."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from leveret.broker.properties import Entries


class Tracer(Protocol):
    def sending(self) -> AbstractContextManager[object]:
        """Surrounds the making of one message and the wait for its confirm or result."""

    def headers(self, exchange: str, key: str, id: str, size: int, cause: Any) -> Entries:
        """The trace headers of a new message. `cause` is the `Context` that it follows from, if any."""

    async def process(self, payload: Any, context: Any, call_next: Callable[[Any, Any], Awaitable[Any]]) -> Any:
        """The outermost middleware."""

    def settled(self, context: Any, outcome: str, error: BaseException) -> None:
        """A message has been requeued, dropped or dead-lettered."""
