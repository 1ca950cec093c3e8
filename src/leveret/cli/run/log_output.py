"""Logs on standard error, for people or as JSON."""

import json
import logging

from leveret.cli.run.options import Options
from leveret.cli.terminal import safe
from leveret.logs import gelf


class ReadableFormatter(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)-7s [%(process)d] %(name)s: %(message)s")

    def format(self, record: logging.LogRecord) -> str:
        # Indented, so that a message's text cannot pass for a record of its own.
        return safe(super().format(record), lines=True).replace("\n", "\n    ")


class JsonFormatter(logging.Formatter):
    def __init__(self, service: str) -> None:
        super().__init__()
        self._service = service

    def format(self, record: logging.LogRecord) -> str:
        return json.dumps(gelf(record, self._service))


def log_to_stderr(service: str, options: Options) -> None:
    """A program that has set up logging itself keeps its own handlers, unless JSON was asked for."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter(service) if options.json else ReadableFormatter())
    logging.basicConfig(level=options.log_level, handlers=[handler], force=options.json)
