"""/metrics and /healthz."""

import json
import socket
import socketserver
from collections.abc import Callable
from http import HTTPStatus
from urllib.parse import urlsplit

from prometheus_client.exposition import MetricsHandler

from holdkeeper.daemon.logs import log
from holdkeeper.daemon.settings import DEFAULT_METRICS_ADDRESS
from holdkeeper.db.threads import start_thread
from holdkeeper.errors import InvalidInput


def serve(
    setting: tuple[str, int] | bool, problem: Callable[[], str | None], default: tuple[str, int] | None = None
) -> str | None:
    """Start serving, and return the address, if any."""
    if setting is False:
        return None
    host, port = (default or DEFAULT_METRICS_ADDRESS) if setting is True else setting

    class Handler(MetricsHandler):
        timeout = 10

        def do_GET(self) -> None:
            match urlsplit(self.path).path:
                case "/metrics":
                    super().do_GET()
                case "/healthz":
                    found = problem()
                    self.send_response(HTTPStatus.SERVICE_UNAVAILABLE if found else HTTPStatus.OK)
                    self.send_header("Content-Type", "application/json")
                    self.end_headers()
                    self.wfile.write(json.dumps({"healthy": not found, "problem": found}).encode() + b"\n")
                case _:
                    self.send_error(HTTPStatus.NOT_FOUND)

    class Server(socketserver.ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        allow_reuse_address = True
        daemon_threads = True

        def handle_error(self, request: object, client_address: object) -> None:
            log.debug("metrics_request_failed", exc_info=True)

    try:
        server = Server((host, port), Handler)
    except OSError as error:
        message = (
            f"Cannot serve metrics on {host}:{port} ({error.strerror}); "
            "set HOLDKEEPER_METRICS_ADDR to a free address, or to off."
        )
        if setting is not True:
            raise InvalidInput(message) from None
        log.warning("metrics_unavailable", error=message)
        return None
    start_thread("metrics", server.serve_forever)
    return f"{host}:{server.server_address[1]}"
