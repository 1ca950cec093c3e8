"""Many publishes in flight at once, with one answer at the end."""

import asyncio
from collections.abc import Iterable
from functools import partial

from leveret.broker.message import Message
from leveret.errors import (
    InvalidMessage,
    LeveretError,
    PartlyPublished,
    PublishRefused,
    PublishTimeout,
    Unroutable,
)
from leveret.sending.publisher import Publication
from leveret.sending.sender import Sender

Composed = tuple[str, Message] | InvalidMessage


class Batch:
    """A message that fails by its own fault fails alone. Any other failure sets `stopped`."""

    def __init__(self, sender: Sender, routed: bool, timeout: float | None) -> None:
        self.stopped = False
        self._sender = sender
        self._routed = routed
        self._timeout = timeout
        self._ids: list[str] = []
        self._errors: dict[int, LeveretError] = {}
        self._open: dict[int, Publication] = {}

    async def add(self, chunk: Iterable[Composed]) -> None:
        sender, publisher = self._sender, self._sender.publisher
        deadline = sender.deadline(self._timeout)
        for composed in chunk:
            if self.stopped:
                return
            position = len(self._ids)
            if isinstance(composed, InvalidMessage):
                self._ids.append("")
                self._errors[position] = composed
                continue
            self._ids.append(composed[0])
            publication = Publication(composed[1], self._routed, partial(self._done, position), deadline)
            self._open[position] = publication
            if not (self._routed or publisher.is_full):
                publisher.send(publication)
                continue
            try:
                await sender.admit(publication)
            except PublishTimeout as error:
                self._done(position, error)
            deadline = sender.deadline(self._timeout)
        await asyncio.sleep(0)  # lets the socket start on this chunk

    async def finish(self) -> list[str]:
        await self._sender.publisher.drained.until(lambda: not self._open, self._sender.clock)
        if not self._errors:
            return self._ids
        first = min(self._errors)
        rest = "; any later payloads were not taken" if self.stopped else ""
        raise PartlyPublished(
            f"{len(self._errors)} of {len(self._ids)} messages failed{rest}. "
            f"The first was number {first + 1}: {self._errors[first]}",
            [self._errors.get(position, id) for position, id in enumerate(self._ids)],
        ) from self._errors[first]

    def abandon(self) -> None:
        self.stopped = True
        for publication in self._open.values():
            self._sender.publisher.withdraw(publication)

    def _done(self, position: int, error: BaseException | None) -> None:
        del self._open[position]
        if error:
            self._errors[position] = error if isinstance(error, LeveretError) else LeveretError(repr(error))
            self.stopped |= not isinstance(error, PublishRefused | Unroutable)
