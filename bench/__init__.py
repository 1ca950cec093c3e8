"""Leveret's benchmark. README.md beside this file says how to run it and how to add a job."""

from pathlib import Path

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "bench" / "out" / "results.json"
