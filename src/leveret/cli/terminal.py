"""Output for people and for scripts. Text from the bus never acts on the terminal."""

import json
import sys
from typing import Any

from rich.console import Console

from leveret.ops.text import safe as safe

# Markup is off: style with `rich.text.Text(safe(...), style=...)`.
out = Console(markup=False, emoji=False, highlight=False)
err = Console(markup=False, emoji=False, highlight=False, stderr=True)


def print_json(value: Any) -> None:
    """One object a line, in ASCII."""
    sys.stdout.write(json.dumps(value, default=str, separators=(",", ":")).replace("\x7f", "\\u007f") + "\n")


def complain(text: str) -> None:
    print(f"leveret: {safe(text)}", file=sys.stderr)
