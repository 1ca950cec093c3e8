import json
import logging
import signal

import pytest
from typer import Exit

import leveret.cli.demo
from leveret import Report, Service
from leveret.broker.memory.bus import Bus
from leveret.demo import Demo
from leveret.demo.books import Books, DeadEvent
from tests.support.waiting import until
from tests.tools import commands
from tests.tools.commands import declared, ended, started


async def test_it_balances_on_the_embedded_bus_whatever_leveret_url_says(proxy):
    code, out, err = await commands.leveret("demo", LEVERET_URL=proxy.url)

    assert (code, err) == (0, "")
    assert proxy.accepted == 0
    assert "billing   207 published = 201 handled + 3 dropped + 3 dead" in out
    assert "reporting 207 published = 204 handled + 0 dropped + 3 dead" in out
    for told in ("retried  vm.created", "requeued usage.reported", "undecodable", "ZeroDivisionError"):
        assert told in out
    assert "\x1b" not in out


async def test_on_rabbitmq_it_reaches_no_real_service_and_leaves_nothing(vhost):
    channel = vhost.channel()
    channel.exchange_declare("events", "topic", durable=True)
    channel.queue_declare("billing.events", durable=True)
    channel.queue_bind("billing.events", "events", "#")

    code, out, _ = await commands.leveret("demo", "--url", vhost.url, "--json")

    billing, reporting = map(json.loads, out.splitlines())
    assert code == 0
    assert [billing[name] for name in ("published", "handled", "dropped", "dead")] == [207, 201, 3, 3]
    assert sorted(each["reason"] for each in billing["dead_letters"]) == ["invalid", "rejected", "undecodable"]
    assert sorted(each["reason"] for each in reporting["dead_letters"]) == ["invalid", "undecodable", "unexpected"]
    assert declared(vhost) == ["billing.events", "events"]
    assert vhost.depth("billing.events") == 0


@pytest.mark.parametrize(("sign", "number"), [(".dead", signal.SIGTERM), (".delay.", signal.SIGINT)])
async def test_an_interrupted_demo_leaves_nothing(vhost, sign, number):
    async with started("demo", "--url", vhost.url) as process:
        await until(lambda: any(sign in name for name in vhost.queues()))
        process.send_signal(number)
        code, _, err = await ended(process)

    assert code == 128 + number
    assert "Traceback" not in err
    assert declared(vhost) == []


async def test_an_absent_broker_is_one_line(proxy):
    proxy.refuse()
    code, _, err = await commands.leveret("demo", "--url", proxy.url)
    assert (code, len(err.splitlines())) == (1, 1)


def test_a_bus_that_loses_dead_letters_fails_the_check(monkeypatch, capsys):
    enqueue, play = Bus._enqueue, Demo.play

    def lossy(bus, queue, message, at):
        return queue.name.endswith("billing.dead") or enqueue(bus, queue, message, at)

    monkeypatch.setattr(Bus, "_enqueue", lossy)
    monkeypatch.setattr(Demo, "play", lambda demo, on_progress: play(demo, on_progress, pace=0))
    monkeypatch.setattr(logging.getLogger("leveret"), "handlers", [])

    with pytest.raises(Exit) as exit:
        leveret.cli.demo.demo()

    out, err = capsys.readouterr()
    assert exit.value.exit_code == 1
    assert "207 published != 201 handled + 3 dropped + 0 dead (3 missing)" in out
    assert "The books balance" not in out
    assert "do not balance" in err


def test_a_lost_event_and_a_doubled_one_do_not_cancel_out():
    books = Books(Service("billing"))
    books.published |= {"a", "b"}
    books.reports.append(Report("billing", "handled", "vm.created", "a"))
    books.dead.append(DeadEvent("a", "vm.created", "rejected", ""))
    assert books.faults() == ["1 missing", "1 counted twice"]
