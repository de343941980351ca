"""`serve`."""

import os
import sys
from typing import Annotated, NoReturn

import typer

from holdkeeper.cli.options import Url, needing_extra
from holdkeeper.cli.signals import catch_stop_signals


def serve(
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="It speaks plain HTTP, so put TLS in front.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 takes any free one.")] = 8300,
    url: Url = None,
) -> NoReturn:
    """Serve the HTTP API. Any number of servers can share a database."""
    received = catch_stop_signals()
    with needing_extra("server", "The HTTP API"):
        from holdkeeper.server.process import Server
    Server(url, sys.stdout).run(host, port, received)
    os._exit(0)  # a thread may still be stuck on the network
