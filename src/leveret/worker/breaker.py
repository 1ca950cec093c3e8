"""The circuit breaker: tells an outage downstream from a few bad messages."""

import logging
from collections.abc import Callable

from leveret.broker.message import Message
from leveret.clock import Clock

log = logging.getLogger("leveret")

FAILURES_TO_OPEN = 5
FIRST_PROBE_DELAY = 1
LONGEST_PROBE_DELAY = 10
LONGEST_OUTAGE = 24 * 3600


class Breaker:
    def __init__(self, service: str, clock: Clock, on_change: Callable[[], None]) -> None:
        self.is_open = False
        self.failed: set[int] = set()  # the different messages since the last success
        self.cause = ""
        self.next_probe = 0.0
        self.postponed = 0  # messages that ran and must run again: for a probe, that is a failure
        self._service = service
        self._clock = clock
        self._on_change = on_change
        self._opened_at = 0.0
        self._delay = 0.0

    @property
    def in_outage(self) -> bool:
        """Whether failures are the outage's fault, and cost their messages nothing."""
        return self.is_open and self._clock.now() - self._opened_at < LONGEST_OUTAGE

    def retries_used_up(self, message: Message, cause: str) -> None:
        self.cause = cause
        if self.is_open:
            return
        self.failed.add(hash(message.id or message.body))
        if len(self.failed) >= FAILURES_TO_OPEN:
            self.is_open, self._opened_at, self._delay = True, self._clock.now(), FIRST_PROBE_DELAY
            self.next_probe = self._opened_at + self._delay
            log.error("%s: the breaker is open, and the backlog waits in the queue: %s", self._service, cause)
            self._on_change()

    def probe_failed(self) -> None:
        self._delay = min(self._delay * 2, LONGEST_PROBE_DELAY)
        self.next_probe = self._clock.now() + self._delay

    def succeeded(self) -> None:
        self.failed.clear()
        if self.is_open:
            self.is_open = False
            log.warning("%s: a message succeeded, and the breaker is closed again", self._service)
            self._on_change()
