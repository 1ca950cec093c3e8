from functools import partial

import pika.channel
from eventail.async_service.pika import Service

from bench.task import KEY, QUEUE, SERVICE, SINK_KEY


def consume(task, meter):
    class Consumer(Service):
        PREFETCH_COUNT = task.prefetch if task.tuned else Service.PREFETCH_COUNT

        def setup_queue(self, exchange_name):
            """It would declare a classic queue."""
            declared = partial(self.on_queue_declareok, exchange_name=exchange_name)
            self._channel.queue_declare(QUEUE, passive=True, callback=declared)

        def handle_event(self, event, payload, conversation_id, meta):
            if task.relay:
                self.publish_event(SINK_KEY, payload, conversation_id)
            else:
                meter.saw(payload["sent_at"])

    meter.watch(pika.channel.Channel, pika.channel.Channel)
    consumer = Consumer([task.url], [KEY], [], SERVICE)
    consumer.use_json()
    consumer.run()
