"""The peak memory of `leveret run`, with default settings, while it drains a long backlog."""

from bench.backlog import Backlog, declare_input
from bench.results import Result, Target
from bench.task import QUEUE
from tests.support.waiting import wait_until


def run(lab):
    count = lab.size(200_000, quick=2_000)
    case = f"leveret run, facing a backlog of {count:,}"

    def trial():
        with lab.vhost() as vhost:
            declare_input(vhost, "leveret")
            Backlog().fill(vhost, "leveret", count)
            command = ("-m", "leveret", "run", "bench.default_service:service")
            with lab.start(*command, env={"LEVERET_URL": vhost.url}) as worker:
                wait_until(lambda: worker.check_running() or not vhost.depth(QUEUE), timeout=300)
                return Result(case, peak_mb=worker.peak_mb())

    [ours] = lab.medians(trial)
    return [ours, Target(case, "peak memory", ours.peak_mb, at_most=80, unit="MB")]
