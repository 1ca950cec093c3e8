import asyncio
import errno
import socket
import sqlite3

import aiohttp
import asyncpg
import django.db
import httpx
import psycopg
import pytest
import redis
import requests
import sqlalchemy

from leveret import DeadLetter, Drop, Policy, Requeue, Retry, UsageError
from leveret.policy import Counts, classify, decide


def life(error, policy=None, **options):
    """Every step of a message that always fails in the same way."""
    steps, counts = [], Counts()
    while True:
        decision = decide(error, policy or Policy(), counts, **options)
        if decision.action in ("dead", "drop"):
            return [*steps, (decision.action, decision.reason)]
        steps.append((decision.action, decision.delay))
        counts = decision.counts


def caused(outer, inner):
    outer.__cause__ = inner
    return outer


REQUEUES = [("requeue", delay) for delay in (1, 10, 60, 600, 3600)]


def test_default_lives():
    assert life(Retry()) == [("retry", 0.1), ("retry", 0.2), ("retry", 0.3), *REQUEUES, ("dead", "exhausted")]
    assert life(Requeue()) == [*REQUEUES, ("dead", "exhausted")]
    assert life(Drop()) == [("drop", "rejected")]
    assert life(DeadLetter()) == [("dead", "rejected")]
    assert life(KeyError()) == [("requeue", 1), ("dead", "unexpected")]
    assert life(asyncio.CancelledError()) == life(SystemExit()) == life(KeyError())


@pytest.mark.parametrize(
    ("reason", "policy", "expected"),
    [
        ("timeout", Policy(), [*REQUEUES, ("dead", "timeout")]),
        ("unhandled", Policy(), [*REQUEUES, ("dead", "unhandled")]),
        ("unhandled", Policy(unhandled=DeadLetter), [("dead", "unhandled")]),
        ("invalid", Policy(), [("dead", "invalid")]),
        ("invalid", Policy(invalid=Drop), [("drop", "invalid")]),
        ("undecodable", Policy(invalid=Drop, drop_on=Exception), [("dead", "undecodable")]),
    ],
)
def test_faults_that_the_worker_finds(reason, policy, expected):
    assert life(Exception(), policy, reason=reason) == expected


@pytest.mark.parametrize(("delay", "delays", "times"), [(2, (3, 3), 3), (0, (1, 2), 3), (99, (1,), 1), (5, (), 1)])
def test_own_delay_goes_on_until_the_total_is_spent(delay, delays, times):
    steps = life(Requeue(delay=delay), Policy(requeue_delays=delays))
    assert steps == [("requeue", delay)] * times + [("dead", "exhausted")]


def test_unexpected_requeues_are_counted_apart():
    used_up = Counts(requeues=5)
    assert decide(KeyError(), Policy(), used_up).counts == Counts(requeues=5, unexpected=1)
    assert decide(Requeue(), Policy(), Counts(unexpected=1)).delay == 1


@pytest.mark.parametrize("error", [Retry(), Requeue(), Requeue(delay=3), KeyError()])
def test_an_outage_charges_nothing(error):
    used_up = Counts(retries=3, requeues=5, unexpected=1, waited=10_000)
    decision = decide(error, Policy(), used_up, outage=True)
    assert (decision.action, decision.counts) == ("requeue", used_up)


def test_only_causes_are_followed_and_the_outermost_wins():
    policy = Policy(drop_on=KeyError, dead_letter_on=ValueError)
    assert classify(caused(RuntimeError(), KeyError()), policy)[0] is Drop
    assert classify(caused(ValueError(), KeyError()), policy)[0] is DeadLetter
    during = RuntimeError()
    during.__context__ = Drop()
    assert classify(during, policy)[0] is None
    circle = RuntimeError()
    assert classify(caused(circle, circle), policy)[0] is None


def test_rules_come_before_defaults_and_the_closest_wins():
    assert classify(caused(ConnectionError(), KeyError()), Policy(drop_on=KeyError))[0] is Drop
    policy = Policy(dead_letter_on=OSError, drop_on=FileNotFoundError, requeue_on=lambda error: error.errno == 5)
    assert classify(FileNotFoundError(), policy)[0] is Drop
    assert classify(ConnectionError(), policy)[0] is DeadLetter
    assert classify(OSError(5, "I/O"), policy)[0] is Requeue
    assert classify(KeyError(), policy)[0] is None


def test_a_failing_predicate_is_no_match(caplog):
    assert classify(KeyError(), Policy(drop_on=lambda error: 1 / 0))[0] is None
    assert "predicate" in caplog.text


@pytest.mark.parametrize(
    ("members", "expected"),
    [([Drop(), Drop()], Drop), ([Drop(), KeyError()], None), ([Drop(), TimeoutError()], Retry)],
)
def test_a_group_is_dropped_only_if_all_its_members_are(members, expected):
    assert classify(ExceptionGroup("", [ExceptionGroup("", members)]), Policy())[0] is expected


def sqlite_error(text):
    driver = sqlite3.OperationalError(text)
    return caused(sqlalchemy.exc.OperationalError("select", {}, driver), driver)


@pytest.mark.parametrize(
    "error",
    [
        ConnectionResetError(),
        TimeoutError(),
        socket.gaierror(),
        OSError(errno.EHOSTUNREACH, "no route"),
        httpx.ConnectError(""),
        httpx.ReadTimeout(""),
        httpx.RemoteProtocolError(""),
        requests.ConnectionError(),
        requests.ReadTimeout(),
        aiohttp.ServerDisconnectedError(),
        redis.ConnectionError(),
        redis.TimeoutError(),
        redis.BusyLoadingError(),
        sqlalchemy.exc.OperationalError("select", {}, Exception()),
        sqlalchemy.exc.TimeoutError(),
        sqlalchemy.exc.DBAPIError("select", {}, Exception(), connection_invalidated=True),
        sqlite_error("database is locked"),
        psycopg.errors.AdminShutdown(),
        asyncpg.ConnectionDoesNotExistError(),
        asyncpg.CannotConnectNowError(),
        asyncpg.DeadlockDetectedError(),
        asyncpg.InterfaceError("connection is closed"),
        django.db.OperationalError(),
    ],
    ids=lambda error: f"{type(error).__module__}.{type(error).__name__}",
)
def test_connection_and_timeout_errors_are_retried(error):
    assert classify(error, Policy())[0] is Retry


@pytest.mark.parametrize(
    "error",
    [
        FileNotFoundError(),
        httpx.HTTPStatusError("404", request=None, response=None),
        httpx.UnsupportedProtocol(""),
        requests.HTTPError(),
        redis.ResponseError(),
        sqlalchemy.exc.IntegrityError("insert", {}, Exception()),
        sqlite_error("no such table: invoices"),
        psycopg.errors.UniqueViolation(),
        asyncpg.InterfaceError("the server expects 2 arguments"),
        django.db.IntegrityError(),
    ],
    ids=lambda error: f"{type(error).__module__}.{type(error).__name__}",
)
def test_other_errors_of_those_libraries_are_not(error):
    assert classify(error, Policy())[0] is None


def test_an_override_changes_only_the_fields_that_it_names():
    merged = Policy(timeout=5, drop_on=KeyError, unexpected_requeues=3).overridden_by(Policy(timeout=600))
    assert (merged.timeout, merged.drop_on, merged.unexpected_requeues) == (600, (KeyError,), 3)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"retry_delay": (1,)}, "did you mean 'retry_delays'"),
        ({"retry_delays": 5}, "sequence of seconds"),
        ({"requeue_delays": (8 * 86400,)}, "7 days"),
        ({"requeue_delays": (float("nan"),)}, "seconds"),
        ({"drop_on": (KeyError(),)}, "exception types and predicates"),
        ({"drop_on": (dict,)}, "exception types and predicates"),
        ({"invalid": Requeue}, "DeadLetter or Drop"),
        ({"timeout": 0}, "positive"),
        ({"unexpected_requeues": -1}, "whole number"),
    ],
)
def test_a_bad_option_names_its_cure(options, text):
    with pytest.raises(UsageError, match=text):
        Policy(**options)
