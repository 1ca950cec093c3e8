"""What kombu and Spring AMQP send. kombu is the real package; Spring's messages are rebuilt from its source."""

import gzip
import io
import zipfile
import zlib
from dataclasses import dataclass

import kombu
import pytest
from eventail.sync_publisher import Endpoint
from kombu import pools

from leveret import Client, Context, Service
from tests.support.waiting import until, wait_until

TEXT = '{"vm":"café","hours":3}'
TYPE_ID = {"__TypeId__": "com.acme.Usage"}
COMPRESSED = {**TYPE_ID, "springAutoDecompress": True}


@dataclass
class Usage:
    vm: str
    hours: int


@pytest.fixture
async def received(vhost):
    billing, received = Service("billing", concurrency=1), []

    @billing.event()
    async def bill(usage: Usage, ctx: Context) -> None:
        received.append((usage, ctx.headers))

    async with billing.running(vhost.url):
        yield received


async def dead_letters(vhost, count):
    await until(lambda: vhost.depth("billing.dead") == count)
    return [(sent.headers["leveret-reason"], body) for _, sent, body in vhost.drain("billing.dead")]


async def test_kombu_plain_and_compressed(vhost, received):
    with kombu.Connection(vhost.url, transport_options={"confirm_publish": True}) as connection:
        publish = connection.Producer(exchange=kombu.Exchange("events", "topic"), routing_key="Usage").publish
        publish({"vm": "café", "hours": 3}, compression="bzip2")
        for compression in (None, "gzip", "zlib"):
            publish({"vm": "café", "hours": 3}, compression=compression, headers={"tenant": "a"})
            publish(TEXT, compression=compression, headers={"tenant": "a"})  # labelled text/plain
    await until(lambda: len(received) == 6)

    assert [(usage, headers["tenant"]) for usage, headers in received] == [(Usage("café", 3), "a")] * 6
    [(reason, body)] = await dead_letters(vhost, 1)
    assert (reason, body[:3]) == ("undecodable", b"BZh")


async def test_kombu_reads_leverets_events(vhost):
    with kombu.Connection(vhost.url) as connection:
        queue = kombu.Queue("inbox", kombu.Exchange("events", "topic"), "Usage")(connection.default_channel)
        queue.declare()
        async with Client(vhost.url) as client:
            await client.publish(Usage("café", 3))
        assert wait_until(lambda: queue.get(no_ack=True, accept=["json"])).payload == {"vm": "café", "hours": 3}


async def test_eventails_synchronous_endpoint(vhost, received):
    endpoint = Endpoint([vhost.url], "web")
    try:
        endpoint.publish_event("Usage", {"vm": "cbor", "hours": 3}, "talk")
        endpoint.force_json()
        endpoint.publish_event("Usage", {"vm": "json", "hours": 3}, "talk")
    finally:
        pools.reset()
    await until(lambda: len(received) == 2)
    assert received == [(Usage(vm, 3), {"conversation_id": "talk"}) for vm in ("cbor", "json")]


async def test_spring_amqp(vhost, received):
    utf8, latin1 = TEXT.encode(), TEXT.encode("latin-1")
    readable = [
        (utf8, "application/json", "UTF-8", TYPE_ID),  # the Jackson converters
        (latin1, "application/json", "ISO-8859-1", TYPE_ID),  # with another default charset
        (TEXT.encode("utf-16"), "application/json;charset=UTF-16", None, TYPE_ID),  # with a supported content type
        (utf8, "text/plain", "UTF-8", {}),  # SimpleMessageConverter, given a String
        (gzip.compress(utf8), "application/json", "gzip, UTF-8", COMPRESSED),  # GZipPostProcessor
        (gzip.compress(latin1), "application/json", "gzip:ISO-8859-1", COMPRESSED),  # with the other delimiter
        (zlib.compress(utf8), "application/json", "deflate, UTF-8", COMPRESSED),  # DeflaterPostProcessor
    ]
    with zipfile.ZipFile(zipped := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("amqp", utf8)
    unreadable = [
        (zipped.getvalue(), "application/json", "zip, UTF-8", COMPRESSED),  # ZipPostProcessor
        (b"\xac\xed\x00\x05t\x00\x01a", "application/x-java-serialized-object", None, {}),
        (utf8, "application/octet-stream", None, {}),  # SimpleMessageConverter, given a byte[]
    ]
    for body, kind, encoding, headers in unreadable + readable:
        labels = {"content_type": kind, "content_encoding": encoding, "headers": headers}
        vhost.publish("events", "Usage", body, delivery_mode=2, priority=0, **labels)
    await until(lambda: len(received) == len(readable))

    assert received == [(Usage("café", 3), headers) for *_, headers in readable]
    assert sorted(await dead_letters(vhost, 3)) == sorted(("undecodable", body) for body, *_ in unreadable)
