"""What a worker counts, by the key that each handler was registered with, so that labels stay few."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple, get_args

from leveret.handlers import Handler
from leveret.worker.definition import OutcomeName

BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60, 600)


class Sample(NamedTuple):
    """Samples with the same name and labels add up across workers."""

    name: str
    labels: tuple[str, ...]
    value: float
    cumulative: bool = True  # so that it outlives its worker


class Tally:
    __slots__ = ("durations", "outcomes", "seconds")

    def __init__(self) -> None:
        self.outcomes: dict[OutcomeName, int] = dict.fromkeys(get_args(OutcomeName), 0)
        self.durations = [0] * (len(BUCKETS) + 1)
        self.seconds = 0.0

    def took(self, seconds: float) -> None:
        self.durations[bisect_left(BUCKETS, seconds)] += 1
        self.seconds += seconds


class Stats:
    def __init__(self, handlers: Iterable[tuple[str, Handler]]) -> None:
        self._keys: dict[Handler | None, str] = {handler: key for key, handler in handlers} | {None: "(none)"}
        self.timed = False  # durations cost a little, so they wait until someone wants them
        self.tallies: dict[Handler | None, Tally] = {each: Tally() for each in self._keys}

    def total(self) -> Counter[OutcomeName]:
        return sum((Counter(tally.outcomes) for tally in self.tallies.values()), Counter())

    def samples(self, service: str) -> Iterator[Sample]:
        for handler, tally in self.tallies.items():
            labels = (service, self._keys[handler])
            yield from (Sample("messages", (*labels, outcome), count) for outcome, count in tally.outcomes.items())
            if handler:
                yield Sample("seconds", labels, tally.seconds)
                yield from (Sample("durations", (*labels, str(at)), count) for at, count in enumerate(tally.durations))
