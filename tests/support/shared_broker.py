"""One broker for all processes of a pytest run, started when the first of them asks for it.

The main process owns it, because an xdist worker may finish while others still need the broker.
"""

import json
import socket
import socketserver
import threading
from contextlib import ExitStack

from tests.support.ports import LOOPBACK
from tests.support.rabbit import Cluster


class SharedBroker(socketserver.TCPServer):
    """Answers each connection to `port` with the broker's URL, or with the reason why it did not start."""

    def __init__(self):
        super().__init__((LOOPBACK, 0), RequestHandlerClass=None)
        self.port = self.server_address[1]
        self._answer = None
        self._cleanup = ExitStack()
        threading.Thread(target=self.serve_forever, args=[0.05], name="shared broker", daemon=True).start()

    def finish_request(self, request, client_address):
        self._answer = self._answer or self._start()
        request.sendall(json.dumps(self._answer).encode())

    def close(self):
        # A broker still starting is not waited for: it ends with this process.
        if self._answer:
            self.shutdown()
            self.server_close()
            self._cleanup.close()

    def _start(self):
        try:
            return {"url": self._cleanup.enter_context(Cluster()).urls[0]}
        except Exception as error:
            return {"error": f"{type(error).__name__}: {error}"}


def shared_broker_url(port):
    with socket.create_connection((LOOPBACK, port)) as connection, connection.makefile() as reply:
        answer = json.load(reply)
    if "error" in answer:
        raise RuntimeError(f"the shared broker did not start: {answer['error']}")
    return answer["url"]
