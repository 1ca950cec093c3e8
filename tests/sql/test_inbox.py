import asyncio
import json
import threading
from contextlib import nullcontext, suppress
from datetime import UTC, datetime, timedelta

import pytest
from sqlalchemy import MetaData, create_engine, insert, text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from leveret import Batch, Client, CommandError, Context, Policy, Requeue, Retry, Service, UsageError
from leveret.integrations.sql import Inbox, Outbox, receipts
from leveret.testing import Harness
from tests.sql.shop import Charge, Line, book, on, on_each_database, on_postgres
from tests.support.bus import Outcomes, put, raw_message
from tests.support.waiting import until

NO_SECOND_CHANCE = Policy(unexpected_requeues=0)


async def test_a_repeat_is_skipped_but_not_another_key_service_or_a_message_without_an_id(shop, memory_url):
    billing, audit = Service("billing"), Service("audit")
    billing.event("charge.*")(shop.once(book))
    audit.event("charge.a")(shop.once(lambda charge, session, ctx: book(Charge(-charge.amount), session, ctx)))
    billed, audited = Outcomes(billing), Outcomes(audit)
    async with billing.running(memory_url), audit.running(memory_url), Client(memory_url) as bus:
        for key, amount in [("charge.a", 1), ("charge.a", 1), ("charge.b", 2)]:
            await bus.publish(Charge(amount), key, id="same")
        for id in (None, None, "", ""):
            await put(memory_url, raw_message("events", "charge.c", b'{"amount": 3}', message_id=id))
        await billed.reach("handled", 7)
        await audited.reach("handled", 2)
    assert sorted(await shop.amounts()) == [-1, 1, 2, 3, 3, 3, 3]


@on("postgresql+asyncpg")
async def test_odd_ids_stay_distinct(shop, memory_url):
    billing, ids = Service("billing"), ["\0", "%00", "\udcff", "\udcfe", "é", "'; --", "\udc80" * 255]
    billing.event()(shop.once(book))
    outcomes = Outcomes(billing)
    async with billing.running(memory_url), Client(memory_url) as bus:
        for amount, id in [*enumerate(ids)] * 2:
            await bus.publish(Charge(amount), id=id)
        await outcomes.reach("handled", 14)
    assert sorted(await shop.amounts()) == list(range(7))


async def test_a_failed_attempt_leaves_nothing_and_outputs_commit_with_the_work(shop, memory_url):
    billing, ids = Service("billing"), []

    def charge(charge, session, ctx):
        book(charge, session, ctx)
        session.flush()
        ids[:] = ctx.publish({"attempt": ctx.attempt}, "booked"), ctx.send("mail.Send", {})
        if ctx.attempt == 1:
            raise Retry

    billing.event()(shop.once(charge))
    outcomes = Outcomes(billing)
    async with billing.running(memory_url), Client(memory_url) as bus:
        for count in (1, 2):
            await bus.publish(Charge(5), id="one")
            await outcomes.reach("handled", count)
    booked, mail = await shop.rows(shop.outbox.table)
    assert outcomes.names == ["retried", "handled", "handled"]  # sent directly, the command would be a dead letter
    assert await shop.amounts() == [5]
    assert [booked.message_id, mail.message_id] == ids
    assert (json.loads(booked.body), booked.needs_receiver, mail.needs_receiver) == ({"attempt": 2}, False, True)


@on_each_database
async def test_a_failure_after_the_commit_loses_neither_outputs_nor_the_result(shop, url):
    billing, mail, mailed = Service("billing"), Service("mail"), []

    def charge(charge, session, ctx):
        book(charge, session, ctx)
        ctx.publish(charge, "booked")
        return {"attempt": ctx.attempt}

    billing.command()(shop.once(charge))

    @billing.middleware
    async def fail_once(payload, ctx, call_next):
        result = await call_next(payload, ctx)
        if ctx.attempt == 1:
            raise ConnectionError
        return result

    @mail.event("booked")
    async def send(charge: Charge, ctx: Context):
        mailed.append((charge.amount, ctx.conversation_id))

    async with billing.running(url), mail.running(url), shop.outbox.relay(shop.engine, url), Client(url) as bus:
        for content_type in ("application/json", "application/cbor"):
            assert await bus.call("billing.Charge", Charge(5), id="one", content_type=content_type) == {"attempt": 1}
        await until(shop.outbox_is_empty)
        await until(lambda: mailed)
    assert (await shop.amounts(), mailed) == ([5], [(5, "one")])


@on("sqlite")
@pytest.mark.parametrize("returned", [False, True])
async def test_an_error_result_is_not_remembered(shop, memory_url, returned):
    billing, refusals = Service("billing"), [CommandError("no credit")]

    def charge(charge, session, ctx):
        book(charge, session, ctx)
        if refusals and not returned:
            raise refusals.pop()
        return refusals.pop() if refusals else None

    billing.command()(shop.once(charge))
    async with billing.running(memory_url), Client(memory_url) as bus:
        with pytest.raises(CommandError, match="no credit"):
            await bus.call("billing.Charge", Charge(5), id="one")
        assert [await bus.call("billing.Charge", Charge(5), id="one") for _ in range(2)] == [None, None]
    assert await shop.amounts() == [5]


@on("postgresql+psycopg")
@pytest.mark.parametrize("first_fails", [False, True])
async def test_a_second_worker_waits_for_the_fate_of_the_first(shop, memory_url, first_fails):
    billing, runs, go_on = Service("billing", concurrency=1, prefetch=1, policy=NO_SECOND_CHANCE), [], threading.Event()

    def charge(charge, session, ctx):
        runs.append(charge)
        book(charge, session, ctx)
        if len(runs) == 1:
            assert go_on.wait(30)
            if first_fails:
                raise LookupError

    billing.event()(shop.once(charge))
    outcomes = Outcomes(billing)
    async with billing.running(memory_url), billing.running(memory_url), Client(memory_url) as bus:
        await bus.publish_many([Charge(5)] * 2, id=lambda _: "one")
        await until(lambda: shop.execute(text("SELECT 1 FROM pg_locks WHERE NOT granted")))
        go_on.set()
        await until(lambda: len(outcomes) == 2)
    assert (await shop.amounts(), len(runs)) == ([5], 1 + first_fails)


async def test_racing_workers_book_each_message_once(shop, memory_url):
    billing = Service("billing", concurrency=4, prefetch=1 if "sqlite" in shop.url.drivername else 4)
    billing.event()(shop.once(book))
    outcomes = Outcomes(billing)
    async with billing.running(memory_url), billing.running(memory_url), Client(memory_url) as bus:
        await bus.publish_many([Charge(each // 4) for each in range(80)], id=lambda charge: str(charge.amount))
        await outcomes.reach("handled", 80)
    assert sorted(await shop.amounts()) == list(range(20))


async def test_a_batch_loses_its_repeats_and_a_guilty_message_takes_nothing_with_it(shop, memory_url):
    billing, seen = Service("billing", policy=NO_SECOND_CHANCE), []

    def charge(charges, session, ctx):
        seen.append([each.amount for each in charges])
        for each, item in zip(charges, ctx.items, strict=True):
            assert item.id in (None, str(each.amount))
            book(each, session, item)
            item.publish(each, "booked")
        ctx.publish(Charge(100), "summary")
        if Charge(13) in charges:
            raise LookupError

    billing.event(batch=Batch(size=4, wait=30))(shop.once(charge, list[Charge]))
    outcomes = Outcomes(billing)
    async with billing.running(memory_url):
        for count, batch in enumerate([(1, 2, 1, 3), (3, 0, 0, 4), (1, 2, 3, 4), (5, 13, 1, 6)], 1):
            bodies = [(b'{"amount": %d}' % each, str(each) if each else None) for each in batch]
            await put(memory_url, *(raw_message("events", "Charge", body, message_id=id) for body, id in bodies))
            await until(lambda due=4 * count: len(outcomes) == due)
    assert seen[:3] == [[1, 2, 3], [0, 0, 4], [5, 13, 6]]
    assert [report.id for report in outcomes.of("dead")] == ["13"]
    assert sorted(await shop.amounts()) == [0, 0, 1, 2, 3, 4, 5, 6]
    outputs = await shop.rows(shop.outbox.table)
    assert sorted(json.loads(row.body)["amount"] for row in outputs if row.key == "booked") == [0, 0, 1, 2, 3, 4, 5, 6]
    summaries = {row.message_id for row in outputs if row.key == "summary"}
    assert len(summaries) == sum(13 not in each for each in seen)


async def dead_letter_of(shop, url, body, id="one"):
    billing = Service("billing", policy=NO_SECOND_CHANCE)
    billing.event()(shop.once(body))
    outcomes = Outcomes(billing)
    async with billing.running(url):
        await put(url, raw_message("events", "Charge", b'{"amount": 5}', message_id=id))
        await until(lambda: outcomes)
    assert (outcomes.names, await shop.amounts(), await shop.rows(shop.inbox.table)) == (["dead"], [], [])
    return outcomes[0].error


@on_each_database
@pytest.mark.parametrize(("ending", "cure"), [("commit", "flush"), ("rollback", "begin_nested"), ("close", "raise")])
async def test_a_handler_may_not_end_the_transaction(shop, memory_url, ending, cure):
    def charge(charge, session, ctx):
        book(charge, session, ctx)
        getattr(session, ending)()

    assert cure in str(await dead_letter_of(shop, memory_url, charge))


@on_postgres
async def test_a_swallowed_database_error_does_not_pass_for_success(shop, memory_url):
    def charge(charge, session, ctx):
        session.execute(insert(Line).values(amount=5))
        with suppress(DBAPIError):
            session.execute(text("SELECT 1 / 0"))

    assert "transaction is aborted" in str(await dead_letter_of(shop, memory_url, charge))


@on_each_database
async def test_savepoints_are_the_handlers_own(shop, memory_url):
    def charge(charge, session, ctx):
        with session.begin_nested():
            book(charge, session, ctx)
        with suppress(DBAPIError), session.begin_nested():
            session.add(Line(amount=None))

    billing = Service("billing")
    billing.event()(shop.once(charge))
    async with billing.running(memory_url), Client(memory_url) as bus:
        await bus.publish(Charge(5))
        assert await until(shop.amounts) == [5]


@on("postgresql+psycopg")
async def test_a_thread_that_outlasts_its_timeout_commits_nothing(shop, memory_url):
    billing, go_on = Service("billing", policy=Policy(timeout=1)), threading.Event()
    billing.event()(shop.once(lambda *arguments: go_on.wait(30) and book(*arguments)))
    outcomes = Outcomes(billing)
    async with billing.running(memory_url), Client(memory_url) as bus:
        await bus.publish(Charge(5))
        await outcomes.reach("dead")
        await until(shop.engine.pool.checkedout)
        go_on.set()
        await until(lambda: not shop.engine.pool.checkedout())
    assert (await shop.amounts(), await shop.rows(shop.inbox.table)) == ([], [])


@on_each_database
async def test_old_receipts_of_this_service_are_deleted(shop, memory_url, monkeypatch):
    monkeypatch.setattr(receipts, "SWEPT_ROWS", 10)
    now = datetime.now(UTC)
    ages = [("billing", 31)] * 25 + [("billing", 29), ("audit", 31)]
    rows = [
        {"service": service, "key": "Charge", "message_id": f"old-{n}", "handled_at": now - timedelta(days)}
        for n, (service, days) in enumerate(ages)
    ]
    await shop.execute(insert(shop.inbox.table), rows)
    billing = Service("billing", concurrency=1)
    billing.event()(shop.once(book))
    outcomes = Outcomes(billing)
    async with billing.running(memory_url), Client(memory_url) as bus:
        await bus.publish_many([Charge(each) for each in range(3)], id=lambda charge: str(charge.amount))
        await outcomes.reach("handled", 3)
    assert sorted(row.message_id for row in await shop.rows(shop.inbox.table)) == ["0", "1", "2", "old-25", "old-26"]


@pytest.mark.parametrize(
    ("url", "options", "cure"),
    [("sqlite+aiosqlite://", {}, "database file"), (None, {"isolation_level": "AUTOCOMMIT"}, "AUTOCOMMIT")],
)
async def test_an_engine_without_real_transactions_is_refused(memory_url, tmp_path, url, options, cure):
    engine = create_async_engine(url or f"sqlite+aiosqlite:///{tmp_path}/a.db", **options)
    billing = Service("billing", policy=NO_SECOND_CHANCE)

    @billing.event()
    @Inbox(engine, Outbox(MetaData())).once
    async def charge(charge: "Charge", db: "AsyncSession"): ...

    outcomes = Outcomes(billing)
    async with billing.running(memory_url), Client(memory_url) as bus:
        await bus.publish(Charge(5))
        [dead] = await outcomes.reach("dead")
    await engine.dispose()
    assert cure in str(dead.error)


def test_misuse_fails_at_registration():
    inbox, billing = Inbox(create_engine("sqlite://"), Outbox(MetaData())), Service("billing")

    async def awaited(charge: Charge, session: AsyncSession):
        await asyncio.sleep(0)

    def without(charge: Charge): ...
    def extra(charge: Charge, session: Session, cache: dict): ...

    for register, cure in [
        (lambda: inbox.once(awaited), "async engine"),
        (lambda: inbox.once(without), "must take the inbox's session"),
        (lambda: billing.event()(inbox.once(extra)), "nothing can fill 'cache'"),
        (lambda: billing.event()(awaited), "nothing can fill 'session'"),  # the decorators the wrong way round
        (lambda: Inbox(create_engine("sqlite://"), MetaData()), "needs an Outbox"),
        (lambda: Inbox(create_engine("sqlite://"), Outbox(MetaData()), keep=30), "timedelta"),
    ]:
        with pytest.raises(UsageError, match=cure):
            register()


@on_each_database
async def test_a_run_that_middleware_repeats_leaves_no_output_and_keeps_its_batch_straight(shop):
    billing, failures = Service("billing"), []

    @billing.middleware
    async def again(payload, ctx, call_next):
        with suppress(LookupError):
            return await call_next(payload, ctx)
        return await call_next(payload, ctx)

    def charge(charges, session, ctx):
        for each, item in zip(charges, ctx.items, strict=True):
            book(each, session, item)
            item.publish(each, "booked")
        if failures:
            raise failures.pop()

    billing.event(batch=Batch(size=3, wait=30))(shop.once(charge, list[Charge]))
    async with Harness(billing) as bus:
        await bus.publish(Charge(1), id="1")
        await bus.idle()
        failures.append(LookupError())
        for amount in (1, 2, 3):
            await bus.publish(Charge(amount), id=str(amount))
        await bus.idle()
        assert (await shop.amounts(), bus.published("booked")) == ([1, 2, 3], [])
    assert [json.loads(row.body)["amount"] for row in await shop.rows(shop.outbox.table)] == [1, 2, 3]


@on("sqlite", "sqlite+aiosqlite")
async def test_a_savepoint_of_a_message_without_an_id_is_rolled_back_too(shop, memory_url):
    def charge(charge, session, ctx):
        with session.begin_nested():
            book(charge, session, ctx)
        raise LookupError

    assert isinstance(await dead_letter_of(shop, memory_url, charge, id=None), LookupError)


@on_each_database
async def test_a_handler_may_not_commit_the_sessions_connection(shop, memory_url):
    def charge(charge, session, ctx):
        session.connection().commit()
        book(charge, session, ctx)

    assert "flush" in str(await dead_letter_of(shop, memory_url, charge))


@on("sqlite", "sqlite+aiosqlite")
@pytest.mark.parametrize("relay_in_lifespan", [False, True])
async def test_the_harness_waits_for_a_relay(shop, leveret_harness, relay_in_lifespan):
    relay = shop.outbox.relay(shop.engine, poll=600)
    billing, times = Service("billing", lifespan=(lambda: relay) if relay_in_lifespan else None), []

    def charge(charge, session, ctx):
        if ctx.attempt == 1:
            raise Requeue(delay=3600)
        ctx.publish(charge, "booked")

    billing.event()(shop.once(charge))

    @billing.event("booked")
    async def note(charge: Charge):
        times.append(bus.elapsed)

    async with leveret_harness(billing) as bus, nullcontext() if relay_in_lifespan else relay:
        await shop.publish(1)
        await bus.idle()
        assert bus.published("booked") == [{"amount": 1}]
        await shop.publish(2)
        await bus.advance(10_000)
    assert times == pytest.approx([3600, 7200], abs=30)
