"""The peers' own environment, so that their dependencies never mix with Leveret's."""

import subprocess
import sys
from functools import cache

from bench import ROOT

PINS = ROOT / "bench" / "peers.txt"
FOLDER = ROOT / ".venv-bench"


@cache
def python_for(library):
    if library == "leveret":
        return sys.executable
    python, installed = FOLDER / "bin" / "python", FOLDER / "installed"
    wanted = f"# {sys.version}\n{PINS.read_text()}"
    if not (installed.exists() and installed.read_text() == wanted):
        print(f"Installing the peers into {FOLDER.name}", flush=True)
        subprocess.run([sys.executable, "-m", "venv", "--clear", FOLDER], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", "--disable-pip-version-check", "-r", PINS], check=True)
        installed.write_text(wanted)
    return python
