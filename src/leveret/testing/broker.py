"""The embedded bus on a virtual clock, with a record of what was published."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from leveret import envelope
from leveret.broker.interface import Connection
from leveret.broker.memory import MemoryBroker, MemoryConnection
from leveret.broker.memory.bus import Bus
from leveret.broker.message import Message
from leveret.sending.composer import new_id
from leveret.testing.clock import VirtualClock
from leveret.topology import ExchangeNames

if TYPE_CHECKING:
    from leveret.integrations.sql import Relay


class RecordingBus(Bus):
    clock: VirtualClock

    def __init__(self, clock: VirtualClock) -> None:
        super().__init__(clock)
        self.messages: list[Message] = []
        self.duplicates = False
        self._unrecorded: set[str] = set()
        self._duplicated: set[tuple[str | None, str]] = set()
        self.leave_out_plumbing(ExchangeNames())

    def leave_out_plumbing(self, names: ExchangeNames) -> None:
        self._unrecorded |= {names.watch, names.logs, names.dead_letters}

    def publish(self, message: Message, at: float | None = None) -> tuple[bool, bool]:
        self.clock.stir()
        answer = super().publish(message, at)
        is_copy = envelope.KEY in message.entries  # a requeued message, for one
        if not is_copy and message.exchange not in self._unrecorded:
            self.messages.append(message)
            # Once for each id: a duplicate's outputs repeat theirs, and would double again at every service.
            if self.duplicates and (identity := (message.id, message.key)) not in self._duplicated:
                self._duplicated.add(identity)
                super().publish(message, at)
        return answer


class VirtualBroker(MemoryBroker):
    clock: VirtualClock
    bus: RecordingBus

    def __init__(self) -> None:
        super().__init__(f"memory://test-{new_id()}", VirtualClock())
        self.bus = RecordingBus(self.clock)
        self.relays: set[Relay] = set()  # each adds itself while it runs
        self._connections: set[MemoryConnection] = set()

    @contextmanager
    def reachable(self) -> Iterator[None]:
        """Let clients find this broker by its address."""
        is_first = self.address not in self._by_url
        self._by_url[self.address] = self
        try:
            yield
        finally:
            if is_first:
                del self._by_url[self.address]

    async def connect(self, name: str) -> Connection:
        connection = MemoryConnection(self.bus)
        with self.bus.lock:
            self._connections = {each for each in self._connections if not each.closed.done()} | {connection}
        return connection

    def backlog(self, queues: set[str]) -> Counter[str]:
        """How many messages each of these queues has, with those that workers hold."""
        with self.bus.lock:
            counts = Counter({name: len(self.bus.queues[name].ready) for name in queues & self.bus.queues.keys()})
            for connection in self._connections:
                for channel in connection.channels:
                    counts.update(name for name in channel.unsettled if name in queues)
        return +counts
