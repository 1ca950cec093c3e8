"""Finds the message that kills the process, without blaming its neighbours.

The broker counts a lost delivery against everything that a dead worker had prefetched. So messages that
keep coming back move, unrun, to a queue of suspects, and are taken from there one at a time with nothing
else running. Only a suspect that comes back has earned a crash.
"""

import asyncio
import logging
import math

from leveret import envelope
from leveret.broker.interface import Channel
from leveret.broker.message import Delivery
from leveret.clock import Clock
from leveret.errors import AckTimeout, BrokerError, ConsumerCancelled, Crashed, HandlerTimeout
from leveret.policy import Decision
from leveret.worker.definition import Definition
from leveret.worker.failure import Failure
from leveret.worker.scheduler import Scheduler
from leveret.worker.settler import Settler

log = logging.getLogger("leveret")

CRASHES_TO_DIE = 3
# One return is what any deploy or cut causes, and running those alone would slow every restart.
RETURNS_TO_SUSPECT = 2
# RabbitMQ 4.3 leaves hand-backs and ack timeouts out of the delivery count, but has this count of everything.
ACQUISITIONS_TO_SUSPECT = 4
# After a cut, the broker may take this long to notice and to return what the old connection held.
CUT_EXCUSES_FOR = 120
SETTLE_PATIENCE = 5


def is_suspect(delivery: Delivery) -> bool:
    """Whether a redelivered message has come back too often. A classic queue keeps no count."""
    returns = envelope.number_header(delivery, b"x-delivery-count")
    acquisitions = envelope.number_header(delivery, b"x-acquired-count")
    return returns >= RETURNS_TO_SUSPECT or acquisitions >= ACQUISITIONS_TO_SUSPECT or not (returns or acquisitions)


class Isolation:
    def __init__(self, definition: Definition, scheduler: Scheduler, settler: Settler, clock: Clock) -> None:
        self._definition = definition
        self._scheduler = scheduler
        self._settler = settler
        self._clock = clock
        self._was_cut = False
        self._excused_until = -math.inf
        self._overran = False

    def connection_ended(self, cause: BrokerError, loop_was_blocked: bool) -> None:
        """A worker that has just survived a cut blames no message for coming back, unless a handler caused it."""
        self._overran = loop_was_blocked or isinstance(cause, AckTimeout | ConsumerCancelled)
        self._was_cut, self._excused_until = not self._overran, -math.inf

    def connected(self) -> None:
        if self._was_cut:
            self._was_cut, self._excused_until = False, self._clock.now() + CUT_EXCUSES_FOR

    async def set_aside(self, suspects: list[Delivery]) -> None:
        """Call it with nothing running: a crash between a copy and its ack would leave two of the message."""
        log.warning(
            "%s: %d message(s) keep coming back unacked, and will each run alone",
            self._definition.settings.name,
            len(suspects),
        )
        await asyncio.gather(*(self._settler.to_suspects(each, crashes=0) for each in suspects))

    async def try_next(self, channel: Channel) -> bool:
        """Deal with one suspect, and say whether there was one. Call it with nothing running."""
        suspect = await channel.get(self._definition.layout.suspects)
        if suspect is None:
            return False
        crashes = self._settler.crashes(suspect)
        if "stop" in self._scheduler.holds:
            await self._settler.to_suspects(suspect, crashes + self._has_crashed(suspect))
        elif not self._has_crashed(suspect):
            await self._clock.wait(self._scheduler.start_now(suspect), channel.closed)
        elif crashes + 1 < CRASHES_TO_DIE:
            await self._settler.to_suspects(suspect, crashes + 1)
        else:
            self._convict(suspect, crashes + 1)
        # If it were still unacked when the next one crashed, it would share the blame.
        await self._settler.settled.until(lambda: suspect not in self._settler.pending, self._clock, SETTLE_PATIENCE)
        return True

    def _has_crashed(self, suspect: Delivery) -> bool:
        return suspect.redelivered and self._clock.now() > self._excused_until

    def _convict(self, suspect: Delivery, crashes: int) -> None:
        origin, counts = self._settler.origin(suspect), self._settler.counts(suspect)
        handler = self._definition.handlers[self._definition.layout.lane(origin.queue)].find(origin.key)
        error: Exception
        if self._overran:
            decision = Decision("dead", "timeout", counts)
            error = HandlerTimeout(
                f"the broker took this message back {crashes} times while it ran alone: its handler "
                "outlasts the broker's ack timeout, or blocks the event loop until heartbeats fail"
            )
        else:
            decision = Decision("dead", "crashed", counts)
            error = Crashed(f"the worker died {crashes} times with only this message running")
        self._settler.fail(Failure(suspect, handler, error, decision, raised=False))
