"""A process's peak resident memory. Not `ru_maxrss`: on Linux a child inherits its parent's."""

import re
from pathlib import Path


def peak_mb(pid="self"):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024 / 1e6
