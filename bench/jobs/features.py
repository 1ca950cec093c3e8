"""What each optional part costs, beside the plain handler of the same run."""

from bench.backlog import Backlog
from bench.field import LEVERET
from bench.results import Target, ratio
from bench.task import Task, order
from bench.trials import Case, compare, drain

THOUSAND_VALUES = Backlog(tuple(order(id=1_000_000 + number) for number in range(1000)))
LEAST_KEPT = {"ordering": 0.7, "metrics": 0.8}
COSTS = {"ordering": 1, "metrics": 1, "batches": 1, "rate limit": 1, "tracing": 10}


def run(lab):
    cases = [Case("a plain handler", backlog=THOUSAND_VALUES)]
    cases += [Case(f"with {name}", Task(feature=name), THOUSAND_VALUES, cost) for name, cost in COSTS.items()]
    plain, *others = (each.get("leveret") for each in compare(lab, drain, *((case, [LEVERET]) for case in cases)))
    if plain is None:
        return []
    findings = [plain]
    for name, result in zip(COSTS, others, strict=True):
        findings.append(result)
        if name in LEAST_KEPT:
            kept = ratio(result, plain)
            findings.append(Target(result.case, "rate against a plain handler", kept, at_least=LEAST_KEPT[name]))
    return findings
