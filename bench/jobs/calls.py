"""Send a command through a quorum queue, and wait for its result."""

from dataclasses import replace

from bench.field import FASTSTREAM, LEVERET
from bench.results import against
from bench.task import Task
from bench.trials import Case, call, compare

CONTENDERS = (
    LEVERET,
    replace(FASTSTREAM, note="request() runs one call at a time; replies are transient"),
    replace(FASTSTREAM, name="faststream, reply queue", role="call_with_reply_queue", note="replies are transient"),
)


def run(lab):
    many, single = compare(
        lab,
        call,
        (Case("calls, 100 in flight", Task(role="call", in_flight=100)), CONTENDERS),
        (Case("calls, one at a time", Task(role="call", in_flight=1)), CONTENDERS),
    )
    return [
        *many.values(),
        *against(many, "faststream", at_least=4),
        *single.values(),
        *against(single, "faststream", "p50_ms", at_most=1),
    ]
