"""The console's dead-letter page over a large queue: the first view, then paging and search.

Times are those of whole pages over HTTP, from a console in a process of its own.
"""

import asyncio
import time
from functools import partial

import httpx

from bench.jobs.dead_letters import DEAD, fill
from bench.results import Result, Target, percentile

PAGE = "/dead/billing/letters"
REQUESTS = 30


def timed(client, **query):
    started = time.perf_counter()
    text = client.get(PAGE, params=query).raise_for_status().text
    return (time.perf_counter() - started) * 1000, text


def first_view(client, count):
    """Milliseconds to the first answer, and seconds to the list. Meanwhile every answer shows progress."""
    started = time.perf_counter()
    first, text = timed(client)
    while f"{count:,} dead letters" not in text:
        assert "Reading the dead letters" in text and "<progress" in text
        time.sleep(0.3)
        _, text = timed(client)
    return first, time.perf_counter() - started


def series(client, case, queries, expected):
    times = []
    for query in queries:
        milliseconds, text = timed(client, **query)
        assert expected in text, query
        times.append(milliseconds)
    return Result(case, p50_ms=percentile(times, 50), p99_ms=percentile(times, 99))


def run(lab):
    count = lab.size(100_000, quick=2_000)
    spread = range(0, count, count // REQUESTS)
    with lab.vhost() as vhost:
        asyncio.run(fill(vhost.url, count))
        with lab.start("-m", "leveret", "console", "--port", 0, "--url", vhost.url, timeout=900) as console:
            base, _, token = console.read_line().strip().partition("/?token=")
            headers = {"authorization": f"Bearer {token}"}
            with httpx.Client(base_url=base, headers=headers, trust_env=False, timeout=60) as client:
                first, seconds = first_view(client, count)
                assert (vhost.depth(DEAD), vhost.consumers(DEAD)) == (count, 0)
                kinds = {
                    "page": ([{"page": at // 50 + 1} for at in spread], f"of {count:,}, oldest"),
                    "search for one": ([{"search": f"{at:032x}"} for at in spread], "1 to 1 of 1,"),
                    "search for none": ([{"search": f"xxxx{at}"} for at in spread], "Nothing matches"),
                    "search for all": (
                        [{"search": "PADDING", "page": at // 50 + 1} for at in spread],
                        f"of {count:,},",
                    ),
                }
                quick = lab.medians(
                    *(partial(series, client, f"console, {count:,} dead: {name}", *kinds[name]) for name in kinds)
                )
            opened = Result(
                f"console, {count:,} dead: first view",
                seconds=seconds,
                peak_mb=console.peak_mb(),
                note=f"one run; first answer after {first:,.0f} ms; memory counts the mapped search file",
            )
    return [opened, *quick, *(Target(each.case, "slowest", each.p99_ms, at_most=300, unit="ms") for each in quick)]
