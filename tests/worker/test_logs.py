import asyncio
import json
import logging
from contextlib import contextmanager

import pytest

from leveret import BusLogHandler, Client, Service
from leveret.broker import properties
from leveret.logs import BUFFER_RECORDS
from leveret.topology import Binding, Exchange, Queue, Route
from tests.support.bus import Outcomes, open_channel, take
from tests.support.waiting import until

log = logging.getLogger("app")


@contextmanager
def logging_to(url, logger=log):
    handler = BusLogHandler("shop", url)
    logger.addHandler(handler)
    try:
        yield handler
    finally:
        logger.removeHandler(handler)
        handler.close()


async def collect(url, key="#"):
    async with open_channel(url) as channel:
        await channel.declare_all([Exchange("logs"), Queue("logged"), Route(Binding("logs", key), "logged")])


@pytest.mark.parametrize("plain", [False, True], ids=["async", "def"])
async def test_a_record_names_the_message_that_was_being_handled(url, plain):
    service = Service("billing")

    def charge(body: dict):
        try:
            raise KeyError("tariff")
        except KeyError:
            log.exception("no price for %s", "vm-1", extra={"tenant": 7, "odd": float("nan")})

    async def charge_async(body: dict):
        await asyncio.to_thread(charge, body)

    service.event("Usage")(charge if plain else charge_async)
    await collect(url)
    with logging_to(url):
        log.warning("outside")
        async with service.running(url), Client(url) as bus:
            await bus.publish({}, "Usage", id="m1", headers={"conversation_id": "c1"})
            outside, inside = await take(url, "logged", 2)
    record = json.loads(inside.body)
    assert (outside.key, inside.key, inside.fields[properties.DELIVERY_MODE]) == (
        "shop.WARNING",
        "billing.ERROR",
        b"\1",
    )
    assert "KeyError: 'tariff'" in record["full_message"]
    expected = {"version": "1.1", "level": 3, "short_message": "no price for vm-1", "_tenant": 7, "_odd": "nan"}
    expected |= {"_logical_service": "billing", "_message_id": "m1", "_conversation_id": "c1"}
    assert expected.items() <= record.items()


async def test_records_are_shed_and_counted_while_the_broker_is_away(vhost, proxy, monkeypatch):
    monkeypatch.setattr(log, "propagate", False)
    await collect(vhost.url, "shop.WARNING")
    proxy.refuse()
    with logging_to(proxy.url) as handler:
        for number in range(BUFFER_RECORDS + 50):
            log.error("record %d", number)
        assert handler.shed == 50
        proxy.heal()
        [notice] = await take(vhost.url, "logged")
    assert json.loads(notice.body)["short_message"].startswith("50 log records were shed")


async def test_it_does_not_feed_on_its_own_logs(vhost, proxy, caplog):
    archive = Service("archive")

    @archive.event("#", exchange="logs")
    async def store(record: dict):
        log.warning("stored %s", record["short_message"])

    outcomes = Outcomes(archive)
    await collect(vhost.url)
    proxy.refuse()
    async with archive.running(vhost.url):
        with logging_to(proxy.url, logging.getLogger()):
            log.warning("first")
            await until(lambda: "trying again" in caplog.text)
            proxy.heal()
            await outcomes.reach("handled")
    assert [json.loads(body)["short_message"] for *_, body in vhost.drain("logged")] == ["first"]


async def test_it_goes_on_after_logging_is_configured_again(memory_url):
    await collect(memory_url)
    with logging_to(memory_url) as handler:
        log.warning("before")
        handler.close()  # as dictConfig does to every handler, without removing it
        log.warning("after")
        await take(memory_url, "logged", 2)
