"""`python -m chaos`: docs/chaos.md describes the run."""

import argparse
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

from chaos.run import LEAST_PER_FAULT, Options, run
from tests.support.install import DEBIAN_SUITES
from tests.support.rabbit import Cluster


def main():
    parser = argparse.ArgumentParser(
        prog="python -m chaos",
        description="Relay events through faults on a throwaway three-node cluster, and check every confirmed id.",
    )
    add = parser.add_argument
    add("--seed", type=int, default=Options.seed, help="chooses the faults (default: %(default)s)")
    add("--messages", type=int, default=Options.messages, help="default: %(default)s")
    add("--faults", type=int, default=Options.faults, help="default: %(default)s")
    add("--rabbitmq", choices=["system", *DEBIAN_SUITES], help="the broker's version (default: as for the tests)")
    add("--ack-early", action="store_true", help="use workers that ack too soon, to see the check fail")
    add("--time-limit", type=float, default=Options.time_limit, help="seconds (default: %(default)s)")
    add("--keep-logs", action="store_true", help="keep them even if the run passes")
    given = parser.parse_args()
    if given.faults < 0 or not given.time_limit > 0:
        parser.error("--faults cannot be negative, and --time-limit must be positive")
    if given.messages < (least := LEAST_PER_FAULT * (given.faults + 2)):
        parser.error(f"{given.faults} faults need at least {least} messages, or they would strike an idle system")

    options = Options(given.seed, given.messages, given.faults, given.ack_early, given.time_limit)
    folder = Path(tempfile.mkdtemp(prefix="leveret-chaos-"))
    print(f"Starting three nodes. Logs go to {folder}", flush=True)
    with Cluster(given.rabbitmq, nodes=3) as cluster:
        verdict = run(cluster, options, folder, say=partial(print, flush=True))
    print(f"\n{verdict}")
    if not (verdict.failures or given.keep_logs):
        shutil.rmtree(folder)
    return 1 if verdict.failures else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
