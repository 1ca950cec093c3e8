"""One worker process, with its default 8 threads. Confirms are turned on."""

import threading

import dramatiq
import msgspec
import pika.channel
from dramatiq.brokers.rabbitmq import RabbitmqBroker

from bench.task import QUEUE, QUORUM, SINK, order


class QuorumBroker(RabbitmqBroker):
    def _build_queue_arguments(self, queue_name):
        """It would declare classic queues."""
        return QUORUM


def consume(task, meter):
    broker, sink = _broker(task)

    @dramatiq.actor(broker=broker, queue_name=QUEUE)
    def handle(order):
        if task.relay:
            sink.send(order)
        else:
            meter.saw(order["sent_at"])

    meter.watch(pika.channel.Channel, pika.channel.Channel)
    worker = dramatiq.Worker(broker, queues={QUEUE})
    if task.tuned:
        worker.queue_prefetch = task.prefetch
    broker.emit_after("process_boot")
    worker.start()
    threading.Event().wait()


def publish(task, meter):
    (_, sink), payload = _broker(task), msgspec.to_builtins(order())
    meter.drive_blocking(lambda: sink.send(payload))


def _broker(task):
    broker = QuorumBroker(url=task.url, confirm_delivery=task.tuned)
    return broker, dramatiq.actor(lambda order: None, actor_name=SINK, queue_name=SINK, broker=broker)
