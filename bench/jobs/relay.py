"""For each message of a backlog, publish another, wait for its confirm, and only then ack."""

from bench.field import EVERYONE
from bench.results import against
from bench.task import Task
from bench.trials import Case, compare, drain


def run(lab):
    [results] = compare(lab, drain, (Case("consume, publish, confirm, ack", Task(relay=True), cost=2.5), EVERYONE))
    return [
        *results.values(),
        *against(results, "faststream", at_least=12),
        *against(results, "eventail", at_least=1.5),
        *against(results, "eventail", "cpu_us", at_most=0.5),
    ]
