"""One connection, kept for ever."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import NoReturn

from leveret.broker.interface import Broker, Connection
from leveret.clock import Signal, backoff
from leveret.errors import BrokerError, BrokerUnavailable, ConsumerCancelled, TopologyMismatch

log = logging.getLogger("leveret")

REPEAT_WARNING_AFTER = 30


class Link:
    """Runs `serve` on a connection, and again on a new one whenever it raises a `BrokerError`.

    `serve` calls `mark_up` once it works. Until it first does, only an absent broker is waited for and
    any refusal ends the link. After that only a topology mismatch does.
    """

    def __init__(self, broker: Broker, name: str, serve: Callable[[Connection], Awaitable[NoReturn]]) -> None:
        self.name = name
        self.is_up = False
        self.times_up = 0
        self.problem: BrokerError = BrokerUnavailable(f"still connecting to {broker.address}")
        self.changed = Signal()
        self._broker = broker
        self._clock = broker.clock
        self._serve = serve
        self._up_since = 0.0
        self._warned: dict[str, float] = {}
        self.task = asyncio.create_task(self._run(), name=f"leveret {name}")
        self.task.add_done_callback(self._on_end)

    def mark_up(self) -> None:
        if self._warned:
            log.info("%s is connected", self.name)
        self._warned.clear()
        self.is_up, self._up_since = True, self._clock.now()
        self.times_up += 1
        self.changed.fire()

    async def wait_up(self, timeout: float | None) -> None:
        """Raises what ended the link, or `BrokerUnavailable` when the time is up."""
        await self.changed.until(lambda: self.is_up or self.task.done(), self._clock, timeout)
        if self.task.done():
            raise self.failure()
        if not self.is_up:
            raise BrokerUnavailable(f"{self.problem} (waited {timeout:.3g} s)")

    def failure(self) -> BaseException:
        """Why a link that has ended did so."""
        return (not self.task.cancelled() and self.task.exception()) or BrokerUnavailable("the link was closed")

    async def close(self) -> None:
        self.task.cancel()
        await asyncio.wait([self.task])

    async def _run(self) -> None:
        delays, failures = backoff(0.1, 5), 0
        while True:
            connection = None
            try:
                connection = await self._broker.connect(self.name)
                await self._serve(connection)
            except BrokerError as error:
                passing = isinstance(error, BrokerUnavailable | ConsumerCancelled)
                if isinstance(error, TopologyMismatch) or not (passing or self.times_up):
                    raise
                self._report(error)
                if self.is_up and self._clock.now() - self._up_since > 1:
                    delays, failures = backoff(0.1, 5), 0
            finally:
                self.is_up = False
                if connection:
                    await connection.close()
            failures += 1
            if failures % self._broker.nodes == 0:  # the other nodes get their turn at once
                await self._clock.sleep(next(delays))

    def _report(self, error: BrokerError) -> None:
        self.problem = error.with_traceback(None)
        now = self._clock.now()
        self._warned = {text: at for text, at in self._warned.items() if now - at < REPEAT_WARNING_AFTER}
        if str(error) not in self._warned:
            self._warned[str(error)] = now
            log.warning("%s: %s; trying again", self.name, error)

    def _on_end(self, task: asyncio.Task[None]) -> None:
        self.failure()  # whoever waits will hear of it; asyncio need not log it as well
        self.changed.fire()
