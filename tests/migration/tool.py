"""The `leveret` command with a short watch, which sends itself a signal on reaching a step.

python -m tests.migration.tool QUIET_SECONDS SIGNAL STEP[:DONE] migrate ...
"""

import os
import signal
import subprocess
import sys
from pathlib import Path


def start(url, *arguments, die_at="never", by=signal.SIGKILL, quiet=1):
    command = [sys.executable, "-m", __name__, str(quiet), by.name, die_at, "migrate", *arguments, "--url", url]
    root = Path(__file__).parents[2]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, cwd=root, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, text=True)


def run(*arguments, **options):
    with start(*arguments, **options) as process:
        try:
            out, errors = process.communicate(timeout=170)
        finally:
            process.kill()
    return subprocess.CompletedProcess(arguments, process.returncode, out, errors)


def main():
    from leveret import cli
    from leveret.ops.migration import retiring, steps

    retiring.QUIET = float(sys.argv.pop(1))
    by = signal.Signals[sys.argv.pop(1)]
    fatal_step, _, fatal_count = sys.argv.pop(1).partition(":")
    tell = steps._Run._tell

    def tell_or_die(self, queue, step, done=0, total=None):
        nonlocal fatal_step
        named = f"{step}-back" if queue.endswith("holding") else step
        if named == fatal_step and done >= int(fatal_count or 0):
            fatal_step = None
            os.kill(os.getpid(), by)
        tell(self, queue, step, done, total)

    steps._Run._tell = tell_or_die
    cli.main()


if __name__ == "__main__":
    main()
