"""For the full size: LEVERET_TEST_EVENTS=50000 pytest -s --timeout 900 tests/sql/test_exactly_once.py"""

import os
import sys
from contextlib import ExitStack
from pathlib import Path

from sqlalchemy import create_engine, func, insert, select, text, update

from tests.sql import ledger
from tests.support.tether import TetheredProcess
from tests.support.waiting import wait_until

EVENTS = int(os.environ.get("LEVERET_TEST_EVENTS", 600))
ROUNDS = max(2, EVENTS // 5000)  # of killing every process
SHARE = EVENTS // (ROUNDS + 2)  # the producer is let go on by this much a round, so that each finds work
PATIENCE = 90

COMMANDS = {
    "producer": ["tests.sql.ledger"],
    **{f"relay-{n}": ["leveret", "outbox"] for n in (1, 2)},
    **{f"worker-{n}": ["leveret", "run", "tests.sql.ledger:billing", "tests.sql.ledger:audit"] for n in (1, 2)},
}


def test_balances_are_exact_through_kills_of_the_producer_the_relays_and_the_workers(postgres_url, vhost, tmp_path):
    engine, running = create_engine(postgres_url), {}
    environment = os.environ | {"LEVERET_URL": vhost.url, "LEVERET_DATABASE_URL": postgres_url}

    def start(*names):
        for name in names:
            log = tmp_path / f"{name}-{len(list(tmp_path.iterdir()))}.log"
            command = [sys.executable, "-m", *COMMANDS[name]]
            running[name] = TetheredProcess(command, log, cwd=Path(__file__).parents[2], env=environment)
            cleanup.callback(running[name].stop)

    def kill(*names):
        for name in names:
            running[name].check_running()
            running[name].stop()

    def read(query):
        with engine.connect() as connection:
            return connection.execute(query).all()

    def entries(table):
        return read(select(func.sum(table.c.entries)))[0][0]

    def allow(count):
        with engine.begin() as connection:
            connection.execute(update(ledger.produced).values(allowed=count))

    def kill_all_with_a_relay_between_confirm_and_delete(allowed):
        with engine.connect() as holder:
            holder.execute(text("SELECT pg_advisory_xact_lock(1)"))
            allow(allowed)
            wait_until(lambda: read(text("SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND NOT granted")), 60)
            kill(*COMMANDS)

    ledger.metadata.create_all(engine)
    with engine.begin() as connection:
        connection.execute(insert(ledger.produced).values(done=0, allowed=SHARE))
        for table in (ledger.balances, ledger.copies):
            connection.execute(insert(table), [{"account": each} for each in range(ledger.ACCOUNTS)])
        # Lets the test hold a relay at its DELETE.
        connection.exec_driver_sql("""
            CREATE FUNCTION pause() RETURNS trigger LANGUAGE plpgsql
                AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN NULL; END';
            CREATE TRIGGER pause BEFORE DELETE ON leveret_outbox EXECUTE FUNCTION pause()
        """)

    with ExitStack() as cleanup:
        cleanup.callback(engine.dispose)
        start("worker-1", "worker-2")
        wait_until(lambda: running["worker-1"].output().count("is consuming") == 2, PATIENCE)
        start("relay-1", "relay-2", "producer")
        for round in range(1, ROUNDS + 1):
            wait_until(lambda due=SHARE * (round - 0.5): entries(ledger.balances) >= due, PATIENCE)
            kill_all_with_a_relay_between_confirm_and_delete(SHARE * (round + 1))
            start(*COMMANDS)
        allow(EVENTS)

        wait_until(lambda: entries(ledger.copies) >= EVENTS, 3 * PATIENCE)
        queues = [f"{service}.{kind}" for service in ("billing", "audit") for kind in ("events", "suspects", "dead")]
        wait_until(lambda: not read(select(ledger.outbox.table)) and not any(map(vhost.depth, queues)), PATIENCE)

        expected = {account: [0, 0] for account in range(ledger.ACCOUNTS)}
        for deposit in map(ledger.deposit_number, range(EVENTS)):
            expected[deposit.account][0] += deposit.amount
            expected[deposit.account][1] += 1
        for table in (ledger.balances, ledger.copies):
            assert {account: rest for account, *rest in read(select(table))} == expected
    repeats = sum(log.read_text().count("is skipped") for log in tmp_path.glob("worker-*.log"))
    print(f"{EVENTS} events, {ROUNDS * len(COMMANDS)} kills, {repeats} repeats skipped")
    assert repeats >= ROUNDS
