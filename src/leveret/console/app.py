"""Put the console together."""

import ssl
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from importlib.metadata import version
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from leveret.broker import Url, open_broker
from leveret.console import api, pages
from leveret.console.guard import Access, Guard
from leveret.console.problems import answer
from leveret.console.state import Console
from leveret.errors import LeveretError
from leveret.service import Service
from leveret.topology import ExchangeNames


def create_app(
    url: Url = None,
    *,
    token: str,
    hosts: Iterable[str] = (),
    read_only: bool = False,
    services: Iterable[Service] = (),
    names: ExchangeNames | None = None,
    assume_no_limit: bool = False,
    tls: ssl.SSLContext | None = None,
) -> FastAPI:
    """An ASGI app, to serve or to mount under a prefix. Making it does no I/O, and it needs no lifespan.

    `hosts` are the names that browsers use for it, other than localhost. `services` lets the doctor find their
    stale bindings, and a migration take their arguments. Run one process of it: jobs live in its memory.
    """
    access = Access(token, hosts, read_only)
    console = Console(open_broker(url, tls), access, names or ExchangeNames(), list(services), assume_no_limit)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await console.close()

    async def on_error(request: Request, error: Exception) -> Response:
        return answer(request, error)

    app = FastAPI(
        title="Leveret",
        version=version("leveret"),
        lifespan=lifespan,
        openapi_url="/api/openapi.json",
        docs_url=None,  # FastAPI's own pages load from a CDN
        redoc_url=None,
        exception_handlers=dict.fromkeys((LeveretError, HTTPException, RequestValidationError), on_error),
    )
    app.state.console = console
    app.add_middleware(Guard, access=access, refuse=answer)
    app.include_router(api.router)
    app.include_router(pages.router, include_in_schema=False)
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    return app
