"""The faults, and the seeded plan that orders them."""

import random
import time
from dataclasses import dataclass
from itertools import chain, islice

from tests.support.management import ManagementError
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until

CLUSTER = "cluster"
BUSY_QUEUES = ["relay.events", "relay.delay.1s", "ledger"]

# Of every 20 faults.
SHARES = {
    "kill_worker": 5,
    "kill_leader": 2,
    "kill_node": 1,
    "memory_alarm": 1,
    "cut": 4,
    "stall": 2,
    "drop_replies": 2,
    "half_open": 2,
    "refuse": 1,
}


@dataclass(frozen=True)
class Fault:
    kind: str
    target: str  # faults overlap unless they share one, so the cluster keeps its majority
    choice: int  # of a node or a queue
    seconds: float
    moment: float  # how far into its share of the messages it strikes


def plan(seed, count, workers, publishers):
    """Every kind comes once before any comes twice."""
    chance = random.Random(seed)
    deck = [kind for kind, share in SHARES.items() for _ in range(share)]
    decks = chain([list(SHARES)], iter(lambda: deck, None))
    kinds = islice((kind for each in decks for kind in chance.sample(each, len(each))), count)
    targets = {"kill_worker": workers, **dict.fromkeys(["kill_leader", "kill_node", "memory_alarm"], (CLUSTER,))}
    return [
        Fault(
            kind,
            target=chance.choice(targets.get(kind, workers + publishers)),
            choice=chance.randrange(3),
            seconds=chance.uniform(0.5, 8 if kind == "stall" else 3),
            moment=chance.uniform(0.1, 0.5),
        )
        for kind in kinds
    ]


class Saboteur:
    """Each method is named after a kind of fault. It strikes, and returns once it has undone the damage."""

    def __init__(self, cluster, vhost, peers):
        self._nodes = cluster.nodes
        self._vhost = vhost
        self._peers = peers

    def kill_worker(self, fault):
        worker = self._peers[fault.target]
        worker.kill()
        worker.start()
        wait_until(worker.is_consuming, 120)

    def kill_node(self, fault):
        self._kill(self._nodes[fault.choice], fault.seconds)

    def kill_leader(self, fault):
        path, nodes = f"queues/{{vhost}}/{BUSY_QUEUES[fault.choice]}", {node.name: node for node in self._nodes}
        self._kill(wait_until(lambda: nodes.get(self._vhost.api("GET", path).get("leader")), 60), fault.seconds)

    def memory_alarm(self, fault):
        node = self._nodes[fault.choice]
        node.ctl("set_vm_memory_high_watermark", "0.00001")
        try:
            wait_until(self._alarm_is_on, 60)
            time.sleep(fault.seconds)
        finally:
            node.ctl("set_vm_memory_high_watermark", "0.4")

    def cut(self, fault):
        self._peers[fault.target].links(Proxy.cut)

    def stall(self, fault):
        self._disturb(fault, Proxy.stall)

    def refuse(self, fault):
        self._disturb(fault, Proxy.refuse)

    def drop_replies(self, fault):
        """The broker takes messages and acks, but its confirms never arrive."""
        self._disturb(fault, Proxy.drop_replies, Proxy.cut)

    def half_open(self, fault):
        """The client sees a reset, while the broker keeps its messages until a heartbeat is missed."""
        self._disturb(fault, Proxy.cut_clients)

    def _disturb(self, fault, begin, end=None):
        peer = self._peers[fault.target]
        peer.links(begin)
        time.sleep(fault.seconds)
        if end:
            peer.links(end)
        peer.links(Proxy.heal)

    def _kill(self, node, seconds):
        node.kill()
        time.sleep(seconds)
        node.start()

    def _alarm_is_on(self):
        try:
            self._vhost.api("GET", "health/checks/alarms")
        except ManagementError as error:
            if error.status != 503:
                raise
            return True
        return False
