"""Workers' counts as Prometheus metrics. They are read when scraped, so a message pays almost nothing."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate

from leveret.integrations import require
from leveret.worker import Worker
from leveret.worker.stats import BUCKETS, Sample

require("telemetry", "prometheus_client")

from prometheus_client import generate_latest  # noqa: E402
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric  # noqa: E402

_COUNTERS = {
    "messages": ("Messages, by what became of them.", ["service", "handler", "outcome"]),
    "reconnects": ("Connections made after the first.", ["service"]),
    "unrouted": ("Events of handlers that no service subscribed to.", ["service"]),
}
_GAUGES = {
    "consuming": "Workers that are connected and taking messages.",
    "breaker_open": "Workers whose circuit breaker is open.",
    "in_flight": "Handlers that are running.",
    "unconfirmed": "Outputs and copies that the broker has yet to confirm.",
}


class Collector:
    """Register `Collector.of(worker)` with prometheus_client to add an embedded worker to an application's metrics."""

    def __init__(self, samples: Callable[[], Iterable[Sample]]) -> None:
        self._samples = samples

    @classmethod
    def of(cls, *workers: Worker) -> "Collector":
        for worker in workers:
            worker.samples()  # starts their timing
        return cls(lambda: [sample for worker in workers for sample in worker.samples()])

    def collect(self) -> Iterator[Metric]:
        sums: defaultdict[str, defaultdict[tuple[str, ...], float]] = defaultdict(lambda: defaultdict(float))
        for name, labels, value, _ in self._samples():
            sums[name][tuple(labels)] += value
        families: list[tuple[str, CounterMetricFamily | GaugeMetricFamily]] = [
            *(
                (name, CounterMetricFamily(f"leveret_{name}", text, labels=by))
                for name, (text, by) in _COUNTERS.items()
            ),
            *((name, GaugeMetricFamily(f"leveret_{name}", text, labels=["service"])) for name, text in _GAUGES.items()),
        ]
        for name, family in families:
            for labels, value in sums[name].items():
                family.add_metric(labels, value)
            yield family
        durations = HistogramMetricFamily(
            "leveret_handler_seconds", "Time in a handler, with its retries in place.", labels=["service", "handler"]
        )
        bounds = [*(str(float(bound)) for bound in BUCKETS), "+Inf"]
        for labels, seconds in sums["seconds"].items():
            counts = accumulate(sums["durations"][*labels, str(at)] for at in range(len(bounds)))
            durations.add_metric(labels, list(zip(bounds, counts, strict=True)), seconds)
        yield durations

    def page(self) -> str:
        return generate_latest(self).decode()
