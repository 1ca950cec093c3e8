"""A connection for one piece of work."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from leveret.broker.interface import Broker, Connection
from leveret.errors import BrokerUnavailable


@asynccontextmanager
async def connected(broker: Broker, name: str) -> AsyncIterator[Connection]:
    """Try each node once. Unlike a worker, an operator's command does not wait for a broker or reconnect."""
    for untried in reversed(range(broker.nodes)):
        try:
            connection = await broker.connect(name)
            break
        except BrokerUnavailable:
            if not untried:
                raise
    try:
        yield connection
    finally:
        await connection.close()
