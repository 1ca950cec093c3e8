import re

import pytest
from fastapi import FastAPI

from leveret.console import create_app
from leveret.console.guard import REQUEST_BYTES
from leveret.errors import UsageError
from tests.console.serving import TOKEN
from tests.dead.letters import DEAD

DISCARD, ALL = "/api/dead/billing/discard", {"all": True}


def operations(site):
    for path, methods in site.get("/api/openapi.json")["paths"].items():
        yield from ((method, re.sub(r"{\w+}", "billing", path)) for method in methods)


def signed_in(site):
    browser = site.client()
    csrf = re.search(r'name="csrf" content="(\w+)"', browser.get("/live", params={"token": TOKEN}).text)[1]
    return browser, {"x-leveret-csrf": csrf}


def test_everything_needs_the_token(site):
    site.with_dead_letters(1).serve()
    pages = "/", "/dead/billing/letters", "/map", "/docs", "/api/openapi.json", "/static/console.js", "/nothing"
    stranger, mistaken = site.client(), site.client({"authorization": f"Bearer {TOKEN}x"})

    for method, path in [*operations(site), *(("get", each) for each in pages)]:
        for answer in (
            stranger.request(method, path),
            stranger.request(method, path, params={"token": "é" * 20}),
            mistaken.request(method, path),
        ):
            assert answer.status_code == 401, path
            assert site.url not in answer.text
            assert "csrf" not in answer.text
    assert stranger.post(DISCARD, params={"token": TOKEN}, json=ALL).status_code == 401


def test_the_link_sets_a_cookie_that_is_not_the_token(site):
    site.serve(inside=FastAPI(), prefix="/ops")
    answer = site.client().get("/", params={"token": TOKEN})

    assert answer.status_code == 200
    assert answer.headers["set-cookie"].endswith("; Path=/ops; HttpOnly; SameSite=Lax")
    assert TOKEN not in answer.headers["set-cookie"] + answer.text
    assert "default-src 'none'; script-src 'self';" in answer.headers["content-security-policy"]
    assert answer.headers["cache-control"] == "no-store"


def test_a_browser_changes_things_only_from_the_consoles_own_pages(site):
    browser, proof = signed_in(site.with_dead_letters(1).serve(inside=FastAPI(), prefix="/ops"))
    for headers in (
        {},
        {"x-leveret-csrf": "0" * 64},
        proof | {"origin": "http://127.0.0.1:1"},
        proof | {"origin": "null"},
        proof | {"sec-fetch-site": "same-site"},
        proof | {"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"},
    ):
        assert browser.post(DISCARD, json=ALL, headers=headers).status_code == 403, headers
    assert site.get("/api/jobs") == []

    refused = site.client().get("/", headers={"sec-fetch-site": "cross-site", "sec-fetch-dest": "iframe"})
    assert refused.status_code == 403
    assert proof["x-leveret-csrf"] not in refused.text
    assert browser.get("/", headers={"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"}).status_code == 200
    own = {"origin": site.base.removesuffix("/ops"), "sec-fetch-site": "same-origin"}
    assert browser.post(DISCARD, json=ALL, headers=proof | own).status_code == 202


def test_it_answers_only_to_known_names(site):
    site.serve(hosts=["Ops.Example.com"])
    known, unknown = ("localhost:1", "[::1]:80", "ops.example.com"), ("example.com", "localhost.example.com", "a@::1")
    statuses = [site.api.get("/api/jobs", headers={"host": each}).status_code for each in known + unknown]
    assert statuses == [200] * 3 + [421] * 3


def test_read_only_refuses_every_change(site):
    site.with_dead_letters(1).serve(read_only=True)
    changes = [path for method, path in operations(site) if method != "get"]
    assert {site.api.post(path, json=ALL).status_code for path in changes} == {403}
    assert site.get("/api/dead/billing/groups")["total"] == site.depth(DEAD) == 1


@pytest.mark.parametrize("states_its_length", [True, False])
def test_a_request_past_the_limit_is_refused(site, states_its_length):
    parts = [b'{"key": "a", "body": "', b"1" * REQUEST_BYTES, b'"}']
    content = b"".join(parts) if states_its_length else iter(parts)
    answer = site.serve().api.post("/api/events", content=content, headers={"content-type": "application/json"})
    assert (answer.status_code, "2 MiB" in answer.json()["detail"]) == (413, True)


@pytest.mark.parametrize(
    "options", [{"token": ""}, {"token": None}, {"token": "short"}, {"hosts": "ops"}, {"hosts": ["https://ops/"]}]
)
def test_unusable_options_fail_at_once(options):
    with pytest.raises(UsageError):
        create_app("memory://", **{"token": TOKEN} | options)
