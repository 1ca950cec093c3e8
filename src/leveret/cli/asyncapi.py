"""`leveret asyncapi`."""

import json
import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

from leveret.broker import split_urls
from leveret.cli.common import JsonOption, load_service
from leveret.cli.terminal import print_json
from leveret.ops.asyncapi import asyncapi_document


def asyncapi(
    target: Annotated[str, typer.Argument(metavar="MODULE:SERVICE", help="The service, from the current folder.")],
    api_version: Annotated[str, typer.Option(help="The document's info.version.")] = "1.0.0",
    url: Annotated[
        str | None, typer.Option("--url", help="List this broker under servers, without its credentials.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Print a service's AsyncAPI 3 document. It needs no broker."""
    with redirect_stdout(sys.stderr):  # whatever the module prints must stay out of the document
        service = load_service(target)
    document = asyncapi_document(service, api_version, split_urls(url) if url else ())
    if as_json:
        print_json(document)
    else:
        print(json.dumps(document, indent=2, default=str))


def register(app: typer.Typer) -> None:
    app.command()(asyncapi)
