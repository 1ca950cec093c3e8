"""Tuned: late acks and confirms.

The thread pool, since prefork was slower on tasks this short, and solo stalls for seconds once its prefetch is full.
"""

import amqp
import msgspec
from celery import Celery
from celery.worker.consumer.delayed_delivery import DelayedDelivery
from kombu import Exchange, Queue

from bench.task import EXCHANGE, KEY, QUEUE, QUORUM, SINK, SINK_KEY, order


def consume(task, meter):
    app, sink = _app(task)

    @app.task(name="handle")
    def handle(order):
        if task.relay:
            sink.delay(order)
        else:
            meter.saw(order["sent_at"])

    # Nothing here uses its delay queues, which would only load the broker.
    DelayedDelivery.include_if = lambda *_: False
    meter.watch(amqp.Channel, amqp.Channel)
    quiet = ["--without-gossip", "--without-mingle", "--without-heartbeat"]
    app.worker_main(["worker", "--pool=threads", "--concurrency=1", f"--queues={QUEUE}", *quiet])


def publish(task, meter):
    (_, sink), payload = _app(task), msgspec.to_builtins(order())
    meter.drive_blocking(lambda: sink.delay(payload))


def _app(task):
    app, events = Celery(broker=task.url), Exchange(EXCHANGE, "topic")
    routes = {QUEUE: KEY, SINK: SINK_KEY}
    app.conf.task_queues = [Queue(name, events, key, queue_arguments=QUORUM) for name, key in routes.items()]
    app.conf.task_default_queue = SINK
    app.conf.worker_enable_remote_control = False
    if task.tuned:
        app.conf.update(
            task_acks_late=True,
            task_ignore_result=True,
            worker_prefetch_multiplier=task.prefetch,
            worker_disable_rate_limits=True,
            broker_transport_options={"confirm_publish": True},
        )

    @app.task(name=SINK)
    def sink(order):
        pass

    return app, sink
