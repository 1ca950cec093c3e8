"""A throwaway Redis server on loopback."""

from contextlib import ExitStack

import redis

from tests.support.install import ensure_redis
from tests.support.ports import LOOPBACK, reserved_port
from tests.support.tether import TetheredProcess, tethered_folder
from tests.support.waiting import wait_until


class Redis:
    def __init__(self):
        self._server = None

    def __enter__(self):
        self._programs = ensure_redis()
        with ExitStack() as cleanup:
            self.port = cleanup.enter_context(reserved_port())
            self.url = f"redis://{LOOPBACK}:{self.port}"
            self._folder = cleanup.enter_context(tethered_folder("leveret-redis-"))
            cleanup.callback(self.kill)
            self.start()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exc_info):
        self._cleanup.close()

    def start(self):
        if self._server:
            return
        options = ["--bind", LOOPBACK, "--port", self.port, "--appendonly", "yes", "--appendfsync", "always"]
        self._server = TetheredProcess(
            [self._programs / "redis-server", *options], log=self._folder / "console.log", cwd=self._folder
        )
        wait_until(self._answers, timeout=60)

    def kill(self):
        """SIGKILL. What it has written stays, for a later `start`."""
        if self._server:
            self._server.stop()
            self._server = None

    def client(self):
        return redis.Redis.from_url(self.url, decode_responses=True)

    def _answers(self):
        self._server.check_running()
        try:
            with self.client() as client:
                return client.ping()
        except redis.ConnectionError:  # not listening yet, or still loading its data
            return False
