"""What the service depends on, on loopback: a small warehouse, and a Redis that can be killed."""

import json
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HOST = "127.0.0.1"


class Warehouse(ThreadingHTTPServer):
    """Serves `records["order:7"]` at /order/7, and hangs up once on each key in `hang_up_on`."""

    request_queue_size = 64

    def __init__(self) -> None:
        super().__init__((HOST, 0), _Request)
        self.url = f"http://{HOST}:{self.server_port}"
        self.records: dict[str, dict] = {}
        self.hang_up_on: set[str] = set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,)).start()
        return self

    def __exit__(self, *_) -> None:
        self.shutdown()
        self.server_close()


class _Request(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        key = self.path.strip("/").replace("/", ":")
        if key in self.server.hang_up_on:
            self.server.hang_up_on.remove(key)
            self.connection.shutdown(socket.SHUT_RDWR)
        elif record := self.server.records.get(key):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(record).encode())
        else:
            self.send_error(404)

    def log_message(self, *_) -> None:
        pass


class RedisServer:
    def __enter__(self):
        with socket.create_server((HOST, 0)) as free:
            self._port = free.getsockname()[1]
        self.url = f"redis://{HOST}:{self._port}"
        self._folder = tempfile.TemporaryDirectory()
        self.start()
        return self

    def __exit__(self, *_) -> None:
        self.kill()
        self._folder.cleanup()

    def start(self) -> None:
        # Without its append-only file, a killed Redis forgets writes whose messages are long acked.
        options = f"--bind {HOST} --port {self._port} --appendonly yes --appendfsync always --loglevel warning"
        self._process = subprocess.Popen(
            ["redis-server", *options.split()], cwd=self._folder.name, stdout=subprocess.DEVNULL
        )
        while self._process.poll() is None:
            with suppress(ConnectionRefusedError), socket.create_connection((HOST, self._port)):
                return
            time.sleep(0.02)
        raise RuntimeError(f"redis-server exited with status {self._process.returncode}")

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
