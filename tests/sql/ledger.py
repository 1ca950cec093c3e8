"""The processes of the exactly-once proof. Run as a program, this is the producer."""

import os
import time

import msgspec
from sqlalchemy import BigInteger, Column, Integer, MetaData, Table, bindparam, create_engine, select, update
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from leveret import Context, Service
from leveret.integrations.sql import Inbox, Outbox

ACCOUNTS = 20
PER_TRANSACTION = 10

metadata = MetaData()
outbox = Outbox(metadata, name="bank")
produced = Table("produced", metadata, Column("done", Integer), Column("allowed", Integer))
balances, copies = (
    Table(
        name,
        metadata,
        Column("account", Integer, primary_key=True),
        Column("balance", BigInteger, default=0),
        Column("entries", Integer, default=0),
    )
    for name in ("balances", "copies")
)
database = os.environ.get("LEVERET_DATABASE_URL", "postgresql+psycopg://")
engine = create_engine(database)
async_inbox = Inbox(create_async_engine(database.replace("psycopg", "asyncpg")), outbox)
sync_inbox = Inbox(engine, outbox)
billing, audit = Service("billing", concurrency=4), Service("audit", concurrency=4)


class Deposit(msgspec.Struct):
    account: int
    amount: int


def deposit_number(number):
    return Deposit(number % ACCOUNTS, number + 1)


def crediting(table):
    changes = {"balance": table.c.balance + bindparam("amount"), "entries": table.c.entries + 1}
    return update(table).where(table.c.account == bindparam("id")).values(changes)


CREDIT, COPY = crediting(balances), crediting(copies)


@billing.event()
@async_inbox.once
async def credit(deposit: Deposit, session: AsyncSession, ctx: Context):
    await session.execute(CREDIT, {"id": deposit.account, "amount": deposit.amount})
    ctx.publish(deposit, "Credited")


@audit.event("Credited")
@sync_inbox.once
def copy(deposit: Deposit, session: Session):
    session.execute(COPY, {"id": deposit.account, "amount": deposit.amount})


def produce():
    while True:
        with Session(engine) as session, session.begin():
            start, allowed = session.execute(select(produced).with_for_update()).one()
            end = min(start + PER_TRANSACTION, allowed)
            for number in range(start, end):
                outbox.publish(session, deposit_number(number))
            session.execute(update(produced).values(done=end))
        if start == end:
            time.sleep(0.02)


if __name__ == "__main__":
    produce()
