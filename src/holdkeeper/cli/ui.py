"""`ui`."""

import os
import secrets
import socket
from concurrent.futures import wait
from typing import Annotated, NoReturn

import typer

from holdkeeper.cli.options import Url, needing_extra
from holdkeeper.cli.signals import catch_stop_signals
from holdkeeper.db.threads import in_background
from holdkeeper.db.url import connection_options
from holdkeeper.errors import HoldkeeperError

_HOST = "127.0.0.1"


def ui(
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 takes any free one.")] = 0,
    url: Url = None,
) -> NoReturn:
    """Serve a read-only page for support and on-call staff on 127.0.0.1, and print its secret address."""
    received = catch_stop_signals()
    with needing_extra("ui", "The support page"):
        import uvicorn

        from holdkeeper.web.app import support_page
    connection_options(url)  # a database that is down gets a page, but a bad URL will never work
    try:
        listener = socket.create_server((_HOST, port))
    except OSError as error:
        cause = os.strerror(error.errno or 0).lower()
        raise HoldkeeperError(f"Cannot listen on port {port} ({cause}); choose another with --port.") from None

    token = secrets.token_urlsafe(24)
    # No access log, since every path has the token.
    config = uvicorn.Config(support_page(url, token), access_log=False, log_level="error", lifespan="off", ws="none")
    server = uvicorn.Server(config)
    serving = in_background("ui", lambda: server.run([listener]))
    is_announced = False
    while not received():
        if wait([serving], 0.1).done:
            raise HoldkeeperError(f"The support page stopped: {serving.exception()}")
        if server.started and not is_announced:
            print(f"http://{_HOST}:{listener.getsockname()[1]}/{token}/", flush=True)
            is_announced = True
    os._exit(0)  # a page may be stuck on the database, and none has anything to save
