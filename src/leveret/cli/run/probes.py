"""`/live`, `/ready` and `/metrics`, for an orchestrator and for Prometheus."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus

from leveret.errors import LeveretError, UsageError
from leveret.sending.sender import Health
from leveret.worker.stats import Sample

REQUEST_TIMEOUT = 5


@asynccontextmanager
async def serving_probes(
    address: tuple[str | None, int] | None, health: Callable[[], Awaitable[Health]], samples: Callable[[], list[Sample]]
) -> AsyncIterator[None]:
    """`/live` answers whenever the event loop does: restarting a worker does not mend its broker."""

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, ValueError, EOFError, asyncio.LimitOverrunError):
            async with asyncio.timeout(REQUEST_TIMEOUT):
                method, target = (await reader.readuntil(b"\r\n\r\n")).split()[:2]
                status, text = await route(target.partition(b"?")[0])
                body = f"{text}\n".encode(errors="replace")
                head = (
                    f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Length: {len(body)}\r\nConnection: close\r\n"
                    "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\nX-Content-Type-Options: nosniff\r\n\r\n"
                )
                writer.write(head.encode() + (b"" if method == b"HEAD" else body))
        writer.close()

    async def route(path: bytes) -> tuple[HTTPStatus, str]:
        if path == b"/live":
            return HTTPStatus.OK, "live"
        if path == b"/ready":
            ready, reason = await health()
            return (HTTPStatus.OK, "ready") if ready else (HTTPStatus.SERVICE_UNAVAILABLE, f"not ready: {reason}")
        if path == b"/metrics":
            try:
                from leveret.integrations.prometheus import Collector
            except UsageError as error:
                return HTTPStatus.NOT_IMPLEMENTED, str(error)
            return HTTPStatus.OK, Collector(samples).page().rstrip()
        return HTTPStatus.NOT_FOUND, "try /live, /ready or /metrics"

    if address is None:
        yield
        return
    try:
        server = await asyncio.start_server(answer, *address)
    except OSError as error:
        raise LeveretError(f"cannot serve probes on port {address[1]}: {error.strerror}") from None
    try:
        yield
    finally:
        server.close()
