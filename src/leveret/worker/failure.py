"""A failed message, as logs, dead letters and callers are told of it."""

import traceback
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from sysconfig import get_paths
from types import TracebackType
from typing import Any

from leveret import envelope
from leveret.broker.message import Delivery
from leveret.errors import CommandError, text_of
from leveret.handlers import Handler
from leveret.policy import Decision

ERROR_BYTES = 2000
TRACEBACK_BYTES = 16_000

_OWN_FOLDER = str(Path(__file__).parent)
_stacks: dict[object, str] = {}


@dataclass(slots=True)
class Failure:
    delivery: Delivery
    handler: Handler | None
    error: BaseException
    decision: Decision
    raised: bool = True  # by the user's code, so that a traceback says something

    @property
    def text(self) -> str:
        return envelope.shortened(text_of(self.error), ERROR_BYTES)

    @property
    def summary(self) -> str:
        name, text = type(self.error).__name__, self.text
        return f"{name}: {text}" if text else name

    def as_result(self) -> CommandError:
        return CommandError(self.text, type=type(self.error).__name__)

    def headers(self) -> dict[bytes, Any]:
        """The most telling first, since the last may not fit."""
        return {
            envelope.ERROR_TYPE: type(self.error).__name__,
            envelope.HANDLER: self.handler.name if self.handler else None,
            envelope.RAISED_AT: self._raised_at() if self.raised else None,
            envelope.ERROR: self.text,
        }

    def traceback(self) -> str | None:
        if not self.raised:
            return None
        below_worker = self.error.__traceback__
        while below_worker and below_worker.tb_frame.f_code.co_filename.startswith(_OWN_FOLDER):
            below_worker = below_worker.tb_next
        error = self.error
        if error.__cause__ or error.__context__ or isinstance(error, BaseExceptionGroup) or not below_worker:
            lines = traceback.format_exception(type(error), error, below_worker)
        else:
            lines = [_stack_text(below_worker), *traceback.format_exception_only(error)]
        return envelope.shortened("".join(lines), TRACEBACK_BYTES)

    def _raised_at(self) -> str | None:
        """The innermost place in the user's code: a library raises every error of a kind from one line."""
        frames = list(
            traceback.walk_tb(self.error.__traceback__ or getattr(self.error.__cause__, "__traceback__", None))
        )
        own_package = self.handler.name.partition(".")[0] if self.handler else None
        for frame, line in reversed(frames):
            module = str(frame.f_globals.get("__name__"))
            package = module.partition(".")[0]
            if package == own_package or not (package == "leveret" or _is_library(frame.f_code.co_filename)):
                return f"{module}.{frame.f_code.co_qualname}:{line}"
        return None


def _stack_text(start: TracebackType) -> str:
    """Formatting parses the source again, and messages tend to fail in the same few places."""
    places = []
    step: TracebackType | None = start
    while step:
        places.append((step.tb_frame.f_code.co_filename, step.tb_frame.f_code, step.tb_lasti))
        step = step.tb_next
    key = tuple(places)
    if (text := _stacks.get(key)) is None:
        if len(_stacks) >= 256:
            _stacks.clear()
        text = _stacks[key] = "".join(["Traceback (most recent call last):\n", *traceback.format_tb(start)])
    return text


@lru_cache(maxsize=1024)
def _is_library(filename: str) -> bool:
    return filename.startswith(("<", get_paths()["stdlib"])) or "-packages" in filename
