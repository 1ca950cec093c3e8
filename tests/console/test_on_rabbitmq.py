"""An operator's work, in Chromium and on RabbitMQ."""

from dataclasses import dataclass
from urllib.parse import urlsplit

from playwright.sync_api import expect

from leveret import Policy, Service
from tests.console.serving import TOKEN
from tests.dead.letters import DEAD, EVENTS
from tests.migration.support import fill, old_queue
from tests.support.management import amqp_address
from tests.support.ports import reserved_port
from tests.support.waiting import wait_until


@dataclass
class Usage:
    vm: str
    hours: int


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def confirm(page, question, note=None):
    expect(page.locator("dialog")).to_contain_text(question)
    if note:
        page.get_by_label("Note for the history").fill(note)
    page.locator("#confirm-go").click()


def test_find_the_cause_edit_one_and_replay_the_rest(real, vhost, page):
    billing, tariffs, billed = Service("billing", policy=Policy(unexpected_requeues=0)), {"vm-0": 2}, {}

    @billing.event()
    async def charge(usage: Usage):
        billed[usage.vm] = usage.hours * tariffs[usage.vm]

    real.enter(billing.running(vhost.url))
    vhost.publish("events", "Usage", b'{"vm": "vm-0", "hours": "three"}', content_type="application/json")
    for number in (1, 2, 3):
        vhost.publish("events", "Usage", b'{"vm": "vm-%d", "hours": 1}' % number)
    wait_until(lambda: vhost.depth(DEAD) == 4)

    page.goto(f"{real.serve().base}/?token={TOKEN}")
    page.locator("#services a[href$='/billing/letters']").click()
    causes = page.locator(".causes li")
    expect(causes.locator(".share")).to_have_text(["3", "1"])
    assert (vhost.depth(DEAD), vhost.consumers(DEAD)) == (4, 0)  # the open page hides nothing

    causes.get_by_role("link", name="InvalidPayload").click()
    expect(page.locator(".letters tbody tr")).to_have_count(1)
    page.locator(".letters").get_by_role("link", name="Usage").click()
    press(page, "Edit")
    link, editor = page.url, page.get_by_label("The corrected body")
    editor.fill('{"vm": "vm-0", "hours": 3')
    press(page, "Review and replay")
    expect(page.locator("#editor .error")).to_contain_text("not JSON")
    editor.fill('{"vm": "vm-0", "hours": 3}')
    press(page, "Review and replay")
    expect(page.locator(".diff .good")).to_have_text('+  "hours": 3')
    confirm(page, "Replay this correction?", "spelt out by the meter")
    expect(page.locator(".notice.good")).to_contain_text("Corrected 1 dead letter")
    wait_until(lambda: billed == {"vm-0": 6})

    tariffs |= {"vm-1": 10, "vm-2": 20, "vm-3": 30}
    page.locator("tbody tr", has_text="vm-2").get_by_role("checkbox").check()
    press(page, "Replay selected")
    confirm(page, "Replay 1 dead letter?")
    expect(causes.locator(".share")).to_have_text(["2"])
    wait_until(lambda: billed == {"vm-0": 6, "vm-2": 20})
    press(causes, "Replay")
    confirm(page, "Replay 2 dead letters?")
    expect(page.get_by_role("heading", name="No dead letters")).to_be_visible()
    wait_until(lambda: billed == {"vm-0": 6, "vm-1": 10, "vm-2": 20, "vm-3": 30})

    page.goto(link)
    expect(page.locator("#history")).to_contain_text("spelt out by the meter")


def test_discard_and_undo(real, vhost, page):
    real.with_dead_letters(6).serve()
    page.goto(f"{real.base}/dead/billing/letters?token={TOKEN}")

    press(page.locator(".causes li", has_text="KeyError"), "Discard")
    confirm(page, "Discard 4 dead letters?")
    expect(page.locator("#causes-title")).to_have_text("2 dead letters, 1 cause")
    assert (vhost.depth(DEAD), vhost.depth(EVENTS)) == (2, 0)
    press(page, "Undo")
    confirm(page, "Undo this discard?")
    expect(page.locator("#causes-title")).to_have_text("6 dead letters, 2 causes")

    assert sorted(body for _, _, body in vhost.drain(DEAD)) == [b'{"n": %d}' % number for number in range(6)]


def test_migrate_a_queue(real, vhost, page, quick_migration):
    old_queue(vhost, "shop/orders")
    bodies = fill(vhost, 30, "shop/orders")
    page.goto(f"{real.serve().base}/migration?token={TOKEN}")

    page.get_by_role("link", name="See the plan").click()
    expect(page.locator("#plan")).to_contain_text("order.#")
    page.get_by_label("The quorum queue's name").fill("orders.v2")
    expect(page.get_by_role("button", name="Start the migration")).to_be_disabled()
    press(page, "Update the plan")
    press(page, "Start the migration")
    confirm(page, "named orders.v2")
    expect(page.locator(".notice.good")).to_contain_text("orders.v2 is a quorum queue", timeout=60_000)
    expect(page.locator("#report dd").first).to_have_text("30")

    vhost.publish("shop", "order.paid", b"later")
    assert vhost.queues() == ["orders.v2"]
    assert vhost.api("GET", "queues/{vhost}/orders.v2")["type"] == "quorum"
    assert [body for _, _, body in vhost.drain("orders.v2")] == [*bodies, b"later"]


def test_an_absent_broker_is_said_plainly_and_the_page_recovers(real, vhost, proxy, page, monkeypatch):
    host, port = amqp_address(vhost.url)
    monkeypatch.setenv("LEVERET_MANAGEMENT_URL", f"http://{host}:{port + 10000}")
    proxy.refuse()
    page.goto(f"{real.serve(proxy.url).base}/?token={TOKEN}")
    expect(page.get_by_role("heading", name="The broker is away")).to_be_visible()
    proxy.heal()
    expect(page.get_by_role("heading", name="No services yet")).to_be_visible()


def test_an_absent_management_api_is_said_plainly_and_without_passwords(real, vhost, monkeypatch):
    url = vhost.add_user()
    with reserved_port() as port:
        monkeypatch.setenv("LEVERET_MANAGEMENT_URL", f"http://someone:management-secret@127.0.0.1:{port}")
        real.with_dead_letters(1).serve(url)
        for path in ("/", "/dead", "/map", "/migration", "/api/overview", "/dead/billing/letters"):
            text = wait_until(lambda path=path: "Reading the" not in (got := real.api.get(path).text) and got)
            assert "cannot reach the management api" in text.lower(), path
            assert "management-secret" not in text
            assert urlsplit(url).password not in text

        real.serve(url, assume_no_limit=True)
        assert real.get("/api/dead/billing/groups")["total"] == 1
