"""Consuming in the ways that nobody tunes for, each beside the plain case of the same run."""

from bench.backlog import Backlog
from bench.field import AIO_PIKA, EVENTAIL, FASTSTREAM, LEVERET
from bench.results import Result, Target, leads, ratio
from bench.task import Task, order
from bench.trials import Case, compare, drain

PLAIN = Case("plain messages, to compare with", cost=2)
FAILING = Case(
    "10% failing, half into requeues and half into dead letters",
    backlog=Backlog((*[order()] * 9, order(fate="requeue"), *[order()] * 9, order(fate="dead"))),
    cost=2,
)
HEADERS = Backlog(headers={f"header-{number}": f"value-{number}" for number in range(30)})
KEYS = tuple(f"area{area}.region{region}.created" for region in range(10) for area in range(200))
WAITING = Task(concurrency=1000, prefetch=1000)


def run(lab):
    pair = (LEVERET, FASTSTREAM)
    entries = [
        (PLAIN, [LEVERET]),
        (FAILING, [LEVERET]),
        (Case("30 headers", backlog=HEADERS, cost=4), (*pair, EVENTAIL)),
        (Case("pydantic payloads", Task(model="pydantic"), cost=2), pair),
        (Case("CBOR payloads", backlog=Backlog(format="cbor"), cost=2), (LEVERET, EVENTAIL)),
        (Case("200 handlers with patterns, 2,000 keys", Task(patterns=200), Backlog(keys=KEYS), cost=3), [LEVERET]),
        (Case("handlers that wait 20 ms, 1,000 at once", WAITING, Backlog((order(wait=0.02),)), 2), (*pair, AIO_PIKA)),
        (Case("one slow message among fast ones", backlog=Backlog(stuck=(order(wait=500),)), cost=2), pair),
    ]
    findings = []
    if lab.tls_ca:
        entries.append((Case("TLS", Task(tls_ca=str(lab.tls_ca)), cost=2), pair))
    else:
        findings.append(Result("TLS", note="not run: it needs the benchmark's own broker"))
    plain, failing, *others = compare(lab, drain, *entries)
    findings += [*plain.values(), *failing.values()]
    if "leveret" in plain:
        kept = ratio(failing["leveret"], plain["leveret"])
        findings.append(Target(FAILING.name, "rate against plain messages", kept, at_least=0.4))
    for results in others:
        findings += [*results.values(), *leads(results)]
    return findings
