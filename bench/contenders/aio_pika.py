import asyncio

import aio_pika
import aiormq
import msgspec

from bench.task import EXCHANGE, QUEUE, SINK_KEY, Order, order

DECODER = msgspec.json.Decoder(Order)


async def consume(task, meter):
    async def receive(message):
        order = DECODER.decode(message.body)
        await (_send(exchange, order) if task.relay else meter.handle(order))
        await message.ack()

    channel, exchange = await _connect(task)
    await channel.set_qos(task.prefetch)
    meter.watch(aiormq.Channel, aiormq.Channel)
    await (await channel.get_queue(QUEUE)).consume(receive)
    await asyncio.Future()


async def publish(task, meter):
    payload = order()
    _, exchange = await _connect(task)
    await meter.drive(lambda: _send(exchange, payload))


async def _connect(task):
    channel = await (await aio_pika.connect(task.url)).channel(publisher_confirms=True)
    return channel, await channel.get_exchange(EXCHANGE)


def _send(exchange, payload):
    message = aio_pika.Message(msgspec.json.encode(payload), content_type="application/json", delivery_mode=2)
    return exchange.publish(message, SINK_KEY)
