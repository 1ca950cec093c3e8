"""Consume large JSON bodies, with a prefetch that suits their size."""

from bench.backlog import Backlog
from bench.field import EVERYONE
from bench.results import Target, leads
from bench.task import Task, order
from bench.trials import Case, compare, drain

# The size in words and bytes, the prefetch, and the backlog in full and quick runs.
SIZES = (("10 KB", 10_000, 500, 5_000, 600), ("1 MB", 1_000_000, 16, 64, 20), ("15 MB", 15_000_000, 4, 8, 4))


def run(lab):
    findings = []
    for words, size, prefetch, full, quick in SIZES:
        name = f"bodies of {words}, prefetch {prefetch}"
        case = Case(name, Task(prefetch=prefetch), Backlog((order(size),)), count=lab.size(full, quick))
        [results] = compare(lab, drain, (case, EVERYONE))
        findings += [*results.values(), *leads(results)]
        if ours := results.get("leveret"):
            share = None if ours.error else ours.added_mb * 1e6 / (size * prefetch)
            findings.append(Target(name, "added memory against the bodies in flight", share, at_most=3))
    return findings
