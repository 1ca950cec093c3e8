"""Finds the message that kills the process, without blaming its neighbours.

The broker counts a lost delivery against everything that a dead worker had prefetched. So messages that
keep coming back move, unrun, to a queue of suspects, and are taken from there one at a time with nothing
else running. Only a suspect that comes back has earned a crash.

An ordered event must keep its place, so it runs alone where it is. A note in the trials queue marks each
such run, and a note that is still there afterwards is a crash.
"""

import asyncio
import hashlib
import logging
import math

from leveret import envelope
from leveret.broker.interface import Channel
from leveret.broker.message import Delivery, Message
from leveret.clock import Clock
from leveret.errors import AckTimeout, BrokerError, ConsumerCancelled, Crashed, HandlerTimeout
from leveret.policy import Decision
from leveret.topology import TRIALS_KEY
from leveret.worker.definition import Definition
from leveret.worker.failure import Failure
from leveret.worker.job import Job
from leveret.worker.mover import Mover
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

_PERSISTENT = b"\x10\x00\x02"  # properties with only a delivery mode


def is_suspect(delivery: Delivery) -> bool:
    """Whether a redelivered message has come back too often. A classic queue keeps no count."""
    returns = envelope.number_header(delivery, b"x-delivery-count")
    acquisitions = envelope.number_header(delivery, b"x-acquired-count")
    return returns >= RETURNS_TO_SUSPECT or acquisitions >= ACQUISITIONS_TO_SUSPECT or not (returns or acquisitions)


class Isolation:
    def __init__(
        self, definition: Definition, scheduler: Scheduler, settler: Settler, mover: Mover, clock: Clock
    ) -> None:
        self._definition = definition
        self._scheduler = scheduler
        self._settler = settler
        self._mover = mover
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
        await self._settled(suspect)
        return True

    async def try_in_place(self, channel: Channel, job: Job) -> None:
        """Run an ordered event alone, or convict it. Call it with nothing running."""
        suspect = job.delivery
        mark = hashlib.sha256(repr((suspect.id, job.key)).encode() + suspect.body).hexdigest().encode()
        notes = await self._notes(channel)
        crashes = 0 if self._is_excused() else sum(note.body == mark for note in notes)
        if crashes >= CRASHES_TO_DIE:
            self._convict(suspect, crashes)
        else:
            for note in notes:
                if not crashes or note.body != mark:
                    channel.ack(note)
            note_of_this_run = Message(self._definition.layout.back, TRIALS_KEY, _PERSISTENT, mark)
            if await self._mover.place(suspect, note_of_this_run, self._definition.declarations):
                await self._clock.wait(self._scheduler.start_now(job), channel.closed)
        await self._settled(suspect)
        for note in (*notes, *await self._notes(channel)):
            channel.ack(note)

    async def _notes(self, channel: Channel) -> list[Delivery]:
        notes = []
        while note := await channel.get(self._definition.layout.trials):
            notes.append(note)
        return notes

    async def _settled(self, suspect: Delivery) -> None:
        """If it were still unacked when the next one crashed, it would share the blame."""
        await self._settler.settled.until(lambda: suspect not in self._settler.pending, self._clock, SETTLE_PATIENCE)

    def _is_excused(self) -> bool:
        return self._clock.now() <= self._excused_until

    def _has_crashed(self, suspect: Delivery) -> bool:
        return suspect.redelivered and not self._is_excused()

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
            error = Crashed(crashes)
        self._settler.fail(Failure(suspect, handler, error, decision, raised=False))
