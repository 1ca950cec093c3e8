"""Callbacks on pika's own loop, with pipelined confirms."""

import time

import msgspec
import pika

from bench.task import EXCHANGE, QUEUE, SINK_KEY, Order, order

DECODER = msgspec.json.Decoder(Order)
PERSISTENT = pika.BasicProperties(content_type="application/json", delivery_mode=2)


class Publisher:
    def __init__(self, channel, confirmed):
        self.unconfirmed = {}
        self._channel = channel
        self._confirmed = confirmed
        self._number = 0
        channel.confirm_delivery(self._answered)

    def send(self, payload, token):
        self._number += 1
        self.unconfirmed[self._number] = token
        self._channel.basic_publish(EXCHANGE, SINK_KEY, msgspec.json.encode(payload), PERSISTENT)

    def _answered(self, frame):
        if not isinstance(frame.method, pika.spec.Basic.Ack):
            raise RuntimeError("the broker nacked a message")
        last = frame.method.delivery_tag
        for number in range(next(iter(self.unconfirmed)) if frame.method.multiple else last, last + 1):
            if number in self.unconfirmed:
                self._confirmed(self.unconfirmed.pop(number))


def consume(task, meter):
    def start(channel):
        def receive(_, delivery, properties, body):
            order = DECODER.decode(body)
            if task.relay:
                publisher.send(order, delivery.delivery_tag)
            else:
                meter.saw(order.sent_at)
                channel.basic_ack(delivery.delivery_tag)

        publisher = Publisher(channel, channel.basic_ack)
        channel.basic_qos(prefetch_count=task.prefetch, callback=lambda _: channel.basic_consume(QUEUE, receive))

    meter.watch(pika.channel.Channel, pika.channel.Channel)
    _run(task, start)


def publish(task, meter):
    def start(channel):
        def confirmed(sent_at):
            meter.count += 1
            meter.saw(sent_at)
            if (now := time.monotonic()) < meter.deadline:
                publisher.send(payload, now)
            elif not publisher.unconfirmed:
                meter.stop()

        publisher, payload = Publisher(channel, confirmed), order()
        meter.start()
        for _ in range(task.in_flight):
            publisher.send(payload, time.monotonic())

    _run(task, start)


def _run(task, start):
    pika.SelectConnection(pika.URLParameters(task.url), lambda it: it.channel(on_open_callback=start)).ioloop.start()
