"""Fault tests prove something only if the faults really happen."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pika
import psycopg
import pytest
from pika.exceptions import ChannelClosedByBroker

from tests.support.postgres import Postgres
from tests.support.proxy import Proxy
from tests.support.vhost import Vhost
from tests.support.waiting import until, wait_until


class Wire:
    """A proxy in front of a bare listener, so that a test holds both ends of each link."""

    def __init__(self, sockets):
        self._sockets = sockets
        self._listener = sockets.enter_context(socket.create_server(("127.0.0.1", 0)))
        self._listener.settimeout(20)
        self.proxy = sockets.enter_context(Proxy(f"amqp://127.0.0.1:{self._listener.getsockname()[1]}"))

    def dial(self):
        return self._sockets.enter_context(socket.create_connection(("127.0.0.1", self.proxy.port), 20))

    def link(self):
        client = self.dial()
        server = self._sockets.enter_context(self._listener.accept()[0])
        server.settimeout(20)
        return client, server


@pytest.fixture
def wire():
    with ExitStack() as sockets:
        yield Wire(sockets)


def assert_silent(end):
    end.settimeout(0.1)
    with pytest.raises(TimeoutError):
        end.recv(1)
    end.settimeout(20)


def assert_reset(end):
    with pytest.raises(ConnectionResetError):
        end.recv(1)


def test_proxy_delivers_a_large_stream_and_then_its_close(wire):
    client, server = wire.link()
    payload = bytes(range(256)) * 100_000
    with ThreadPoolExecutor() as threads, server.makefile("rb") as stream:
        received = threads.submit(stream.read)
        client.sendall(payload)
        client.close()
        assert received.result() == payload
    wait_until(lambda: wire.proxy.open == 0)


def test_cut_clients_spares_the_broker_side_until_a_cut(wire):
    client, server = wire.link()
    wire.proxy.cut_clients()
    assert_reset(client)
    assert_silent(server)
    wire.proxy.cut()
    assert_reset(server)


def test_stall_holds_old_and_new_links_until_healed(wire):
    old = wire.link()
    wire.proxy.stall()
    new = wire.link()
    for client, server in (old, new):
        client.sendall(b"?")
        server.sendall(b"!")
        assert_silent(server)
        assert_silent(client)
    assert wire.proxy.open == 2
    wire.proxy.heal()
    for client, server in (old, new):
        assert (server.recv(1), client.recv(1)) == (b"?", b"!")


def test_drop_replies_forwards_only_towards_the_broker(wire):
    client, server = wire.link()
    wire.proxy.drop_replies()
    client.sendall(b"?")
    server.sendall(b"!")
    assert server.recv(1) == b"?"
    assert_silent(client)


def test_refuse_resets_connections_until_healed(wire):
    client, _ = wire.link()
    wire.proxy.refuse()
    assert_reset(client)
    with pytest.raises(ConnectionResetError):
        wire.dial().recv(1)
    wire.proxy.heal()
    client, server = wire.link()
    client.sendall(b"?")
    assert server.recv(1) == b"?"
    assert (wire.proxy.accepted, wire.proxy.open) == (3, 1)


def test_latency_delays_delivery(wire):
    client, server = wire.link()
    wire.proxy.latency = 0.1
    started = time.monotonic()
    client.sendall(b"?")
    assert server.recv(1) == b"?"
    assert time.monotonic() - started >= 0.1


def test_proxy_leads_to_the_vhost(vhost, proxy):
    with pika.BlockingConnection(pika.URLParameters(proxy.url)) as connection:
        connection.channel().queue_declare("orders", durable=True)
    assert vhost.queues() == ["orders"]


def test_vhost_helpers_carry_on_after_a_channel_error(vhost):
    with pytest.raises(ChannelClosedByBroker):
        vhost.depth("orders")
    vhost.channel().queue_declare("orders", durable=True, arguments={"x-queue-type": "quorum"})
    vhost.publish("", "orders", b"one", message_id="1")
    wait_until(lambda: vhost.depth("orders") == 1)
    assert vhost.consumers("orders") == 0
    [(_, properties, body)] = vhost.drain("orders")
    assert (properties.message_id, body) == ("1", b"one")
    assert vhost.drain("orders") == []


def test_vhost_and_its_restricted_user_are_removed(broker_url, vhost):
    with Vhost(broker_url) as other:
        url = other.add_user(configure="^$", password="p@ss/word")
        with (
            pika.BlockingConnection(pika.URLParameters(url)) as connection,
            pytest.raises(ChannelClosedByBroker, match="ACCESS_REFUSED"),
        ):
            connection.channel().queue_declare("orders", durable=True)
    left = vhost.api("GET", "vhosts") + vhost.api("GET", "users")
    assert not [each for each in left if each["name"].startswith(other.name)]


def test_postgres_keeps_its_data_over_a_restart():
    with Postgres() as db:
        with psycopg.connect(db.url) as connection:
            connection.execute("create table kept as select 7")
        db.stop()
        with pytest.raises(psycopg.OperationalError):
            psycopg.connect(db.url)
        db.start()
        with psycopg.connect(db.url) as connection:
            assert connection.execute("select * from kept").fetchall() == [(7,)]


async def test_until_returns_the_value_or_says_where_it_waited():
    async def answer():
        return 42

    assert await until(answer) == 42
    with pytest.raises(AssertionError, match=r"test_support\.py:\d+: await until\(list"):
        await until(list, timeout=0.05)
