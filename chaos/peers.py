"""The processes under fire, each behind proxies of its own."""

import re
import sys
from contextlib import ExitStack
from pathlib import Path

from tests.support.proxy import Proxy
from tests.support.tether import TetheredProcess

ROOT = Path(__file__).parent.parent
HEARTBEAT = 2  # short enough for the longer stalls to end their connections

_ALARMING = re.compile(r"Traceback \(most recent call last\)|^\S+ \S+ (ERROR|CRITICAL) ")


class Peer:
    """A worker or a publisher. `arguments` gives Python's arguments for a URL, and `urls` has one for each node."""

    def __init__(self, name, arguments, urls, folder):
        self.name = name
        self.proxies = [Proxy(url) for url in urls]
        self.process = None
        self._arguments = arguments
        self._folder = folder
        self._logs = []

    def __enter__(self):
        with ExitStack() as cleanup:
            for proxy in self.proxies:
                cleanup.enter_context(proxy)
            self.start()
            cleanup.callback(self.kill)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exc_info):
        self._cleanup.close()

    def start(self):
        url = ",".join(f"{proxy.url}?heartbeat={HEARTBEAT}" for proxy in self.proxies)
        self._logs.append(self._folder / f"{self.name}.{len(self._logs) + 1}.log")
        self.process = TetheredProcess([sys.executable, *self._arguments(url)], self._logs[-1], cwd=ROOT)

    def kill(self):
        process, self.process = self.process, None
        if process:
            process.stop()

    def is_consuming(self):
        return bool((process := self.process) and "is consuming" in process.output())

    def has_ended(self):
        """Whether it is gone although nobody killed it."""
        return bool((process := self.process) and not process.running and process is self.process)

    def links(self, fault):
        """Apply one of `Proxy`'s methods to the links to every node."""
        for proxy in self.proxies:
            fault(proxy)

    def alarming_lines(self):
        for log in self._logs:
            found = [line for line in log.read_text(errors="replace").splitlines() if _ALARMING.search(line)]
            if found:
                yield f"{log.name} has {len(found)} errors or tracebacks, the first being: {found[0].strip()}"
