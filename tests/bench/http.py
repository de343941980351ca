"""The HTTP API against two routes that do nothing: FastAPI's, on the same uvicorn, and the server's own /healthz."""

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
    """The Timings of each kind of key by its name, of the empty FastAPI route, and of /healthz."""
    with LocalPostgres() as postgres:
        url = migrated(postgres.url)
        with Ledger(url) as ledger, Daemon(url) as daemon, Server(url) as server, _empty_route() as empty_port:
            ledger.set_budget(_TENANT, cap=CAP)
            daemon.wait_for("expiry_tick_complete")

            def product_turn(key):
                timing = uvloop.run(
                    _turn(server.port, _reserves_and_settles(key, "/v1/holds", "/v1/holds/%s/settle"), seconds)
                )
                ledger.run_tick()  # seals the rest, so that none of the product's work slows the empty route
                return timing

            keys = [make_key(url, "spend", *prefixes) for prefixes in KEYS.values()]
            *timings, empty, health = in_turns(
                rounds,
                *(partial(product_turn, key) for key in keys),
                lambda: uvloop.run(_turn(empty_port, _reserves_and_settles(keys[0], "/", "/"), seconds)),
                lambda: uvloop.run(_turn(server.port, _health_checks(keys[0]), seconds)),
            )
        holdkeeper(url, "check")
    return dict(zip(KEYS, timings, strict=True)), empty, health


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


def _reserves_and_settles(key, reserve_path, settle_path):
    """Gives the two requests of a pair. The second depends on the reply to the first."""
    reserve_head, settle_head = (request_head("POST", path, key) for path in (reserve_path, settle_path))
    return (
        lambda: (reserve_head, _RESERVE % next(_references)),
        lambda hold: (settle_head.replace(b"%s", hold[_ID]), _SETTLE),
    )


def _health_checks(key):
    request = request_head("GET", "/healthz", key), b""
    return lambda: request, lambda _: request


async def _turn(port, pair, seconds):
    """Each caller has a connection, on which it makes the pair again and again. A latency is that of one request."""
    first, second = pair
    connections, latencies = [await Connection.open(port) for _ in range(CALLERS)], []

    async def call(connection):
        while (began := time.perf_counter()) < started + seconds:
            status, reply = await connection.send(*first())
            between = time.perf_counter()
            assert status == 200, reply
            status, reply = await connection.send(*second(reply))
            assert status == 200, reply
            latencies.extend((between - began, time.perf_counter() - between))
        connection.close()

    started = time.perf_counter()
    await asyncio.gather(*map(call, connections))
    return Timing.of(latencies, time.perf_counter() - started)
