"""Tuned: no access log, and msgspec in place of pydantic."""

import asyncio
import ssl
from uuid import uuid4

import aiormq
import msgspec
from fast_depends.msgspec import MsgSpecSerializer
from faststream.rabbit import Channel, ExchangeType, QueueType, RabbitBroker, RabbitExchange, RabbitMessage, RabbitQueue
from faststream.security import BaseSecurity

from bench.task import COMMANDS, EXCHANGE, KEY, QUEUE, SINK_KEY, Order, order

EVENTS = RabbitExchange(EXCHANGE, ExchangeType.TOPIC, durable=True)


async def consume(task, meter):
    Model = task.order_type()

    async def handle(order: Model):
        await meter.handle(order)

    def handle_in_thread(order: Model):
        meter.saw(order.sent_at)

    async def relay(order: Model):
        await broker.publish(order, exchange=EVENTS, routing_key=SINK_KEY, persist=True)

    broker = _broker(task)
    subscribe = broker.subscriber(RabbitQueue(QUEUE, QueueType.QUORUM, durable=True, routing_key=KEY), EVENTS)
    subscribe(relay if task.relay else handle_in_thread if task.handler == "def" else handle)
    meter.watch(aiormq.Channel, aiormq.Channel)
    await broker.start()
    await asyncio.Future()


async def publish(task, meter):
    payload = order()
    async with _broker(task) as broker:
        await meter.drive(lambda: broker.publish(payload, exchange=EVENTS, routing_key=SINK_KEY, persist=True))


async def serve(task, meter):
    broker = _broker(task)

    @broker.subscriber(RabbitQueue(COMMANDS, QueueType.QUORUM, durable=True))
    async def echo(order: Order) -> Order:
        return order

    await broker.start()
    await asyncio.Future()


async def call(task, meter):
    async def request():
        reply = await broker.request(payload, COMMANDS, persist=True)
        msgspec.json.decode(reply.body, type=Order)

    payload = order()
    async with _broker(task) as broker:
        await meter.drive(request)


async def call_with_reply_queue(task, meter):
    """`request` takes a lock, so concurrent calls need a reply queue and matching by hand."""
    broker, payload, waiting = _broker(task), order(), {}

    @broker.subscriber(RabbitQueue("replies", durable=True))
    async def receive(order: Order, message: RabbitMessage):
        waiting.pop(message.correlation_id).set_result(order)

    async def request():
        id = uuid4().hex
        reply = waiting[id] = asyncio.Future()
        await broker.publish(payload, COMMANDS, persist=True, reply_to="replies", correlation_id=id)
        await reply

    await broker.start()
    await meter.drive(request)


def _broker(task):
    if not task.tuned:
        return RabbitBroker(task.url)
    options = {"serializer": MsgSpecSerializer()} if task.model == "msgspec" else {}
    if task.tls_ca:
        options["security"] = BaseSecurity(ssl.create_default_context(cafile=task.tls_ca))
    return RabbitBroker(task.url, logger=None, default_channel=Channel(prefetch_count=task.prefetch), **options)
