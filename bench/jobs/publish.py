"""Publish persistent messages to a quorum queue, and count those that are confirmed."""

from dataclasses import replace

from bench.field import AIO_PIKA, CELERY, DRAMATIQ, FASTSTREAM, LEVERET, PIKA, RABBITKIT
from bench.results import against
from bench.task import Task
from bench.trials import Case, compare, publish
from leveret.limits import UNCONFIRMED_MESSAGES

WINDOW = f"up to {UNCONFIRMED_MESSAGES:,} in flight"
OURS = (
    LEVERET,
    replace(LEVERET, name="leveret publish_many", role="publish_many", note=WINDOW),
    replace(LEVERET, name="leveret sync publish_many", role="publish_many_sync", note=WINDOW),
)
PEERS = (
    *(replace(each, note="") for each in (FASTSTREAM, RABBITKIT, AIO_PIKA, PIKA)),
    *(replace(each, note="blocks on each confirm, so 1 in flight") for each in (DRAMATIQ, CELERY)),
)


def run(lab):
    [results] = compare(lab, publish, (Case("publish, 500 in flight", Task(role="publish")), OURS + PEERS))
    targets = [target for each in OURS for target in against(results, "faststream", ours=each.name, at_least=6)]
    return [*results.values(), *targets]
