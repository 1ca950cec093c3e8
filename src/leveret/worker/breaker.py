"""The circuit breaker: tells an outage downstream from a few bad messages."""

import logging
from collections.abc import Callable, Hashable

from leveret.broker.message import Message
from leveret.clock import Clock

log = logging.getLogger("leveret")

FAILURES_TO_OPEN = 5
FIRST_PROBE_DELAY = 1
LONGEST_PROBE_DELAY = 10
LONGEST_REQUEUE_DELAY = 60
LONGEST_OUTAGE = 24 * 3600
FORGOTTEN_AFTER = 2 * 3600  # longer than any default wait between one message's failures

_ALL = "all handlers"


class _Streak:
    """Different messages that have failed with no success in between."""

    def __init__(self) -> None:
        self.messages: set[int] = set()
        self.last_failure = 0.0
        self.outage_began: float | None = None


class Breaker:
    """Any success lets the worker consume again, but only a handler's own success ends that handler's outage."""

    def __init__(self, service: str, clock: Clock, on_change: Callable[[], None]) -> None:
        self.is_open = False
        self.streaks: dict[Hashable, _Streak] = {}
        self.cause = ""
        self.next_probe = 0.0
        self.postponed = 0  # messages that ran and must run again: for a probe, that is a failure
        self._service = service
        self._clock = clock
        self._on_change = on_change
        self._delay = 0.0

    def outage_age(self, handler: Hashable) -> float | None:
        """How long the outage has lasted that this handler's failures are put down to, if there is one."""
        now = self._clock.now()
        for streak in (self.streaks.get(handler), self.streaks.get(_ALL)):
            if streak and streak.outage_began is not None and now - streak.last_failure < FORGOTTEN_AFTER:
                return now - streak.outage_began if now - streak.outage_began < LONGEST_OUTAGE else None
        return None

    def requeue_delay(self, handler: Hashable) -> float:
        """Uncharged messages would otherwise come round every second for as long as the outage lasts."""
        return min((self.outage_age(handler) or 0) / 10, LONGEST_REQUEUE_DELAY)

    def failed(self, handler: Hashable, message: Message, cause: str) -> None:
        """A message has used up its retries, or its time."""
        self.cause, now = cause, self._clock.now()
        for who in (handler, _ALL):
            streak = self.streaks.get(who)
            if streak is None or now - streak.last_failure >= FORGOTTEN_AFTER:
                streak = self.streaks[who] = _Streak()
            streak.last_failure = now
            if streak.outage_began is None:
                streak.messages.add(hash(message.id or message.body))
                if len(streak.messages) >= FAILURES_TO_OPEN:
                    streak.outage_began = now
        if not self.is_open and self.streaks[_ALL].outage_began is not None:
            self._delay, self.next_probe = FIRST_PROBE_DELAY, now + FIRST_PROBE_DELAY
            log.error("%s: the breaker is open, and the backlog waits in the queue: %s", self._service, cause)
            self._set_open(True)

    def probe_failed(self) -> None:
        self._delay = min(self._delay * 2, LONGEST_PROBE_DELAY)
        self.next_probe = self._clock.now() + self._delay

    def found_nothing_to_probe(self) -> None:
        """Once the last probe should have come back, consume again; the next failure opens it at once."""
        if self.is_open and self._clock.now() > self.next_probe + self.requeue_delay(_ALL) + LONGEST_PROBE_DELAY:
            log.warning("%s: no message is left to probe with, so the worker consumes again", self._service)
            self._set_open(False)

    def succeeded(self, handler: Hashable) -> None:
        self.streaks.pop(handler, None)
        self.streaks.pop(_ALL, None)
        if self.is_open:
            log.warning("%s: a message succeeded, and the breaker is closed again", self._service)
            self._set_open(False)

    def _set_open(self, is_open: bool) -> None:
        self.is_open = is_open
        self._on_change()
