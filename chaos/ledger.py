"""What really came out of the relay, read with plain pika. Nothing here uses Leveret."""

import json
import threading
import time
from collections import Counter
from contextlib import suppress
from itertools import cycle

import pika
from pika.exceptions import AMQPError

QUEUE = "ledger"
ACK_EVERY = 200


class Ledger:
    """Reads in a thread of its own, straight from whichever node is up."""

    def __init__(self, urls):
        self.copies = Counter()  # by the order's id
        self.requeued = set()
        self.furthest = Counter()  # by publisher; unlike a count, it advances past lost orders
        self.last_arrival = time.monotonic()
        self._urls = urls
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._read, name="ledger", daemon=True)

    def __enter__(self):
        with pika.BlockingConnection(pika.URLParameters(self._urls[0])) as connection:
            channel = connection.channel()
            channel.exchange_declare("events", "topic", durable=True)
            channel.queue_declare(QUEUE, durable=True, arguments={"x-queue-type": "quorum", "x-delivery-limit": 10**9})
            channel.queue_bind(QUEUE, "events", "relayed")
        self._thread.start()
        return self

    def __exit__(self, *exc_info):
        self._stop.set()
        self._thread.join(5)

    def record(self, body, redelivered):
        output = json.loads(body)
        order = output["order"]
        if redelivered and order in self.copies:
            return  # this reader lost its node: no duplicate of the relay's making
        self.copies[order] += 1
        if output["attempt"] > 1:
            self.requeued.add(order)
        publisher, _, number = order.partition(":")
        self.furthest[publisher] = max(self.furthest[publisher], int(number) + 1)
        self.last_arrival = time.monotonic()

    def _read(self):
        for url in cycle(self._urls):
            with suppress(AMQPError, OSError), pika.BlockingConnection(pika.URLParameters(url)) as connection:
                self._consume(connection.channel())
            if self._stop.wait(0.1):
                return

    def _consume(self, channel):
        channel.basic_qos(prefetch_count=5 * ACK_EVERY)
        received = acked = 0
        for method, _, body in channel.consume(QUEUE, inactivity_timeout=0.2):
            if method:
                self.record(body, method.redelivered)
                received = method.delivery_tag
            if received - acked >= (ACK_EVERY if method else 1):
                channel.basic_ack(received, multiple=True)
                acked = received
            if self._stop.is_set():
                return
