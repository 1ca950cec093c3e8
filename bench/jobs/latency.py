"""From a plain publisher's call to the start of the handler, on a queue that is kept nearly empty."""

from functools import partial

from bench.field import ON_EVENTS
from bench.results import against
from bench.trials import Case, compare, trickle

RATE = 500


def run(lab):
    [results] = compare(lab, partial(trickle, rate=RATE), (Case(f"latency at {RATE} messages a second"), ON_EVENTS))
    return [
        *results.values(),
        *against(results, "faststream", "p50_ms", at_most=1),
        *against(results, "faststream", "p99_ms", at_most=1),
    ]
