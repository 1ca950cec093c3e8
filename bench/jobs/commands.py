"""How long each command of the command line takes, from start to exit. Other jobs time the bulk ones."""

import tempfile
from functools import partial
from pathlib import Path

import msgspec

from bench.backlog import declare_input
from bench.results import Result
from bench.task import KEY, order

SERVICE = "bench.default_service:service"
QUICK_ONES = (
    ("--help",),
    ("topology", "apply", SERVICE),
    ("topology", "export", SERVICE),
    ("status",),
    ("dead", "groups", "bench"),
    ("delayed", "list", "bench"),
    ("asyncapi", SERVICE),
    ("demo",),
)


def run(lab):
    count = lab.size(100_000, quick=1_000)
    with tempfile.TemporaryDirectory() as folder, lab.vhost() as vhost:
        lines = Path(folder, "orders.jsonl")
        lines.write_bytes((msgspec.json.encode(order()) + b"\n") * count)

        def timed(arguments, url=vhost.url):
            with lab.start("-m", "leveret", *arguments, env={"LEVERET_URL": url}) as process:
                process.output()
                return Result(f"leveret {' '.join(arguments[:2]).removesuffix(SERVICE)}", seconds=process.seconds)

        def publish():
            with lab.vhost() as own:
                declare_input(own, "leveret")
                seconds = timed(("publish", KEY, str(lines)), own.url).seconds
                return Result(f"leveret publish, {count:,} lines", rate=count / seconds, seconds=seconds)

        return lab.medians(*(partial(timed, each) for each in QUICK_ONES), publish)
