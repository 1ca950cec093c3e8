"""Loopback ports that stay reserved while their server is starting, or is down for a while."""

import random
import socket
from contextlib import ExitStack, contextmanager

LOOPBACK = "127.0.0.1"

# Below the ports that the kernel gives to outgoing connections, even with 10000 added.
CANDIDATES = range(10000, 15000)


@contextmanager
def reserved_port(companion_offset=None):
    """Yield a free TCP port; with `companion_offset`, the port that much higher is reserved as well."""
    for port in random.SystemRandom().sample(CANDIDATES, 200):
        with ExitStack() as claims:
            try:
                claims.enter_context(_claim(port))
                if companion_offset:
                    claims.enter_context(_claim(port + companion_offset))
            except OSError:
                continue
            yield port
            return
    raise RuntimeError(f"found no free port in {CANDIDATES}")


def is_listening(port):
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex((LOOPBACK, port)) == 0


@contextmanager
def _claim(port):
    # The UDP port of the same number is a lock that every process sees and that ends with its holder.
    with socket.socket(type=socket.SOCK_DGRAM) as lock:
        lock.bind((LOOPBACK, port))
        with socket.socket() as probe:
            probe.bind((LOOPBACK, port))
        yield
