"""The demo's accounts. Each figure has a source of its own, so that a lost or doubled message shows."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from leveret import envelope, keys
from leveret.broker.message import Message
from leveret.service import Service
from leveret.worker.definition import OutcomeName, Report


@dataclass(frozen=True)
class DeadEvent:
    id: str | None
    key: str
    reason: str
    error: str

    @classmethod
    def read(cls, message: Message) -> Self:
        key, reason, kind, text = (
            envelope.text_header(message, name) or ""
            for name in (envelope.KEY, envelope.REASON, envelope.ERROR_TYPE, envelope.ERROR)
        )
        return cls(message.id, key, reason, f"{kind.rpartition('.')[2]}: {text}" if reason == "unexpected" else text)


class Books:
    """One service's. The publisher says what was published, the worker what it handled or dropped,
    and the dead-letter queue what is dead.
    """

    def __init__(self, service: Service) -> None:
        self.service = service
        self.name = service.name.rpartition(".")[2]
        self.published: set[str | None] = set()
        self.reports: list[Report] = []
        self.dead: list[DeadEvent] = []
        service.on_outcome(self.reports.append)

    def note_published(self, key: str, id: str) -> None:
        if any(keys.matches(binding.key, key) for binding in self.service.definition.bindings["events"]):
            self.published.add(id)

    @property
    def counts(self) -> Counter[OutcomeName]:
        return Counter(report.outcome for report in self.reports)

    @property
    def waiting(self) -> int:
        """How many events the worker has not finished with."""
        return len(self.published.difference(self._reported("handled", "dropped", "dead")))

    def faults(self) -> list[str]:
        """What keeps the books from balancing. They go by id, so that two faults cannot cancel out."""
        ends = Counter([*self._reported("handled", "dropped"), *(letter.id for letter in self.dead)])
        found = {
            "missing": len(self.published - ends.keys()),
            "counted twice": sum(times > 1 for times in ends.values()),
            "never published": len(ends.keys() - self.published),
        }
        return [f"{number} {fault}" for fault, number in found.items() if number]

    def _reported(self, *outcomes: OutcomeName) -> Iterable[str | None]:
        return (report.id for report in self.reports if report.outcome in outcomes)
