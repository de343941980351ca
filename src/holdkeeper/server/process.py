"""Start the server, and stop it once the requests in flight have been answered and their costs sent."""

import asyncio
import gc
import logging
import os
import resource
import signal
import socket
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from functools import partial
from typing import Any, TextIO

import uvicorn
import uvloop

from holdkeeper.daemon import endpoints
from holdkeeper.daemon.log_queue import LogQueue
from holdkeeper.daemon.logs import log, send_logs_to
from holdkeeper.daemon.settings import metrics_address
from holdkeeper.db.threads import in_background
from holdkeeper.errors import HoldkeeperError, Unavailable
from holdkeeper.server.access import Access, HoldTenants, KeyLedger
from holdkeeper.server.app import App
from holdkeeper.server.connection import Connection
from holdkeeper.server.keyring import Keyring
from holdkeeper.server.readers import Readers
from holdkeeper.server.traffic import Traffic, leave_out_free_text
from holdkeeper.server.unchecked_costs import UncheckedCosts

DEFAULT_METRICS_ADDRESS = ("127.0.0.1", 9465)  # beside the daemon's

_MOST_CONNECTIONS = 4096
_CALL_SECONDS = 10
_LAST_PUSH_SECONDS = 1
_LAST_LOG_SECONDS = 1


class Server:
    def __init__(self, url: str | None, logs: TextIO) -> None:
        self._log_queue = LogQueue(logs)
        self._log_queue.addFilter(leave_out_free_text)
        send_logs_to(logs, self._log_queue)
        self._traffic = Traffic(lost_log_lines=lambda: self._log_queue.lost_lines)
        self._ledger = KeyLedger(url, timeout=_CALL_SECONDS)
        self._readers = Readers(url)
        hold_tenants = HoldTenants()
        self._keyring = Keyring(url, lambda key: Access(key, self._ledger, self._readers, hold_tenants))
        self._unchecked_costs = UncheckedCosts(self._keyring)

    def run(self, host: str, port: int, received: Callable[[], signal.Signals | None]) -> None:
        """Return once `received` gives a signal. Raise if the start fails, or if a cost could not be sent."""
        try:
            uvloop.run(self._run(_listen(host, port), received))
        finally:
            wait([in_background("push", self._traffic.close)], _LAST_PUSH_SECONDS)
            self._log_queue.wait_until_written(_LAST_LOG_SECONDS)

    async def _run(self, listener: socket.socket, received: Callable[[], signal.Signals | None]) -> None:
        await self._read_first_keys()
        server = uvicorn.Server(self._config())
        host, port = listener.getsockname()[:2]
        log.info(
            "process_start",
            pid=os.getpid(),
            address=f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}",
            metrics_address=endpoints.serve(metrics_address(), self._problem, DEFAULT_METRICS_ADDRESS),
        )
        # By default the collector runs several times in each batch of requests, and goes through all the imports.
        gc.freeze()
        gc.set_threshold(20_000)
        reading = asyncio.create_task(self._keyring.keep_reading())
        sending = asyncio.create_task(self._unchecked_costs.keep_sending())
        serving = asyncio.create_task(server.serve([listener]))
        while not serving.done():
            if received():  # uvicorn has its own handlers only while it serves
                server.should_exit = True
            await asyncio.wait([serving], timeout=1)
            self._traffic.report()
        sending.cancel()
        try:
            await self._unchecked_costs.close()
            serving.result()
        finally:
            reading.cancel()
            await self._ledger.close()
        self._readers.close()
        self._keyring.close()
        log.info("process_shutdown", signal=getattr(received(), "name", None))

    async def _read_first_keys(self) -> None:
        """An outage passes by itself, so the server starts all the same. Any other error ends it."""
        try:
            await self._keyring.read()
        except Unavailable as error:
            log.error("keys_unreadable", error=str(error))
        else:
            if not self._keyring:
                log.warning("no_keys", advice="Every request is refused until you run `holdkeeper key create`.")

    def _problem(self) -> str | None:
        return None if self._keyring.is_trusted else "The database cannot be read."

    def _config(self) -> uvicorn.Config:
        protocol: Any = partial(Connection, traffic=self._traffic, most_connections=_make_room_for_connections())
        return uvicorn.Config(
            App(self._keyring, self._unchecked_costs, self._traffic),
            http=protocol,
            ws="none",
            lifespan="off",
            interface="asgi3",
            proxy_headers=False,
            server_header=False,
            access_log=False,
            log_config=None,
            log_level=logging.WARNING,
        )


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address[:2], family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (")[0].lower()
        raise HoldkeeperError(
            f"Cannot listen on {host}, port {port} ({cause}); choose another with --host or --port."
        ) from None


def _make_room_for_connections() -> int:
    """How many can be served. As many files again are left for those being refused, and for the database."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(2 * _MOST_CONNECTIONS, hard)), hard))
    return min(_MOST_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
