import asyncio
import json

import pytest

from leveret import UsageError
from leveret.integrations.sql.database import engine_at
from tests.sql.shop import on
from tests.sql.test_outbox import amounts, sink
from tests.support.bus import take
from tests.support.ports import reserved_port
from tests.support.waiting import until
from tests.tools.commands import ended, leveret, started


@on("postgresql+asyncpg")
async def test_it_relays_until_stopped_and_shows_what_is_refused(shop, vhost):
    await sink(vhost.url)
    await shop.publish(1, exchange="nowhere")
    await shop.publish(2)
    database = {"LEVERET_DATABASE_URL": str(shop.url)}
    async with started("outbox", "--url", vhost.url, **database) as relay:
        assert amounts(await take(vhost.url, "sink")) == [2]
        relay.terminate()
        stopped = await ended(relay)
    assert stopped.code == 0
    assert "stopped after 1 message" in stopped.err

    await shop.publish(3)
    for_people, for_scripts = await asyncio.gather(
        leveret("outbox", "--status", **database), leveret("outbox", "--status", "--json", **database)
    )
    assert (for_people.code, for_scripts.code) == (1, 1)
    assert for_people.out.startswith("1 waiting, 1 refused, since 20")
    assert "no exchange 'nowhere'" in json.loads(for_scripts.out)["error"]


@on("sqlite")
async def test_a_refused_login_ends_the_command_but_not_an_embedded_relay(shop, vhost, caplog):
    await sink(vhost.url)
    await shop.publish(1)
    url = vhost.add_user(password="right-secret")
    user, wrong = url.split("//")[1].split(":")[0], url.replace("right", "wrong")
    refused = await leveret("outbox", shop.url, "--url", wrong)
    assert refused.code == 1
    assert "secret" not in refused.err and "Traceback" not in refused.err

    async with shop.outbox.relay(shop.engine, wrong):
        await until(lambda: "held up" in caplog.text)
        vhost.api("PUT", f"users/{user}", {"password": "wrong-secret", "tags": ""})
        await take(vhost.url, "sink")


@pytest.mark.parametrize(
    ("database", "code", "cause"),
    [
        ("postgresql+asyncpg://user:hunter2@127.0.0.1:{port}/db", 1, "cannot be read"),
        ("sqlite:///{folder}/empty.db", 2, "no table 'leveret_outbox'"),
    ],
)
async def test_a_bad_database_is_one_line_without_its_password(tmp_path, database, code, cause):
    with reserved_port() as port:
        result = await leveret("outbox", database.format(port=port, folder=tmp_path), "--status")
    assert (result.code, len(result.err.splitlines())) == (code, 1)
    assert cause in result.err
    assert "hunter2" not in result.err


@pytest.mark.parametrize(
    ("database", "cause"),
    [("user:hunter2@host", "should be like"), ("postgresql+pg8000://user:hunter2@/db", "driver is missing")],
)
async def test_a_bad_url_is_misuse_and_keeps_its_password(database, cause):
    with pytest.raises(UsageError, match=cause) as failure:
        async with engine_at(database):
            pass
    assert "hunter2" not in str(failure.value)
