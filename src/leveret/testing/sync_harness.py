"""The harness for plain tests."""

import asyncio
from collections.abc import Coroutine, Iterable
from datetime import timedelta
from typing import Any, Self, TypeVar, Unpack, overload

from leveret.background import BackgroundLoop
from leveret.errors import UsageError
from leveret.sending.composer import MessageOptions
from leveret.sending.sender import CALL_TIMEOUT
from leveret.service import Service
from leveret.testing.broker import VirtualBroker
from leveret.testing.harness import FROM_LIFESPAN, PATIENCE, Harness
from leveret.testing.records import Records

T = TypeVar("T")


class SyncHarness(Records):
    """`Harness` with blocking methods. The services run on a thread of its own."""

    def __init__(
        self,
        *services: Service,
        state: Any = FROM_LIFESPAN,
        duplicates: bool = False,
        patience: float | None = PATIENCE,
        _broker: VirtualBroker | None = None,
    ) -> None:
        self._harness = Harness(*services, state=state, duplicates=duplicates, patience=patience, _broker=_broker)
        super().__init__(self._harness._broker, self._harness._reports)
        self._loop = BackgroundLoop("leveret harness")

    def __enter__(self) -> Self:
        if asyncio._get_running_loop():
            raise UsageError(
                "a SyncHarness would block this event loop: in an async test, use `async with Harness(...)`"
            )
        try:
            self._loop.submit(self._harness.__aenter__()).result()
        except BaseException:
            self._loop.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._run(self._harness.__aexit__())
        finally:
            self._loop.stop()

    def start(self, service: Service, *, state: Any = FROM_LIFESPAN) -> None:
        """See `Harness.start`."""
        self._run(self._harness.start(service, state=state))

    def stop(self, service: Service) -> None:
        """See `Harness.stop`."""
        self._run(self._harness.stop(service))

    def publish(self, payload: Any, key: str | None = None, **options: Unpack[MessageOptions]) -> str:
        """See `Harness.publish`."""
        return self._run(self._harness.publish(payload, key, **options))

    def publish_many(self, payloads: Iterable[Any], key: str | None = None) -> list[str]:
        """See `Harness.publish_many`. `payloads` is read on the calling thread, so it may be a database query."""
        return self._run(self._harness.publish_many(list(payloads) if _is_lazy(payloads) else payloads, key))

    def send(
        self,
        key: str,
        payload: Any = None,
        *,
        reply_to: str | None = None,
        correlation_id: str | None = None,
        **options: Unpack[MessageOptions],
    ) -> str:
        """See `Harness.send`."""
        return self._run(self._harness.send(key, payload, reply_to=reply_to, correlation_id=correlation_id, **options))

    @overload
    def call(
        self,
        key: str,
        payload: Any = ...,
        *,
        result: type[T],
        timeout: float | None = ...,
        **options: Unpack[MessageOptions],
    ) -> T: ...

    @overload
    def call(
        self,
        key: str,
        payload: Any = ...,
        *,
        result: Any = ...,
        timeout: float | None = ...,
        **options: Unpack[MessageOptions],
    ) -> Any: ...

    def call(
        self,
        key: str,
        payload: Any = None,
        *,
        result: Any = Any,
        timeout: float | None = CALL_TIMEOUT,
        **options: Unpack[MessageOptions],
    ) -> Any:
        """See `Harness.call`."""
        __tracebackhide__ = True
        return self._run(self._harness.call(key, payload, result=result, timeout=timeout, **options))

    def idle(self, *, within: float | timedelta | None = None, allow_dead: bool = False) -> None:
        """See `Harness.idle`."""
        __tracebackhide__ = True
        self._run(self._harness.idle(within=within, allow_dead=allow_dead))

    def advance(self, seconds: float | timedelta, *, allow_dead: bool = False) -> None:
        """See `Harness.advance`."""
        __tracebackhide__ = True
        self._run(self._harness.advance(seconds, allow_dead=allow_dead))

    def _run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        __tracebackhide__ = True
        if not self._loop.is_running:
            coroutine.close()
            raise UsageError("the harness is not running: enter it first, as in `with SyncHarness(service) as bus:`")
        future = self._loop.submit(coroutine)
        try:
            if error := future.exception():
                raise error  # `result()` would add its own frames to the test's report
            return future.result()
        finally:
            future.cancel()  # matters after Ctrl-C


def _is_lazy(payloads: object) -> bool:
    return isinstance(payloads, Iterable) and not isinstance(payloads, str | bytes | dict)
