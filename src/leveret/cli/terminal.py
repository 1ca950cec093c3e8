"""Output for people and for scripts. Text from the bus never acts on the terminal."""

import json
import re
import sys
from typing import Any

from rich.console import Console

# Control characters, those that reorder or break lines, and bytes that were not UTF-8.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

# Markup is off: style with `rich.text.Text(safe(...), style=...)`.
out = Console(markup=False, emoji=False, highlight=False)
err = Console(markup=False, emoji=False, highlight=False, stderr=True)


def safe(text: object, *, lines: bool = False) -> str:
    """Text with its control characters spelt out, and its line breaks too unless `lines`."""
    shown = _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], str(text))
    return shown if lines else shown.replace("\n", "\\n")


def print_json(value: Any) -> None:
    """One object a line, in ASCII."""
    sys.stdout.write(json.dumps(value, default=str, separators=(",", ":")).replace("\x7f", "\\u007f") + "\n")


def complain(text: str) -> None:
    print(f"leveret: {safe(text)}", file=sys.stderr)
