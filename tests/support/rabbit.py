"""Throwaway RabbitMQ clusters on loopback.

`python -m tests.support.rabbit` starts one, prints its URLs and runs until interrupted.
"""

import argparse
import secrets
import shutil
import signal
from contextlib import ExitStack, suppress

from tests.support.install import DEBIAN_SUITES, default_rabbitmq_version, ensure_rabbitmq
from tests.support.management import Management
from tests.support.ports import LOOPBACK, is_listening, reserved_port
from tests.support.rabbit_node import Node, Tls
from tests.support.tether import TetheredProcess, tethered_folder
from tests.support.waiting import wait_until

__all__ = ["Cluster", "Node", "Tls"]


class Cluster:
    """Once entered, `version` is what the broker reports, such as "4.3.6"."""

    def __init__(self, version=None, nodes=1, config="", plugins=(), tls=None):
        self.requested_version = version or default_rabbitmq_version()
        self.version = None
        self.nodes = []
        self._size = nodes
        self._config = config
        self._plugins = plugins
        self._tls = tls

    @property
    def urls(self):
        return [node.url for node in self.nodes]

    def __enter__(self):
        installation = ensure_rabbitmq(self.requested_version)
        cookie = secrets.token_hex()
        with ExitStack() as cleanup:
            folder = cleanup.enter_context(tethered_folder("leveret-rabbit-"))
            epmd_port = _start_epmd(folder, cleanup)
            for index in range(self._size):
                node = Node(installation, folder / f"node{index}", epmd_port, self._tls, cleanup)
                node.configure(cookie, self.nodes, self._plugins, self._config)
                # One at a time, or nodes that boot together may each found a cluster of their own.
                node.start()
                self.nodes.append(node)
            self._check_what_started()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exc_info):
        self._cleanup.close()

    def _check_what_started(self):
        management = Management(self.urls[0])
        self.version = management.request("GET", "overview")["rabbitmq_version"]
        if self.requested_version != "system" and not self.version.startswith(f"{self.requested_version}."):
            suite = DEBIAN_SUITES[self.requested_version]
            raise RuntimeError(f"wanted RabbitMQ {self.requested_version}, but {suite} gave {self.version}")
        members = [member["name"] for member in management.request("GET", "nodes")]
        if len(members) != self._size:
            raise RuntimeError(f"wanted {self._size} nodes, but the cluster has {members}")


def _start_epmd(folder, cleanup):
    """Erlang nodes find each other through epmd. A private one can be stopped without harming others."""
    if not shutil.which("epmd"):
        ensure_rabbitmq("system")
    port = cleanup.enter_context(reserved_port())
    epmd = TetheredProcess(["epmd", "-address", LOOPBACK, "-port", port], log=folder / "epmd.log")
    cleanup.callback(epmd.stop)

    def ready():
        epmd.check_running()
        return is_listening(port)

    wait_until(ready)
    return port


def main():
    parser = argparse.ArgumentParser(description="Run a throwaway RabbitMQ until interrupted.")
    parser.add_argument("--version", choices=["system", *DEBIAN_SUITES])
    parser.add_argument("--nodes", type=int, default=1)
    options = parser.parse_args()
    if options.nodes < 1:
        parser.error("--nodes must be at least 1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), Cluster(options.version, options.nodes) as cluster:
        print(*cluster.urls, sep="\n", flush=True)
        signal.pause()


if __name__ == "__main__":
    main()
