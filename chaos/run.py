"""One run: start everything, strike while messages flow, let the queues drain, and judge."""

import shutil
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from urllib.parse import urlsplit

from chaos.faults import Saboteur, plan
from chaos.ledger import Ledger
from chaos.peers import Peer
from chaos.verdict import Verdict
from tests.support.vhost import Vhost

WORKERS = ["worker1", "worker2", "worker3"]
PUBLISHERS = ["publisher1", "publisher2"]
DEAD_QUEUE = "relay.dead"
LEAST_PER_FAULT = 1000  # messages; with fewer, a fault would find little in flight

MOST_AHEAD = 2000  # of the ledger, for each publisher, so that both ends are busy when a fault strikes
QUEUE_AGE = 2  # RabbitMQ 4.0 can lose a quorum queue that is killed just after its declaration
COUNTS_LAG = 12  # the management API's
# The broker retries an unconfirmed move out of a delay queue only after 180 s.
PATIENCE = 240


@dataclass(frozen=True)
class Options:
    seed: int = 1
    messages: int = 1_000_000
    faults: int = 100
    ack_early: bool = False
    time_limit: float = 1800


class GaveUp(Exception):
    pass


def run(cluster, options, folder, say=print):
    """Return the `Verdict`. The confirmed ids and every process's log stay in `folder`."""
    with Vhost(cluster.urls[0]) as vhost:
        try:
            return _Run(cluster, vhost, options, folder, say).go()
        finally:
            for node in cluster.nodes:
                shutil.copytree(node.folder / "log", folder / "brokers", dirs_exist_ok=True)


class _Run:
    def __init__(self, cluster, vhost, options, folder, say):
        self._cluster, self._vhost, self._options, self._folder, self._say = cluster, vhost, options, folder, say
        self._urls = [urlsplit(url)._replace(path=f"/{vhost.name}").geturl() for url in cluster.urls]
        self._ledger = Ledger(self._urls)
        self._peers = {}
        self._started = time.monotonic()
        self._released = 0  # how many messages the publishers may send between them
        self._allowed = {}
        self._under_way = {}  # the last fault on each target
        self._struck = Counter()

    def go(self):
        troubles = []
        with self._ledger, ExitStack() as processes:
            try:
                self._start(processes)
                self._strike()
                self._drain()
            except GaveUp as error:
                troubles.append(f"{error}; the queues hold {self._depths()}")
        dead = [properties for _, properties, _ in self._vhost.drain(DEAD_QUEUE)]
        return Verdict(
            broker=self._cluster.version,
            seconds=self._elapsed(),
            faults=self._struck,
            wanted=self._options.messages,
            confirmed={id for file in self._folder.glob("*.confirmed") for id in file.read_text().split()},
            copies=self._ledger.copies,
            requeued=self._ledger.requeued,
            dead=[(each.message_id, each.headers.get("leveret-reason", "by the broker")) for each in dead],
            troubles=troubles + [line for peer in self._peers.values() for line in peer.alarming_lines()],
        )

    def _start(self, processes):
        def start(name, arguments):
            first = len(self._peers) % len(self._urls)  # so that every node has clients
            urls = self._urls[first:] + self._urls[:first]
            self._peers[name] = processes.enter_context(Peer(name, arguments, urls, self._folder))

        service = "chaos.relay:acks_early" if self._options.ack_early else "chaos.relay:sound"
        for name in WORKERS:
            start(name, lambda url: ["-m", "leveret", "run", service, "--url", url])
        self._wait("the workers to consume", lambda: all(self._peers[name].is_consuming() for name in WORKERS))
        for name, total in _split(self._options.messages).items():
            start(name, partial(_publisher_arguments, name, total, self._folder))
        self._released = self._slices(1)
        self._wait("the delay queues to be used", lambda: len(self._ledger.requeued) >= 2 * len(PUBLISHERS))
        time.sleep(QUEUE_AGE)

    def _strike(self):
        """Each fault has a slice of the messages, and strikes while that slice is coming out."""
        saboteur = Saboteur(self._cluster, self._vhost, self._peers)
        faults = plan(self._options.seed, self._options.faults, WORKERS, PUBLISHERS)
        with ThreadPoolExecutor(len(self._peers) + 1) as threads:
            for number, fault in enumerate(faults, start=1):
                if earlier := self._under_way.get(fault.target):
                    self._wait(f"{fault.target} to recover", earlier.done)
                self._released, due = self._slices(number + 1), self._slices(number + fault.moment)
                self._wait("messages to come out", lambda due=due: self._progress() >= due)
                self._say(
                    f"{time.strftime('%X')} {self._elapsed():4.0f} s {len(self._ledger.copies):>9,} relayed  "
                    f"fault {number}: {fault.kind} on {fault.target}"
                )
                self._under_way[fault.target] = threads.submit(getattr(saboteur, fault.kind), fault)
                self._struck[fault.kind] += 1
            self._wait("the last faults to end", lambda: all(each.done() for each in self._under_way.values()))

    def _drain(self):
        self._released = self._options.messages
        self._wait("the publishers to finish", lambda: all(self._peers[name].has_ended() for name in PUBLISHERS))

        def drained():
            complete = len(self._ledger.copies) >= self._options.messages
            return self._quiet_for() > (1 if complete else COUNTS_LAG) and not self._depths()

        self._wait("the queues to empty", drained, every=1)

    def _wait(self, what, condition, every=0.02):
        """Keep the publishers going meanwhile, and give up on a run that is stuck or out of time."""
        while True:
            done = condition()
            self._allow_publishing()
            for fault in self._under_way.values():
                if fault.done():
                    fault.result()
            if ended := [name for name in WORKERS if self._peers[name].has_ended()]:
                raise GaveUp(f"{ended[0]} exited by itself")
            if done:
                return
            if self._quiet_for() > PATIENCE:
                raise GaveUp(f"nothing came out for {PATIENCE} s, while waiting for {what}")
            if self._elapsed() > self._options.time_limit:
                raise GaveUp(f"the time limit passed while waiting for {what}")
            time.sleep(every)

    def _allow_publishing(self):
        for name, share in _split(self._released).items():
            allowed = min(share, self._ledger.furthest[name] + MOST_AHEAD)
            if allowed != self._allowed.get(name):
                self._allowed[name] = allowed
                draft = self._folder / "allowance"
                draft.write_text(str(allowed))
                draft.replace(self._folder / f"{name}.allowance")

    def _depths(self):
        """The queues that still hold messages on their way. One that reports no count is not known to be empty."""
        queues = [each for each in self._vhost.api("GET", "queues/{vhost}") if each["name"] != DEAD_QUEUE]
        depths = {each["name"]: each.get("messages", "?") or each.get("messages_dlx") for each in queues}
        return {name: depth for name, depth in depths.items() if depth}

    def _slices(self, count):
        """One slice comes before the faults, and one after."""
        return int(self._options.messages * count / (self._options.faults + 2))

    def _progress(self):
        return sum(self._ledger.furthest[name] for name in PUBLISHERS)

    def _quiet_for(self):
        return time.monotonic() - self._ledger.last_arrival

    def _elapsed(self):
        return time.monotonic() - self._started


def _split(messages):
    return {name: (messages + index) // len(PUBLISHERS) for index, name in enumerate(PUBLISHERS)}


def _publisher_arguments(name, total, folder, url):
    return ["-m", "chaos.publisher", url, name, total, folder]
