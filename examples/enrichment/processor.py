"""Fetches records from the warehouse. Leveret retries a lost connection by itself."""

from contextlib import asynccontextmanager

import httpx

from leveret import Requeue, Retry


class Processor:
    def __init__(self, http: httpx.AsyncClient) -> None:
        self._http = http

    async def fetch(self, kind: str, id: int) -> dict:
        response = await self._http.get(f"/{kind}/{id}")
        if response.status_code == 404:
            raise Requeue(f"{kind} {id} is not in the warehouse yet")
        if response.is_server_error:
            raise Retry(f"the warehouse answered {response.status_code}")
        return response.raise_for_status().json()


@asynccontextmanager
async def open_processor(url: str):
    async with httpx.AsyncClient(base_url=url, timeout=10, trust_env=False) as http:
        yield Processor(http)
