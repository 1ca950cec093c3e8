"""Ten times the backlog should take ten times as long, in the same memory."""

from bench.field import LEVERET
from bench.results import Target, ratio
from bench.trials import Case, compare, drain


def run(lab):
    count = lab.size(20_000, quick=1_000)
    cases = [Case(f"a backlog of {each:,}", count=each) for each in (count, count * 10)]
    small, large = (each.get("leveret") for each in compare(lab, drain, *((case, [LEVERET]) for case in cases)))
    if small is None:
        return []
    return [
        small,
        large,
        Target(large.case, f"time a message against {small.case}", ratio(small, large), at_most=1.2),
        Target(large.case, f"peak memory against {small.case}", ratio(large, small, "peak_mb"), at_most=1.1),
    ]
