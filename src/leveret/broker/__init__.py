"""The brokers behind one interface, and the only layer that knows pika."""

import os
import re
import ssl
from collections.abc import Sequence

from leveret.broker.interface import Broker
from leveret.broker.memory import MemoryBroker
from leveret.broker.rabbitmq import RabbitBroker
from leveret.errors import UsageError

DEFAULT_URL = "amqp://guest:guest@localhost:5672/"

Url = str | Sequence[str] | Broker | None


def split_urls(url: str | Sequence[str] | None) -> list[str]:
    if url is None:
        url = os.environ.get("LEVERET_URL") or DEFAULT_URL
    # Only a comma before a scheme separates: passwords and query options may hold commas too.
    urls = re.split(r",\s*(?=\w+://)", url.strip(", \r\n")) if isinstance(url, str) else url
    if not isinstance(urls, Sequence) or not urls or not all(isinstance(each, str) for each in urls):
        raise UsageError("url must be a string, or a list of strings for a cluster")
    return [each.strip() for each in urls]


def open_broker(url: Url = None, tls: ssl.SSLContext | None = None) -> Broker:
    """Check the URLs and choose the broker. Nothing connects yet."""
    if isinstance(url, Broker):
        return url
    urls = split_urls(url)
    if len(urls) == 1 and urls[0].startswith("memory://"):
        return MemoryBroker.named(urls[0])
    return RabbitBroker(urls, tls)
