"""Runs the files that docs/django.md shows."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest

from tests.support.postgres import Postgres
from tests.support.process import Leveret
from tests.support.waiting import wait_until

PAGE = Path(__file__).parents[2] / "docs/django.md"
PROJECT = {
    "shop/settings.py": """
import os
SECRET_KEY, ALLOWED_HOSTS, ROOT_URLCONF, INSTALLED_APPS = "test", ["testserver"], "shop.urls", ["orders"]
DATABASES = {"default": {
    "ENGINE": "django.db.backends.postgresql", "HOST": "127.0.0.1", "PORT": os.environ["DATABASE_PORT"],
    "NAME": "postgres", "USER": "postgres", "CONN_MAX_AGE": 600, "CONN_HEALTH_CHECKS": True,
}}
""",
    "shop/urls.py": """
from django.urls import path
from orders.views import place_order
urlpatterns = [path("orders", place_order)]
""",
    "orders/__init__.py": "",
    "orders/models.py": """
from django.db import models
class Order(models.Model):
    id = models.AutoField(primary_key=True)
    item = models.TextField()
    confirmed = models.BooleanField(default=False)
""",
    "visit.py": """
import sys, django
django.setup()
from django.core.management import call_command
from django.db import transaction
from django.test import Client
call_command("migrate", run_syncdb=True, verbosity=0)
with transaction.atomic():
    assert Client().post("/orders", {"item": "rolled back"}).status_code == 201
    transaction.set_rollback(True)
for item in sys.argv[1:]:
    assert Client().post("/orders", {"item": item}).status_code == 201
""",
}


@pytest.fixture
def postgres(monkeypatch):
    with Postgres() as server:
        monkeypatch.setenv("DATABASE_PORT", str(server.port))
        yield server


def test_the_recipe_publishes_what_commits_and_outlasts_a_restart_of_the_database(postgres, vhost, tmp_path):
    shown = dict(re.findall(r"```python\n# (\S+)\n(.*?)```", PAGE.read_text(), re.DOTALL))
    for name, source in (PROJECT | shown).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(source)
    confirmations = []

    def order(*items):
        environment = os.environ | {"DJANGO_SETTINGS_MODULE": "shop.settings", "LEVERET_URL": vhost.url}
        subprocess.run([sys.executable, "visit.py", *items], cwd=tmp_path, env=environment, check=True, timeout=60)
        expected = len(confirmations) + len(items)
        wait_until(lambda: confirmations.extend(vhost.drain("confirmations")) or len(confirmations) >= expected)

    with Leveret(tmp_path, "run", "orders.worker:orders", url=vhost.url) as worker:
        worker.says("is consuming")
        vhost.channel().queue_declare("confirmations", durable=True)
        vhost.channel().queue_bind("confirmations", "events", "OrderConfirmed")
        order("tea", "jam")
        postgres.stop()
        postgres.start()
        order("oats", "figs")
        assert worker.stop() == 0
        assert "retried" not in worker.output

    with psycopg.connect(postgres.url) as connection:
        rows = connection.execute("SELECT id, item FROM orders_order WHERE confirmed ORDER BY id").fetchall()
    assert [item for _, item in rows] == ["tea", "jam", "oats", "figs"]
    confirmations += vhost.drain("confirmations")
    assert sorted(json.loads(body)["order_id"] for *_, body in confirmations) == [id for id, _ in rows]
