"""`/live` and `/ready`, for an orchestrator."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus

from leveret.errors import LeveretError
from leveret.sending.sender import Health

REQUEST_TIMEOUT = 5


@asynccontextmanager
async def serving_probes(
    address: tuple[str | None, int] | None, health: Callable[[], Awaitable[Health]]
) -> AsyncIterator[None]:
    """`/live` answers whenever the event loop does: restarting a worker does not mend its broker."""

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, ValueError, EOFError, asyncio.LimitOverrunError):
            async with asyncio.timeout(REQUEST_TIMEOUT):
                method, target = (await reader.readuntil(b"\r\n\r\n")).split()[:2]
                status, text = await route(target.partition(b"?")[0])
                body = f"{text}\n".encode(errors="replace")
                head = (
                    f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: text/plain; charset=utf-8\r\n"
                    f"X-Content-Type-Options: nosniff\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n"
                )
                writer.write(head.encode() + (b"" if method == b"HEAD" else body))
        writer.close()

    async def route(path: bytes) -> tuple[HTTPStatus, str]:
        if path == b"/live":
            return HTTPStatus.OK, "live"
        if path == b"/ready":
            ready, reason = await health()
            return (HTTPStatus.OK, "ready") if ready else (HTTPStatus.SERVICE_UNAVAILABLE, f"not ready: {reason}")
        return HTTPStatus.NOT_FOUND, "try /live or /ready"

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
