"""What a test can assert on, and how a harness fails a test."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, overload

from leveret import envelope, keys
from leveret.broker import properties
from leveret.broker.message import Message
from leveret.codec import Decoder
from leveret.errors import UsageError, text_of
from leveret.testing.broker import VirtualBroker
from leveret.worker.definition import OutcomeName, Report

T = TypeVar("T")

SENDER = "leveret-test"  # the `app_id` of what the test itself sends
LISTED = 20


class DeadLettered(AssertionError):
    """Messages became dead letters. The cause is the first one's error, with the handler's own traceback."""

    def __init__(self, reports: Sequence[Report]) -> None:
        super().__init__(
            f"{len(reports)} message(s) became dead letters; pass allow_dead=True if the test expects that\n"
            + listed(reports)
        )
        self.reports = list(reports)


class NotIdle(AssertionError):
    """The services did not finish their work. The text says what is left, and the cause is the latest error."""


@dataclass(frozen=True)
class Published:
    """An event, a command or a result."""

    key: str
    exchange: str
    id: str | None
    sender: str | None
    headers: dict[str, Any]
    body: bytes
    _message: Message = field(repr=False, compare=False)

    @property
    def payload(self) -> Any:
        """The body as dicts and lists."""
        return envelope.read_payload(self._message, Decoder(Any))


class Records:
    """Each list is in the order in which things happened."""

    def __init__(self, broker: VirtualBroker, reports: list[Report]) -> None:
        self._broker = broker
        self._reports = reports

    @property
    def url(self) -> str:
        """For the application's own `Client` or `SyncClient`."""
        return self._broker.address

    @property
    def elapsed(self) -> float:
        """Virtual seconds since the start, to the millisecond."""
        return round(self._broker.clock.now() - self._broker.clock.started, 3)

    @property
    def outcomes(self) -> list[Report]:
        """Every outcome of every service."""
        return list(self._reports)

    @property
    def handled(self) -> list[Report]:
        return self._with("handled")

    @property
    def retried(self) -> list[Report]:
        return self._with("retried")

    @property
    def requeued(self) -> list[Report]:
        return self._with("requeued")

    @property
    def dropped(self) -> list[Report]:
        return self._with("dropped")

    @property
    def dead(self) -> list[Report]:
        return self._with("dead")

    def messages(self, pattern: str = "#") -> list[Published]:
        """What the services and the application's clients have sent, but not what the test has."""
        return [
            Published(each.key, each.exchange, each.id, sender, each.headers, each.body, each)
            for each in list(self._broker.bus.messages)
            if keys.matches(pattern, each.key) and (sender := each.text(properties.APP_ID)) != SENDER
        ]

    @overload
    def published(self, what: type[T], key: str | None = None) -> list[T]: ...

    @overload
    def published(self, what: str) -> list[Any]: ...

    def published(self, what: Any, key: str | None = None) -> list[Any]:
        """The payloads of `messages`: those of a type, or those of a key or pattern, as dicts and lists."""
        payload_type, key = (Any, what) if isinstance(what, str) else (what, key or keys.key_of(what))
        if key is None:
            raise UsageError(f"{what!r} has no key of its own: write published({what!r}, key='...')")
        decoder = Decoder(payload_type)
        return [envelope.read_payload(each._message, decoder) for each in self.messages(key)]

    def _with(self, outcome: OutcomeName) -> list[Report]:
        return [report for report in self._reports if report.outcome == outcome]


def from_handler(error: BaseException | None) -> BaseException | None:
    """The error, with its traceback cut to start in the user's code."""
    while error and (top := error.__traceback__) and top.tb_frame.f_globals.get("__name__", "").startswith("leveret."):
        error.__traceback__ = top.tb_next
    return error


def listed(reports: Sequence[Report]) -> str:
    lines = [f"  ({len(reports) - LISTED} earlier ones are left out)"] if len(reports) > LISTED else []
    for report in reports[-LISTED:]:
        reason = f" ({report.reason})" if report.reason else ""
        error = f": {type(report.error).__name__}: {text_of(report.error)}" if report.error else ""
        lines.append(f"  {report.service}: {report.key!r} (id {report.id}) {report.outcome}{reason}{error}")
    return "\n".join(lines)
