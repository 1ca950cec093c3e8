"""Keeps worker processes running.

Each child holds one end of a socket pair. A byte down it asks for a graceful stop, its closing ends the
child at once, and the child's health and metrics come back up it.
"""

import asyncio
import json
import logging
import os
import signal
import socket
import sys
from collections import defaultdict
from contextlib import suppress

from leveret.cli.run.options import Options
from leveret.cli.run.probes import serving_probes
from leveret.clock import Clock, backoff, resolve
from leveret.sending.sender import Health
from leveret.worker.stats import Sample

log = logging.getLogger("leveret")

CHILD_LINE = "LEVERET_SUPERVISOR_FD"
STABLE_AFTER = 10
LONGEST_DELAY = 30
# Finding a message that kills its worker takes several restarts, and the queue waits meanwhile.
LONGEST_DELAY_AFTER_CRASH = 1
SILENT_AFTER = 10


class Supervisor:
    def __init__(self, options: Options, workers: int, reload: bool) -> None:
        self._options = options
        self._count = workers
        self._reload = reload
        self._clock = Clock()
        self._healths: dict[int, tuple[Health, float]] = {}
        self._samples: dict[int, list[Sample]] = {}
        self._totals: defaultdict[tuple[str, tuple[str, ...]], float] = defaultdict(float)  # of ended children
        self._stages: dict[int, str] = {}
        self._has_consumed = False
        self._exit_code = 0
        self._stop: asyncio.Future[None]
        self._restart: asyncio.Future[None]

    async def run(self) -> int:
        loop = asyncio.get_running_loop()
        self._stop, self._restart = loop.create_future(), loop.create_future()
        for each in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(each, self._on_signal, each)
        watching = asyncio.create_task(self._watch_files()) if self._reload else None
        async with serving_probes(self._options.http, self._health, self._all_samples):
            while not self._stop.done():
                await asyncio.gather(*(self._keep(number) for number in range(1, self._count + 1)))
                self._restart, self._has_consumed = loop.create_future(), False
        if watching:
            watching.cancel()
        return self._exit_code

    def _on_signal(self, number: int) -> None:
        if self._stop.done():
            os._exit(128 + number)
        self._stop.set_result(None)

    async def _keep(self, number: int) -> None:
        delays = backoff(0.1, LONGEST_DELAY)
        while not (self._stop.done() or self._restart.done()):
            started = self._clock.now()
            code = await self._run_child(number)
            stage = self._stages.pop(number, None)
            # Once any worker has consumed, the settings are right, and a failed start may be a passing outage.
            hopeless = stage == "mismatch" or (stage in (None, "failed") and not self._has_consumed)
            if self._stop.done():
                self._exit_code = self._exit_code or (0 if code in (0, -signal.SIGTERM) else 1)
            elif hopeless and self._reload:
                log.error("worker %d cannot start; waiting for a file to change", number)
                await self._clock.wait(self._stop, self._restart)
            elif hopeless:
                self._exit_code = max(code, 1)
                self._stop.set_result(None)
            elif not self._restart.done():
                if self._clock.now() - started > STABLE_AFTER:
                    delays = backoff(0.1, LONGEST_DELAY)
                delay = next(delays)
                if stage in ("started", "consuming"):
                    delay = min(delay, LONGEST_DELAY_AFTER_CRASH)
                how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
                log.error("worker %d %s; restarting it in %.1f s", number, how, delay)
                await self._clock.wait(self._stop, self._restart, timeout=delay)

    async def _run_child(self, number: int) -> int:
        ours, theirs = socket.socketpair()
        with theirs:
            child = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "leveret", *self._options.child_arguments()),
                env={**os.environ, "LEVERET_URL": self._options.url, CHILD_LINE: str(theirs.fileno())},
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C reaches the supervisor alone
            )
        reader, writer = await asyncio.open_connection(sock=ours, limit=2**24)
        listening, ended = asyncio.create_task(self._listen(number, reader)), asyncio.create_task(child.wait())
        await self._clock.wait(ended, self._stop, self._restart)
        if not ended.done():
            writer.write(b".")
            await self._clock.wait(ended, timeout=self._options.stop_limit + 1)
            if not ended.done():
                child.kill()
        code = await ended
        await self._clock.wait(listening, timeout=0.2)  # a process that the child forked may hold its end open
        listening.cancel()
        writer.close()
        self._healths.pop(number, None)
        for sample in self._samples.pop(number, []):
            self._totals[sample.name, tuple(sample.labels)] += sample.value if sample.cumulative else 0
        return code

    async def _listen(self, number: int, reader: asyncio.StreamReader) -> None:
        with suppress(OSError, ValueError):
            async for line in reader:
                news = json.loads(line)
                if "stage" in news:
                    self._stages[number] = news["stage"]
                    self._has_consumed |= news["stage"] == "consuming"
                else:
                    self._healths[number] = Health(*news["health"]), self._clock.now()
                    self._samples[number] = [Sample(*sample) for sample in news["samples"]]

    def _all_samples(self) -> list[Sample]:
        ended = [Sample(name, labels, value) for (name, labels), value in self._totals.items()]
        return [*ended, *(sample for samples in self._samples.values() for sample in samples)]

    async def _health(self) -> Health:
        if self._stop.done():
            return Health(False, "the workers are stopping")
        reasons = []
        for number in range(1, self._count + 1):
            health, at = self._healths.get(number, (Health(False, "it is starting"), self._clock.now()))
            if self._clock.now() - at > SILENT_AFTER:
                health = Health(False, "its event loop is blocked")
            if not health:
                reasons.append(f"worker {number}: {health.reason}")
        return Health(not reasons, "; ".join(reasons))

    async def _watch_files(self) -> None:
        from watchfiles import PythonFilter, awatch

        logging.getLogger("watchfiles").setLevel(logging.WARNING)
        async for changes in awatch(os.getcwd(), watch_filter=PythonFilter(), ignore_permission_denied=True):
            log.info("%s changed; restarting", os.path.relpath(min(path for _, path in changes)))
            resolve(self._restart)
