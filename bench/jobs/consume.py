"""Drain a backlog of 250-byte JSON messages from a quorum queue."""

from dataclasses import replace

from bench.field import CELERY, DRAMATIQ, EVENTAIL, FASTSTREAM, LEVERET, ON_EVENTS, RABBITKIT
from bench.results import against, leads
from bench.task import Task
from bench.trials import Case, compare, drain


def run(lab):
    early_acks = replace(CELERY, note=f"{CELERY.note}; acks before the task runs")
    on_async, on_def, on_defaults = compare(
        lab,
        drain,
        (Case("consume, async handler"), ON_EVENTS),
        (Case("consume, plain def handler", Task(handler="def"), cost=1.5), (LEVERET, FASTSTREAM, DRAMATIQ, CELERY)),
        (
            Case("consume, default settings", Task(tuned=False, model="pydantic"), cost=2),
            (LEVERET, FASTSTREAM, replace(EVENTAIL, pace=10_000), RABBITKIT, DRAMATIQ, early_acks),
        ),
    )
    return [
        *on_async.values(),
        *against(on_async, "faststream", at_least=13),
        *against(on_async, "eventail", at_least=1.7),
        *against(on_async, "eventail", "cpu_us", at_most=0.5),
        *on_def.values(),
        *against(on_def, "faststream", at_least=5),
        *on_defaults.values(),
        *leads(on_defaults),
    ]
