"""What a job works with: the broker, sizes, repetition and measured processes."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from bench import ROOT
from bench.results import median_of
from bench.usage import peak_mb
from tests.support.vhost import Vhost


@dataclass
class Lab:
    url: str
    version: str
    quick: bool = False
    repeats: int = 3
    only: tuple[str, ...] = ()  # libraries to keep; all of them if empty
    tls_port: int | None = None
    tls_ca: Path | None = None

    def size(self, full, quick):
        return quick if self.quick else full

    def includes(self, library):
        return not self.only or library in self.only

    def vhost(self):
        """A context manager: an empty virtual host, deleted afterwards."""
        return Vhost(self.url)

    def medians(self, *trials):
        """Call each trial, which returns a `Result`, in turn and `repeats` times over. Return a median for each."""
        rounds = [[trial() for trial in trials] for _ in range(self.repeats)]
        return [median_of(runs) for runs in zip(*rounds, strict=True)]

    @contextmanager
    def start(self, *arguments, python=sys.executable, env=None, timeout=300):
        """Run `python *arguments` as a `Process`, killed when the block ends or after `timeout` seconds."""
        with tempfile.TemporaryFile("w+", errors="replace") as errors:
            process = Process([str(python), *map(str, arguments)], env or {}, errors)
            limit = threading.Timer(timeout, process.kill)
            limit.start()
            try:
                yield process
            finally:
                limit.cancel()
                process.close()


class Process:
    """A command in a process group of its own. Its memory is read from Linux's /proc."""

    def __init__(self, command, env, errors):
        self._errors = errors
        self._started = time.perf_counter()
        self.popen = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            bufsize=1,
            cwd=ROOT,
            env=os.environ | env,
            start_new_session=True,
        )

    @property
    def seconds(self):
        return time.perf_counter() - self._started

    def peak_mb(self):
        """Only while it runs."""
        return peak_mb(self.popen.pid)

    def check_running(self):
        if self.popen.poll() is not None:
            raise self.failure()

    def read_line(self):
        if line := self.popen.stdout.readline():
            return line
        raise self.failure()

    def output(self):
        """Wait for a successful exit, and return the rest of its standard output."""
        text = self.popen.stdout.read()
        if self.popen.wait():
            raise self.failure()
        return text

    def failure(self):
        status = self.popen.wait()
        self._errors.seek(0)
        return ProcessFailed(f"exit status {status} after {self.seconds:.0f} s\n{self._errors.read()[-3000:]}")

    def kill(self):
        if self.popen.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.popen.pid, signal.SIGKILL)

    def close(self):
        self.kill()
        with suppress(BrokenPipeError), self.popen:
            pass


class ProcessFailed(Exception):
    pass
