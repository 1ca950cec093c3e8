"""`leveret migrate`, as a process."""

import json

import pytest

from tests.migration import tool
from tests.migration.support import bindings_of, fill, leftovers, old_queue

pytestmark = pytest.mark.broker


def test_it_shows_the_plan_asks_and_reports(site):
    old_queue(site, "or\x1bders", max_priority=3)
    fill(site, 7, "or\x1bders")

    dry = tool.run(site.url, "or*", "--dry-run")
    assert dry.returncode == 0 and "\x1b" not in dry.stdout
    for expected in (
        "7 ready",
        "'shop' (topic), key 'order.#'",
        "unsupported: argument x-max-priority",
        "Order is not",
    ):
        assert expected in dry.stdout
    assert "by name cannot be protected" in dry.stdout and "must declare it as a durable quorum" in dry.stdout
    unasked = tool.run(site.url, "or*")
    assert unasked.returncode == 2 and "--yes" in unasked.stderr
    assert site.queues() == ["or\x1bders"] and not leftovers(site)

    done = tool.run(site.url, "or*", "new.{name}", "--yes", quiet=0.2)
    assert done.returncode == 0 and "is done: 7 moved, 0 remaining, 1 binding(s)" in done.stdout
    assert "\x1b" not in done.stdout + done.stderr
    again = tool.run(site.url, "or\x1bders", "new.or\x1bders")
    assert again.returncode == 0 and "nothing to do" in again.stdout


def test_over_amqp_alone_it_exits_1_and_says_what_remains(site):
    old_queue(site)
    site.channel().queue_bind("orders", "amq.headers", "", {"kind": 1})
    url = site.add_user(password="s3cret")

    blocked = tool.run(url, "orders", "new", "--yes", "--json")
    assert blocked.returncode == 1 and "--binding" in json.loads(blocked.stdout)["blockers"][0]
    headers = '{"exchange": "amq.headers", "arguments": {"kind": 1}}'
    kept = tool.run(url, "orders", "new", "--binding", "shop:order.#", "--binding", headers, "--yes", "--json")
    assert kept.returncode == 1 and "--delete-unverified" in json.loads(kept.stdout)["to_do"][0]
    assert (bindings_of(site, "orders"), bindings_of(site, "new")) == ([], [("amq.headers", ""), ("shop", "order.#")])
    assert "s3cret" not in blocked.stdout + blocked.stderr + kept.stdout + kept.stderr


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["q", "--binding", '{"exchang": "x"}'], "should be like"),
        (["q", "--via-dead-letters"], "add --service"),
        (["q" * 216], "215"),
    ],
)
def test_misuse_exits_2(arguments, says):
    result = tool.run("memory://", *arguments)
    assert result.returncode == 2 and says in result.stderr and "Traceback" not in result.stderr
