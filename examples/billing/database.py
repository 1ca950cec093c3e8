"""The tables. Run this file to create them; a real project would let Alembic do it."""

import asyncio
import os

from sqlalchemy import BigInteger
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from leveret.integrations.sql import Inbox, Outbox


class Base(DeclarativeBase):
    pass


class Account(Base):
    """The API's own."""

    __tablename__ = "accounts"
    name: Mapped[str] = mapped_column(primary_key=True)
    plan: Mapped[str]


class Usage(Base):
    """The API's own."""

    __tablename__ = "usage"
    account: Mapped[str] = mapped_column(primary_key=True)
    reference: Mapped[str] = mapped_column(primary_key=True)
    units: Mapped[int]


class Invoice(Base):
    """The billing service's own: it learns of plans and usage only from events."""

    __tablename__ = "invoices"
    account: Mapped[str] = mapped_column(primary_key=True)
    cents_per_unit: Mapped[int]
    total_cents: Mapped[int] = mapped_column(BigInteger, default=0)


engine = create_async_engine(os.environ["LEVERET_DATABASE_URL"], pool_pre_ping=True)
sessions = async_sessionmaker(engine, expire_on_commit=False)
outbox = Outbox(Base.metadata, name="api")
inbox = Inbox(sessions, outbox)


async def create_tables() -> None:
    async with engine.begin() as connection:
        await connection.run_sync(Base.metadata.create_all)
    await engine.dispose()


if __name__ == "__main__":
    asyncio.run(create_tables())
