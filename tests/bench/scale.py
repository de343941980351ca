"""The product against itself, at one and at ten times the size."""

import asyncio
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
from support import Daemon, environment, holdkeeper, migrated, sql, wait_until
from support.commands import BIN
from support.holds import seed

from bench.loads import CAP, COST, ESTIMATE, Timing, in_turns, tenant_names, ticks
from holdkeeper import AsyncLedger, Ledger, Release
from holdkeeper.local import LocalPostgres


def _new_ledger(server):
    url = migrated(server.create_database())
    with Ledger(url) as ledger:
        for tenant in tenant_names(50):
            ledger.set_budget(tenant, cap=CAP)
    return url


def history(sizes, rounds):
    """For each size: how the ledger got there, and the Timings of three calls beside it and on an empty database."""
    with LocalPostgres() as server:
        full, closed = _new_ledger(server), 0
        for size in sizes:
            filling = _close_holds(full, size - closed)
            closed = size
            empty = _new_ledger(server)
            yield size, filling, _compare(full, empty, rounds)
            server.drop_database(empty)


def _close_holds(url, count):
    """Real calls at full speed, beside the real daemon. Returns pairs a second, and the longest wait for a seal."""
    todo, tenants = iter(range(count)), tenant_names(50)

    async def caller(ledger):
        for number in todo:
            await ledger.settle((await ledger.reserve(tenants[number % 50], ESTIMATE, ttl=60)).id, COST)

    async def load():
        async with AsyncLedger(url) as ledger:
            await asyncio.gather(*(caller(ledger) for _ in range(64)))

    oldest = "SELECT extract(epoch FROM clock_timestamp() - at) FROM holdkeeper.audit_pending ORDER BY id LIMIT 1"
    with Daemon(url) as daemon, ThreadPoolExecutor(1) as thread:
        daemon.wait_for("expiry_tick_complete")
        started, waits = time.monotonic(), [0]
        loading = thread.submit(asyncio.run, load())
        while not loading.done():
            waits += [float(wait) for (wait,) in sql(url, oldest)]
            time.sleep(0.3)
        loading.result()
        return count / (time.monotonic() - started), max(waits)


def _compare(full, empty, rounds, calls=500, ticks_in_round=2):
    def timed(call, arguments):
        latencies = []
        for argument in arguments:
            started = time.perf_counter()
            call(argument)
            latencies.append(time.perf_counter() - started)
        return Timing.of(latencies, sum(latencies))

    def measures(ledger):
        taken = []

        def reserve(tenant):
            taken.append(ledger.reserve(tenant, ESTIMATE, ttl=600).id)

        return (
            lambda: timed(reserve, tenant_names(50) * (calls // 50)),
            lambda: timed(lambda _: ledger.settle(taken.pop(), COST), range(calls)),
            lambda: ticks(lambda: ledger.run_tick().holds_succeeded, ticks_in_round),
        )

    for url in (full, empty):
        seed(url, 500 * ticks_in_round * (rounds + 1), tenant=tenant_names(50), amount=ESTIMATE)
        holdkeeper(url, "audit", "head")
        sql(url, "VACUUM ANALYZE")  # as autovacuum would, but not in the middle of the measurement
    with Ledger(full) as beside_history, Ledger(empty) as beside_nothing:
        timings = in_turns(rounds, *measures(beside_history), *measures(beside_nothing))
    return dict(zip(("reserve", "settle", "tick"), zip(timings[:3], timings[3:], strict=True), strict=True))


def draining(sizes):
    """For each size: the seconds and peak megabytes of the daemon that drains it, and of verifying its chain."""
    with LocalPostgres() as server:
        for size in sizes:
            url = _new_ledger(server)
            seed(url, size, tenant=tenant_names(50), amount=ESTIMATE)
            holdkeeper(url, "audit", "head")
            sql(url, "VACUUM ANALYZE")
            drained = _drain(url, size)
            [(records,)] = sql(url, "SELECT max(seq) FROM holdkeeper.audit")
            yield size, drained, records, _verify(url)
            server.drop_database(url)


def _drain(url, size):
    with Daemon(url) as daemon:
        daemon.wait_for("process_start")
        started, process, peak = time.monotonic(), psutil.Process(daemon.process.pid), 0

        def is_drained():
            nonlocal peak
            peak = max(peak, process.memory_info().rss)
            return daemon.metrics()["ai_expiry_holds_succeeded_total"] == size

        wait_until(is_drained, timeout=3600, interval=0.25)
        return time.monotonic() - started, peak / 1e6


def _verify(url):
    started, peak = time.monotonic(), 0
    with psutil.Popen(
        [BIN / "holdkeeper", "audit", "verify"], env=environment(url), stdout=subprocess.DEVNULL
    ) as verify:
        while verify.poll() is None:
            peak = max(peak, verify.memory_info().rss)
            time.sleep(0.05)
    assert verify.returncode == os.EX_OK
    return time.monotonic() - started, peak / 1e6


def policy_rate(count):
    """Holds a second that a trivial policy releases, in pages of the default size, its workers' start included."""
    with LocalPostgres() as server, Ledger(url := _new_ledger(server)) as ledger:
        seed(url, count, tenant=tenant_names(50), amount=ESTIMATE)
        started, released = time.monotonic(), 0
        while released < count:
            released += ledger.reconcile_holds(older_than=0, reconciler=lambda hold: Release()).released
        return count / (time.monotonic() - started)
