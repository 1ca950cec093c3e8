import os
import re
import signal
from pathlib import Path

from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families

from leveret import Client, Policy, Service
from leveret.integrations.prometheus import Collector
from tests.support.ports import reserved_port
from tests.support.process import Leveret, lines, probe
from tests.support.waiting import until, wait_until

APP = """
    import os
    from leveret import Service

    billing = Service("billing")

    @billing.event("usage.*")
    async def charge(number: int):
        with open("pids", "a") as ledger:
            print(os.getpid(), file=ledger)
"""


def test_metrics_add_up_across_processes_and_outlive_them(vhost, proxy, tmp_path):
    def read(name, **labels):
        status, page = probe(port, "/metrics")
        samples = [each for family in text_string_to_metric_families(page * (status == 200)) for each in family.samples]
        return [each.value for each in samples if each.name == name and labels.items() <= each.labels.items()]

    with reserved_port() as port:
        options = ("--workers", "2", "--http", f"127.0.0.1:{port}")
        with Leveret(tmp_path, "run", "app:billing", *options, url=proxy.url, app=APP) as run:
            wait_until(lambda: read("leveret_consuming") == [2], timeout=40)
            for number in range(20):
                vhost.publish("events", f"usage.{number}", b"1" if number else b"{")
            wait_until(lambda: read("leveret_messages_total", handler="usage.*", outcome="handled") == [19])
            wait_until(lambda: read("leveret_messages_total", handler="usage.*", outcome="dead") == [1])
            proxy.cut()
            wait_until(lambda: read("leveret_reconnects_total") == [4])

            first, _ = set(lines(tmp_path / "pids"))
            os.kill(int(first), signal.SIGKILL)
            run.says("is consuming", times=3)
            vhost.publish("events", "usage.last", b"1")
            wait_until(lambda: read("leveret_messages_total", outcome="handled") == [20, 0])
            wait_until(lambda: read("leveret_consuming") == [2])
            assert read("leveret_handler_seconds_count") == read("leveret_handler_seconds_bucket", le="600.0") == [20]
            rules = (Path(__file__).parents[2] / "deploy/alerts.yml").read_text()
            assert all(read(name) for name in set(re.findall(r"leveret_\w+", rules)))


async def test_an_embedded_worker_joins_an_applications_registry(memory_url):
    service, registry = Service("billing", policy=Policy(retry_delays=())), CollectorRegistry()

    @service.event("Usage")
    async def charge(number: int):
        raise ConnectionError

    async with service.running(memory_url) as worker, Client(memory_url) as bus:
        registry.register(Collector.of(worker))
        assert registry.get_sample_value("leveret_breaker_open", {"service": "billing"}) == 0
        await bus.publish_many(range(5), "Usage")
        await until(lambda: registry.get_sample_value("leveret_breaker_open", {"service": "billing"}) == 1)
        assert registry.get_sample_value("leveret_consuming", {"service": "billing"}) == 0
