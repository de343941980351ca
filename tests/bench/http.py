"""The HTTP API against an empty FastAPI route. Both get the same requests, from the same callers."""

import asyncio
import itertools
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import uvloop
from support import Daemon, environment, holdkeeper, migrated
from support.lean_http import Connection, request_head
from support.servers import Server, make_key

from bench.loads import CAP, COST, ESTIMATE, Timing, in_turns
from holdkeeper import Ledger
from holdkeeper.local import LocalPostgres
from holdkeeper.local.folder import HOST

CALLERS, TARGET = 64, 0.6
KEYS = {"A key with no prefixes": (), "A key with prefixes": ("tenant-", "user:")}
_TENANT = "tenant-0"
_RESERVE = f'{{"tenant":"{_TENANT}","amount":"{ESTIMATE}","ttl":60,"reference":"job-%d"}}'.encode()
_SETTLE = f'{{"actual":"{COST}"}}'.encode()
_ID = slice(len('{"id":"'), len('{"id":"') + 36)  # a hold's reply begins with it; any other text would get a 422
_references = itertools.count()


def measure(rounds, seconds):
    """For each kind of key, the Timing of holdkeeper's requests and that of the empty route's."""
    with LocalPostgres() as postgres:
        url = migrated(postgres.url)
        with Ledger(url) as ledger, Daemon(url) as daemon, Server(url) as server, _empty_route() as empty_port:
            ledger.set_budget(_TENANT, cap=CAP)
            daemon.wait_for("expiry_tick_complete")

            def product_turn(key):
                timing = uvloop.run(_turn(server.port, key, "/v1/holds", "/v1/holds/%s/settle", seconds))
                ledger.run_tick()  # seals the rest, so that none of the product's work slows the empty route
                return timing

            keys = [make_key(url, "spend", *prefixes) for prefixes in KEYS.values()]
            *timings, empty = in_turns(
                rounds,
                *(partial(product_turn, key) for key in keys),
                lambda: uvloop.run(_turn(empty_port, keys[0], "/", "/", seconds)),
            )
        holdkeeper(url, "check")
    return [(name, timing, empty) for name, timing in zip(KEYS, timings, strict=True)]


@contextmanager
def _empty_route():
    """Gives its port."""
    with socket.create_server((HOST, 0)) as listener:
        command = [sys.executable, "-m", "bench.empty_route", str(listener.fileno())]
        env = environment(None, {"PYTHONPATH": str(Path(__file__).parents[1])})
        process, port = subprocess.Popen(command, env=env, pass_fds=[listener.fileno()]), listener.getsockname()[1]
    try:
        yield port
    finally:
        process.kill()
        process.wait()


async def _turn(port, key, reserve_path, settle_path, seconds):
    """Each caller has a connection, on which it reserves and settles in turn. A latency is that of one request."""
    reserve_head, settle_head = (request_head("POST", path, key) for path in (reserve_path, settle_path))
    connections, latencies = [await Connection.open(port) for _ in range(CALLERS)], []

    async def call(connection):
        while (began := time.perf_counter()) < started + seconds:
            status, hold = await connection.send(reserve_head, _RESERVE % next(_references))
            reserved = time.perf_counter()
            assert status == 200, hold
            status, hold = await connection.send(settle_head.replace(b"%s", hold[_ID]), _SETTLE)
            assert status == 200, hold
            latencies.extend((reserved - began, time.perf_counter() - reserved))
        connection.close()

    started = time.perf_counter()
    await asyncio.gather(*map(call, connections))
    return Timing.of(latencies, time.perf_counter() - started)
