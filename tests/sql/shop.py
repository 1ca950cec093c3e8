"""A small application, which one test can drive on a sync and on an async engine."""

import asyncio

import msgspec
import pytest
from sqlalchemy import create_engine, make_url, select
from sqlalchemy.ext.asyncio import AsyncEngine, AsyncSession, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from leveret import Context
from leveret.integrations.sql import Inbox, Outbox


def on(*drivers):
    return pytest.mark.parametrize("shop", drivers, indirect=True)


on_postgres = on("postgresql+psycopg", "postgresql+asyncpg")
on_each_database = on("postgresql+asyncpg", "sqlite")


class Base(DeclarativeBase):
    pass


class Line(Base):
    __tablename__ = "lines"
    id: Mapped[int] = mapped_column(primary_key=True)
    amount: Mapped[int]


class Charge(msgspec.Struct):
    amount: int


class Shop:
    def __init__(self, sync_url, driver):
        self.url = make_url(sync_url).set(drivername=driver)
        self.engine = (create_async_engine if self.url.get_dialect().is_async else create_engine)(self.url)
        self.is_async = isinstance(self.engine, AsyncEngine)
        self.outside = create_engine(sync_url)
        self.outbox = Outbox(Base.metadata, name="shop")
        self.inbox = Inbox(self.engine, self.outbox)
        Base.metadata.create_all(self.outside)

    async def close(self):
        self.outside.dispose()
        await self.engine.dispose() if self.is_async else self.engine.dispose()

    async def transaction(self, work):
        """Run `work(sync session)` and commit."""
        if self.is_async:
            async with AsyncSession(self.engine) as session, session.begin():
                return await session.run_sync(work)

        def run():
            with Session(self.engine) as session, session.begin():
                return work(session)

        return await asyncio.to_thread(run)

    async def publish(self, *amounts, **options):
        return await self.transaction(lambda s: [self.outbox.publish(s, Charge(each), **options) for each in amounts])

    def once(self, body, payload_type=Charge, inbox=None):
        """`body(payload, sync session, ctx)` as a handler of the kind that the engine needs."""

        def plain(payload: payload_type, session: Session, ctx: Context):
            return body(payload, session, ctx)

        async def awaited(payload: payload_type, session: AsyncSession, ctx: Context):
            return await session.run_sync(lambda sync: body(payload, sync, ctx))

        return (inbox or self.inbox).once(awaited if self.is_async else plain)

    async def execute(self, statement, *parameters):
        """On another thread, since SQLite's lock may be held by a task of this loop."""

        def run():
            with self.outside.begin() as connection:
                result = connection.execute(statement, *parameters)
                return result.all() if result.returns_rows else None

        return await asyncio.to_thread(run)

    async def rows(self, table):
        return await self.execute(select(table).order_by(*table.primary_key))

    async def amounts(self):
        return [row.amount for row in await self.rows(Line.__table__)]

    async def outbox_is_empty(self):
        return not await self.rows(self.outbox.table)


def book(charge, session, ctx):
    session.add(Line(amount=charge.amount))
