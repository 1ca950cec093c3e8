"""The checker: holds the confirmed ids against what came out."""

from collections import Counter
from dataclasses import dataclass


@dataclass
class Verdict:
    broker: str
    seconds: float
    faults: Counter
    wanted: int
    confirmed: set[str]
    copies: Counter  # of each id, in the ledger
    requeued: set[str]
    dead: list[tuple[str, str]]  # each dead letter's id and reason
    troubles: list[str]  # stalls, tracebacks, and processes that ended by themselves

    @property
    def lost(self):
        return sorted(self.confirmed - self.copies.keys() - {id for id, _ in self.dead})

    @property
    def duplicates(self):
        return self.copies.total() - len(self.copies)

    @property
    def failures(self):
        failures = list(self.troubles)
        if lost := self.lost:
            failures.append(f"{len(lost):,} confirmed ids never came out, such as {', '.join(lost[:5])}")
        if self.dead:
            failures.append(f"{len(self.dead):,} healthy messages are dead letters, such as {self.dead[:5]}")
        if len(self.confirmed) != self.wanted:
            failures.append(f"{len(self.confirmed):,} of {self.wanted:,} publishes were confirmed")
        return failures

    def __str__(self):
        kinds = ", ".join(f"{count} {kind}" for kind, count in self.faults.most_common())
        rows = {
            "broker": f"RabbitMQ {self.broker}, 3 nodes",
            "time": f"{self.seconds:.0f} s",
            "faults": f"{self.faults.total()} ({kinds})",
            "confirmed": f"{len(self.confirmed):,}",
            "requeued": f"{len(self.requeued):,}",
            "lost": f"{len(self.lost):,}",
            "healthy dead": f"{len(self.dead):,}",
            "duplicates": f"{self.duplicates:,}",
        }
        outcome = [f"FAILED: {failure}" for failure in self.failures] or ["PASSED"]
        return "\n".join([*(f"{name:<14}{value}" for name, value in rows.items()), *outcome])
