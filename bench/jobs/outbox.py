"""The outbox's relay against a loop of one row at a time, and the inbox beside handlers without it, on PostgreSQL."""

import asyncio
import time
from contextlib import contextmanager
from functools import partial

import pika
import uvloop
from sqlalchemy import BigInteger, Column, MetaData, Table, create_engine, delete, insert, select
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker, create_async_engine
from sqlalchemy.orm import Session

from bench.backlog import Backlog, declare_input, declare_sink
from bench.results import Result, Target, ratio
from bench.task import KEY, QUEUE, SERVICE, SINK, SINK_KEY, Order, order
from leveret import Service
from leveret.integrations.sql import Inbox, Outbox
from tests.support.postgres import Postgres

RELAY = "outbox rows to a quorum queue"
INBOX = "a handler that inserts one row"

metadata = MetaData()
outbox = Outbox(metadata)
lines = Table("lines", metadata, Column("id", BigInteger, primary_key=True), Column("amount", BigInteger))


def run(lab):
    with Postgres() as postgres:
        engine = create_engine(postgres.url.replace("postgresql:", "postgresql+psycopg:"))
        many, few = lab.size(30_000, quick=500), lab.size(1_500, quick=50)
        ours, loop = lab.medians(
            partial(relay_trial, lab, engine, "leveret", many, lambda *args: uvloop.run(relay(*args))),
            partial(relay_trial, lab, engine, "select, publish, confirm, delete", few, one_at_a_time),
        )
        handlers = lab.medians(
            partial(inbox_trial, lab, engine, "leveret", few * 2, behind_the_inbox),
            partial(inbox_trial, lab, engine, "without the inbox", few * 2, in_a_transaction),
            partial(inbox_trial, lab, engine, "a plain handler, no database", many, plain),
        )
        engine.dispose()
    return [ours, loop, Target(RELAY, "rate against one row at a time", ratio(ours, loop), at_least=10), *handlers]


@contextmanager
def fresh_tables(engine):
    metadata.create_all(engine)
    yield
    metadata.drop_all(engine)


def relay_trial(lab, engine, name, count, send):
    with lab.vhost() as vhost, fresh_tables(engine):
        declare_sink(vhost)
        with Session(engine) as session, session.begin():
            for _ in range(count):
                outbox.publish(session, order(), SINK_KEY)
        seconds = send(engine, vhost, count)
        with engine.connect() as connection:
            assert vhost.depth(SINK) == count and not connection.execute(select(outbox.table)).first()
    return Result(RELAY, name, rate=count / seconds)


async def relay(engine, vhost, count):
    async with outbox.relay(engine, vhost.url, poll=0.01) as running:
        await running.wait_until_connected()
        started = time.perf_counter()
        while running.sent < count:
            await asyncio.sleep(0.005)
        return time.perf_counter() - started


def one_at_a_time(engine, vhost, count):
    table, channel = outbox.table, vhost.channel()
    first = select(table).order_by(table.c.position).limit(1).with_for_update(skip_locked=True)
    with engine.connect() as connection:
        started = time.perf_counter()
        while row := connection.execute(first).first():
            properties = pika.BasicProperties("application/json", delivery_mode=2, message_id=row.message_id)
            channel.basic_publish(row.exchange, row.key, row.body, properties)
            connection.execute(delete(table).where(table.c.position == row.position))
            connection.commit()
        return time.perf_counter() - started


def inbox_trial(lab, engine, name, count, make_handler):
    async def consume(url):
        pool = create_async_engine(engine.url.set(drivername="postgresql+asyncpg"), pool_size=16)
        service, done, times = Service(SERVICE), asyncio.Event(), []
        service.event(KEY)(make_handler(async_sessionmaker(pool)))

        @service.on_outcome
        def note(report):
            times.append(time.perf_counter() if report.outcome == "handled" else None)
            if len(times) == count:
                done.set()

        with fresh_tables(engine):
            async with service.running(url):
                await done.wait()
            await pool.dispose()
        assert all(times)
        warm = count // 10  # by then the pool has its connections
        return (count - 1 - warm) / (times[-1] - times[warm])

    with lab.vhost() as vhost:
        declare_input(vhost, "leveret")
        Backlog().fill(vhost, "leveret", count)
        rate = uvloop.run(consume(vhost.url))
        assert vhost.depth(QUEUE) == 0
    return Result(INBOX, name, rate=rate)


async def book(order: Order, session: AsyncSession):
    await session.execute(insert(lines), {"amount": 1})


def behind_the_inbox(sessions):
    return Inbox(sessions, outbox).once(book)


def in_a_transaction(sessions):
    async def handle(order: Order):
        async with sessions.begin() as session:
            await book(order, session)

    return handle


def plain(sessions):
    async def handle(order: Order):
        pass

    return handle
