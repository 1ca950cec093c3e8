"""Counts and times messages inside a contender's process, in the same way for every library."""

import asyncio
import json
import os
import threading
import time

from bench.results import percentile
from bench.usage import peak_mb

WARM_UP = 0.1  # the share of latencies that is left out


class Meter:
    def __init__(self, task, output):
        self.count = 0
        self.latencies = []
        self._task = task
        self._output = output
        self._timer = None
        self._reported = threading.Lock()

    def watch(self, consumer, acker, ack="basic_ack"):
        """Start the clock at the library's last basic.consume before any ack, and count each ack.

        So a message counts when it is acked, not when its handler returns.
        """
        real_consume, real_ack, last = consumer.basic_consume, getattr(acker, ack), self._task.count

        def timed_consume(*args, **kwargs):
            if not self.count:
                self.start()
                self._stop_in_time()
            return real_consume(*args, **kwargs)

        def counted_ack(*args, **kwargs):
            self.count += 1
            if self.count == last:
                self.stop()
            return real_ack(*args, **kwargs)

        consumer.basic_consume = timed_consume
        setattr(acker, ack, counted_ack)

    def saw(self, sent_at):
        if sent_at:
            self.latencies.append(time.monotonic() - sent_at)

    async def handle(self, order):
        """The body of every async handler."""
        if order.sent_at:
            self.saw(order.sent_at)
        if order.wait:
            await asyncio.sleep(order.wait)

    async def drive(self, send):
        """Keep `in_flight` calls of `send` going until the time is up."""

        async def repeat():
            while (started := time.monotonic()) < self.deadline:
                await send()
                self.latencies.append(time.monotonic() - started)

        await send()  # connections and channels open on first use
        self.start()
        await asyncio.gather(*(repeat() for _ in range(self._task.in_flight)))
        self.count = len(self.latencies)
        self.stop()

    def drive_blocking(self, send):
        send()
        self.start()
        while (started := time.monotonic()) < self.deadline:
            send()
            self.saw(started)
            self.count += 1
        self.stop()

    def until_deadline(self, payload):
        self.start()
        while time.monotonic() < self.deadline:
            yield from [payload] * 100

    def start(self):
        self._idle_mb = peak_mb()
        self._started, self._cpu_before = time.monotonic(), time.process_time()
        self.deadline = self._started + self._task.seconds

    def stop(self):
        count, seconds, cpu = self.count, time.monotonic() - self._started, time.process_time() - self._cpu_before
        if not self._reported.acquire(blocking=False):
            return
        reading = {"count": count, "seconds": seconds, "cpu": cpu, "peak_mb": peak_mb(), "idle_mb": self._idle_mb}
        if steady := self.latencies[int(len(self.latencies) * WARM_UP) :]:
            reading |= {f"p{percent}_ms": percentile(steady, percent) * 1000 for percent in (50, 99)}
        os.write(self._output, json.dumps(reading).encode() + b"\n")

    def _stop_in_time(self):
        if self._timer:
            self._timer.cancel()
        self._timer = threading.Timer(self._task.seconds, self.stop)
        self._timer.daemon = True
        self._timer.start()
