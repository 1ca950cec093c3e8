import traceback

import pytest

from leveret import Client, UsageError
from leveret.broker import split_urls
from leveret.broker.rabbitmq.url import parse_url


@pytest.mark.parametrize(
    ("path", "vhost"), [("", "/"), ("/", "/"), ("//", "/"), ("/%2F", "/"), ("/prod", "prod"), ("/%2Fprod", "/prod")]
)
def test_vhosts(path, vhost):
    assert parse_url(f"amqp://host{path}").virtual_host == vhost


def test_a_password_is_decoded_exactly_once():
    assert parse_url("amqp://u:p%40ss%2Fw%23rd%3A%25+%3F%2541@host/").credentials.password == "p@ss/w#rd:%+?%41"


def test_pikas_options():
    assert parse_url("amqp://host/?heartbeat=2").heartbeat == 2


def test_a_cluster_and_the_defaults(monkeypatch):
    assert split_urls(None) == ["amqp://guest:guest@localhost:5672/"]
    monkeypatch.setenv("LEVERET_URL", "amqp://u:a,b@one, amqps://two\n")
    assert split_urls(None) == ["amqp://u:a,b@one", "amqps://two"]


@pytest.mark.parametrize(
    ("url", "cure"),
    [
        ("amqp://u:p@ss/w#rdSECRET:%+?@host/", "percent-encode"),
        ("amqp://u:SECRET/x@host/", "percent-encode"),
        ("amqp://u:12/SECRET@host/", "percent-encode"),
        ("amqp://u:12?SECRET@host/", "percent-encode"),
        ("amqp://u:SECRET@host//prod", "percent-encode"),
        ("amqp://u:SECRET@one,two/", "whole URL"),
        ("redis://u:SECRET@host/", "amqp://"),
        ("u:SECRET@host", "amqp://"),
        ("amqp://u:SECRET@host/?hartbeat=1", "unknown option 'hartbeat'"),
        ("amqps://host/?ssl_options={'password':SECRET", "ssl_options"),
        ("amqp://u:SECRET@host/?cacertfile=ca.pem", "amqps://"),
        ("amqps://u:SECRET@host/?cacertfile=missing.pem", "missing.pem"),
    ],
)
def test_a_bad_url_fails_before_connecting_and_keeps_its_secret(url, cure):
    with pytest.raises(UsageError, match=cure) as caught:
        Client(url)
    assert "SECRET" not in "".join(traceback.format_exception(caught.value))
