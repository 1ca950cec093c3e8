"""A process's use of memory and CPU, from /proc."""

import os
import re
from pathlib import Path


def peak_mb(pid="self"):
    """Not `ru_maxrss`: on Linux a child inherits its parent's."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024 / 1e6


def cpu_seconds(pid):
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
