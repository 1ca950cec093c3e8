import json
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx

from tests.support.ports import LOOPBACK, reserved_port
from tests.support.postgres import Postgres
from tests.support.tether import TetheredProcess
from tests.support.waiting import wait_until

EXAMPLE = Path(__file__).parents[2] / "examples/billing"
ACCOUNTS = ["acme", "bolt", "core"]
DAYS = 8


def test_invoices_are_exact_through_an_outage_a_killed_api_and_a_repeat(vhost, proxy, tmp_path, monkeypatch):
    with ExitStack() as stack:
        postgres, port = stack.enter_context(Postgres()), stack.enter_context(reserved_port())
        http = stack.enter_context(
            httpx.Client(base_url=f"http://{LOOPBACK}:{port}/accounts", trust_env=False, timeout=30)
        )
        monkeypatch.setenv("LEVERET_DATABASE_URL", postgres.url.replace("postgresql:", "postgresql+asyncpg:"))

        def start(url, *command):
            monkeypatch.setenv("LEVERET_URL", url)
            process = TetheredProcess([sys.executable, "-m", *command], tmp_path / f"{command[0]}.log", cwd=EXAMPLE)
            stack.callback(process.stop)
            return process

        def totals():
            with suppress(httpx.TransportError):
                return [http.get(f"/{account}/invoice").json()["total_cents"] for account in ACCOUNTS]

        subprocess.run([sys.executable, "database.py"], cwd=EXAMPLE, check=True, timeout=60)
        proxy.refuse()
        serve = "uvicorn", "api:app", "--host", LOOPBACK, "--port", port
        api, billing = start(proxy.url, *serve), start(vhost.url, "leveret", "run", "billing:billing")
        wait_until(lambda: totals() and "is consuming" in billing.output(), 60)
        vhost.channel().queue_declare("lines", durable=True)
        vhost.channel().queue_bind("lines", "events", "InvoiceLineAdded")

        charges = []
        for day in range(1, DAYS + 1):
            plan, price = [("basic", 10), ("pro", 7)][day % 2]
            charges.append(day * price)
            for account in ACCOUNTS:
                http.put(f"/{account}", json={"plan": plan}).raise_for_status()
                http.put(f"/{account}/usage/day-{day}", json={"units": day}).raise_for_status()
        again = [("acme", 1), ("acme", 2), ("acme", 0), ("nobody", 1)]
        answers = [http.put(f"/{account}/usage/day-1", json={"units": units}) for account, units in again]
        assert [each.status_code for each in answers] == [202, 409, 422, 404]
        assert totals() == [0, 0, 0]

        api.stop()
        start(vhost.url, *serve)
        wait_until(lambda: totals() == [sum(charges)] * 3, 60)
        vhost.publish("events", "UsageRecorded", b'{"account": "acme", "units": 1}', message_id="acme/day-1")
        wait_until(lambda: "is skipped" in billing.output() and vhost.depth("lines") >= 3 * DAYS)
        assert totals() == [sum(charges)] * 3
        lines = [json.loads(body) for *_, body in vhost.drain("lines")]
        for account in ACCOUNTS:
            assert [line["cents"] for line in lines if line["account"] == account] == charges
