"""Tuned: msgspec, and the batch publisher."""

import asyncio

import aiormq
import msgspec
from rabbitkit import AsyncBroker, RabbitConfig, RabbitQueue
from rabbitkit.core.config import BatchPublishConfig, ConnectionConfig, ConsumerConfig, PoolConfig
from rabbitkit.serialization.msgspec import MsgspecSerializer

from bench.task import EXCHANGE, QUEUE, SINK_KEY, Order, order


async def consume(task, meter):
    async def handle(order: Order) -> None:
        await meter.handle(order)

    async def relay(order: Order) -> None:
        await _send(broker, order)

    broker = _broker(task, publishes=task.relay)
    broker.subscriber(RabbitQueue(QUEUE, passive=True))(relay if task.relay else handle)
    meter.watch(aiormq.Channel, aiormq.Channel)
    await broker.start()
    await asyncio.Future()


async def publish(task, meter):
    broker, payload = _broker(task, publishes=True), order()
    await broker.start()
    await meter.drive(lambda: _send(broker, payload))


async def _send(broker, payload):
    outcome = await broker.publish(exchange=EXCHANGE, routing_key=SINK_KEY, body=msgspec.json.encode(payload))
    outcome.raise_for_status()


def _broker(task, publishes):
    options = {"consumer": ConsumerConfig(task.prefetch), "pool": PoolConfig(32)} if task.tuned else {}
    config = RabbitConfig(ConnectionConfig.from_url(task.url), **options)
    batching = BatchPublishConfig(flush_interval_ms=5) if publishes else None
    return AsyncBroker(config, serializer=MsgspecSerializer(), batch_config=batching)
