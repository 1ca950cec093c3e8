"""Serve the console by itself."""

import secrets
import socket
from collections.abc import Callable
from urllib.parse import urlencode

import uvicorn
from fastapi import FastAPI

from leveret.errors import LeveretError

DEFAULT_PORT = 8672
EVERYWHERE = ("0.0.0.0", "::")


def new_token() -> str:
    return secrets.token_urlsafe(24)


class Server(uvicorn.Server):
    """Listens from when it is made. `on_ready` gets the link, which holds the token only if `show_token`."""

    def __init__(
        self, app: FastAPI, host: str, port: int | None, on_ready: Callable[[str], object], *, show_token: bool = True
    ) -> None:
        # No access log: the first link holds the token.
        super().__init__(
            uvicorn.Config(
                app, log_level="warning", access_log=False, server_header=False, ws="none", timeout_graceful_shutdown=5
            )
        )
        self._console = app.state.console
        self._on_ready = on_ready
        port = DEFAULT_PORT if port is None else port
        try:
            self._socket = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError as error:
            cause = str(error.strerror).partition(" (while")[0]
            raise LeveretError(f"cannot listen on {host} port {port} ({cause}): choose another --port") from None
        name = "localhost" if host in EVERYWHERE else f"[{host}]" if ":" in host else host
        self.link = f"http://{name}:{self._socket.getsockname()[1]}/"
        self.link += f"?{urlencode({'token': self._console.access.token})}" * show_token

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        with self._socket:
            await super().serve([self._socket])

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready(self.link)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self._console.close()  # uvicorn would wait for the live streams, which never end
        await super().shutdown(sockets)
