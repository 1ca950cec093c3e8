"""The web console and its REST API. docs/console.md describes both."""

from leveret.integrations import require

require("console", "fastapi", "jinja2", "uvicorn")

from leveret.console.app import create_app  # noqa: E402

__all__ = ["create_app"]
