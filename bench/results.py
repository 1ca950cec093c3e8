"""What jobs hand back, and the arithmetic on it."""

import math
import statistics
from dataclasses import dataclass, field, replace

FIGURES = ("rate", "cpu_us", "p50_ms", "p99_ms", "peak_mb", "added_mb", "seconds")


@dataclass(frozen=True)
class Result:
    """One contender's figures on one case. What was not measured stays None."""

    case: str
    contender: str = "leveret"
    rate: float | None = None  # messages a second
    cpu_us: float | None = None  # of the contender's processes, for each message
    p50_ms: float | None = None
    p99_ms: float | None = None
    peak_mb: float | None = None
    added_mb: float | None = None  # how much of the peak came after start-up
    seconds: float | None = None
    note: str = ""
    error: str = ""
    runs: list[dict] = field(default_factory=list)

    @property
    def figures(self):
        return {name: value for name in FIGURES if (value := getattr(self, name)) is not None}


@dataclass(frozen=True)
class Target:
    """A measured value against its bound. One that could not be measured is None, and is missed."""

    case: str
    what: str
    value: float | None
    at_least: float | None = None
    at_most: float | None = None
    unit: str = "x"

    def __post_init__(self):
        if (self.at_least is None) == (self.at_most is None):
            raise ValueError("a target has either at_least or at_most")

    @property
    def met(self):
        if self.value is None:
            return False
        return self.value >= self.at_least if self.at_most is None else self.value <= self.at_most


def median_of(runs):
    """Each figure's median over the runs of one contender. If any run failed, so does the whole."""
    for run in runs:
        if run.error:
            return run
    medians = {name: statistics.median(run.figures[name] for run in runs) for name in runs[0].figures}
    return replace(runs[0], **medians, runs=[run.figures for run in runs])


def ratio(ours, theirs, figure="rate"):
    mine, other = (result and getattr(result, figure) for result in (ours, theirs))
    return None if mine is None or not other else mine / other


def percentile(values, percent):
    """By nearest rank, so the answer is a value that occurred."""
    return sorted(values)[max(math.ceil(len(values) * percent / 100) - 1, 0)]


def against(results, peer, figure="rate", ours="leveret", **bound):
    """The target for Leveret's figure over a peer's, given one case's results by contender.

    It is a list, which is empty if either of the two was left out of the run.
    """
    if ours not in results or peer not in results:
        return []
    name = {"cpu_us": "CPU", "seconds": "time"}.get(figure, figure.removesuffix("_ms"))
    what = f"{name} against {peer}" if ours == "leveret" else f"{ours}: {name} against {peer}"
    return [Target(results[ours].case, what, ratio(results[ours], results[peer], figure), **bound)]


def leads(results):
    """Like `against`, for a rate ahead of the fastest peer's."""
    peers = [name for name in results if name != "leveret"]
    fastest = max(peers, key=lambda name: results[name].rate or 0, default=None)
    return [replace(each, what=f"{each.what}, the fastest peer") for each in against(results, fastest, at_least=1)]
