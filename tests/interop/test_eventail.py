"""Leveret and the real eventail package on one bus."""

import asyncio
import json
import logging
import signal
import threading
from dataclasses import dataclass
from unittest import mock

import pytest
from eventail.async_service.pika import Service as EventailService
from eventail.gelf import GELF
from eventail.log_criticity import WARNING

from leveret import Binding, BusLogHandler, Client, CommandError, Context, Service
from leveret.ops.watch import Watcher, log_patterns
from tests.support.waiting import until, wait_until
from tests.tools.commands import leveret


@dataclass
class Usage:
    vm: str
    hours: int


class Legacy(EventailService):
    """Runs in a thread of its own, and notes what it gets."""

    def __init__(self, url):
        with mock.patch.object(signal, "signal"):  # it would take the test run's signals
            super().__init__([url], ["InvoiceLine"], ["legacy.Price", "legacy.Answer"], "legacy")
        self.is_ready = False
        self.events = []
        self.results = {}

    def do(self, method, *arguments):
        self._connection.ioloop.add_callback_threadsafe(lambda: method(*arguments))

    def on_ready(self):
        self.is_ready = True

    def on_InvoiceLine(self, payload, conversation_id, meta):
        self.events.append((payload, conversation_id))

    def on_Price(self, payload, conversation_id, reply_to, correlation_id, meta):
        if payload["hours"] < 0:
            self.return_error(reply_to, {"reason": "negative hours"}, conversation_id, correlation_id)
        else:
            self.return_success(reply_to, {"cents": payload["hours"] * 2}, conversation_id, correlation_id)

    def on_Answer(self, payload, conversation_id, status, correlation_id, meta):
        self.results[correlation_id] = (status, payload, conversation_id)


@pytest.fixture(params=["json", "cbor"])
def format(request):
    return request.param


@pytest.fixture
def legacy(vhost, format):
    service = Legacy(vhost.url)
    if format == "json":
        service.use_json()
    thread = threading.Thread(target=service.run, daemon=True)
    thread.start()
    wait_until(lambda: service.is_ready and vhost.consumers("legacy.commands"))
    yield service
    service.do(service.stop)
    thread.join(20)
    assert not thread.is_alive()


async def test_events_go_both_ways_in_one_conversation(vhost, legacy, format):
    billing = Service("billing", format=format)

    @billing.event()
    async def bill(usage: Usage, ctx: Context) -> None:
        ctx.publish({"vm": usage.vm, "cents": usage.hours * 2}, "InvoiceLine")

    async with billing.running(vhost.url):
        legacy.do(legacy.publish_event, "Usage", {"vm": "é", "hours": 3}, "talk")
        await until(lambda: legacy.events)
    assert legacy.events == [({"vm": "é", "cents": 6}, "talk")]


async def test_eventail_calls_leveret(vhost, legacy):
    billing = Service("billing")

    @billing.command("Quote")
    async def quote(usage: Usage) -> dict:
        if usage.hours < 0:
            raise CommandError("negative hours", type="BadUsage")
        return {"cents": usage.hours * 2}

    async with billing.running(vhost.url):
        for name, hours in {"good": 3, "refused": -1, "invalid": "three"}.items():
            legacy.do(legacy.send_command, "billing.Quote", {"vm": "a", "hours": hours}, "talk", "legacy.Answer", name)
        await until(lambda: len(legacy.results) == 3)

    assert legacy.results["good"] == ("success", {"cents": 6}, "talk")
    assert legacy.results["refused"] == ("error", {"type": "BadUsage", "message": "negative hours"}, "talk")
    status, error, _ = legacy.results["invalid"]
    assert status == "error"
    assert "hours" in error["message"]


async def test_leveret_calls_eventail(vhost, legacy, format):
    billing, answers = Service("billing", format=format), []

    @billing.event()
    async def ask(usage: Usage, ctx: Context) -> None:
        ctx.send("legacy.Price", usage, reply_to="Priced")

    @billing.result("Priced")
    async def priced(answer: dict | CommandError) -> None:
        answers.append(answer)

    async with billing.running(vhost.url), Client(vhost.url, format=format) as client:
        assert await client.call("legacy.Price", Usage("a", 3)) == {"cents": 6}
        with pytest.raises(CommandError, match="negative hours"):
            await client.call("legacy.Price", Usage("a", -1))
        for count, hours in enumerate((4, -1), 1):
            await client.publish(Usage("a", hours))
            await until(lambda count=count: len(answers) == count)

    assert answers[0] == {"cents": 8}
    assert isinstance(answers[1], CommandError)


@pytest.mark.parametrize("format", ["cbor"])
async def test_the_command_line_shows_a_cbor_result_as_json(vhost, legacy):
    called = await leveret("call", "legacy.Price", "-", "--json", "--url", vhost.url, input=b'{"hours": 3}')
    assert called == (0, '{"cents":6}\n', "")


@pytest.mark.parametrize("format", ["cbor"])  # logs are JSON either way
async def test_leveret_reads_eventails_logs(vhost, legacy):
    bindings = [Binding("logs", each) for each in log_patterns(["legacy"], "warning")]
    async with Watcher(vhost.url, bindings, conversation="talk") as watcher:
        legacy.do(legacy.log, WARNING, "another", "", "other talk")
        legacy.do(legacy.log, WARNING, "disk is low", "3% left", "talk")
        [seen] = await asyncio.wait_for(anext(aiter(watcher)), 20)
    assert seen.message.key == "legacy.WARNING"
    assert (seen.gelf()["short_message"], seen.gelf()["full_message"]) == ("disk is low", "3% left")


@pytest.mark.parametrize("format", ["cbor"])
def test_leverets_logs_have_the_key_and_fields_of_eventails(vhost, legacy):
    """The package has no reader of logs, so its own record is the measure."""
    channel = vhost.channel()
    channel.queue_declare("graylog", durable=True)
    channel.queue_bind("graylog", "logs", "*.WARNING")
    theirs = GELF(legacy, WARNING, "disk is low", conversation_id="talk")

    handler = BusLogHandler("legacy", vhost.url)
    handler.handle(
        logging.makeLogRecord({"name": "app", "levelno": 30, "msg": "disk is low", "conversation_id": "talk"})
    )
    [(method, _, body)] = wait_until(lambda: vhost.drain("graylog"))
    handler.close()

    ours, expected = json.loads(body), json.loads(theirs.payload)
    assert method.routing_key == theirs.routing_key
    assert ours.pop("timestamp") == pytest.approx(expected.pop("timestamp"), abs=60)
    assert {name: ours[name] for name in expected} == expected
