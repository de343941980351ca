"""How far large changes of limits, and a client that is refused all the time, delay other calls."""

import asyncio
import multiprocessing
import statistics
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial

from support import migrated, sql, wait_until
from support.books import spend
from support.limits import add_followers, events, sync

from bench.loads import COST, ESTIMATE, Timing, call_until, in_turns, product_pair
from holdkeeper import AsyncLedger, Ledger, OverBudget
from holdkeeper.local import LocalPostgres

_FILE_SIZE = 5000
_REFUSALS_A_SECOND = 1000


@contextmanager
def company(followers):
    with LocalPostgres() as server:
        url = migrated(server.create_database())
        with Ledger(url) as ledger:
            ledger.set_budget("company", cap=10**9)
            ledger.set_default("user:", caps={"day": 10**6, "month": 10**7}, also=["company"], warn_at=[80])
            spend(ledger, 0, "user:0")
        add_followers(url, 1, followers)
        sql(url, "VACUUM ANALYZE")
        yield url


def delays(url):
    """For each change: the seconds that it took, and those of the slowest reserve and settle beside it."""
    names = [f"user:{number}" for number in range(_FILE_SIZE)]
    new = {f"key:{number}": {"cap": 5, "also": ["company"]} for number in range(_FILE_SIZE)}
    changes = {
        "Changing their default": lambda: sync(url, defaults={"user:": {"caps": {"day": 10**5, "month": 10**6}}}),
        f"A sync that makes {_FILE_SIZE:,} budgets": lambda: sync(url, budgets=new),
        f"A sync that changes {_FILE_SIZE:,} budgets in use, and their company": lambda: sync(
            url, budgets={name: {"caps": {"day": 10**4}} for name in names} | {"company": {"cap": 10**8}}
        ),
    }
    for title, change in changes.items():
        with _reserving(url, names) as latencies:
            started = time.perf_counter()
            assert change()["status"] == "ok"
            seconds = time.perf_counter() - started
        yield title, seconds, max(latencies)


def beside_refusals(url, rounds, seconds):
    """For a refused client in another process: its rate, its events, and a neighbour's median time over that alone.

    The one on an unrelated budget shares only the processors and the disk with the neighbour.
    """
    refused = {"Under the neighbour's company": "user:greedy", "On an unrelated budget": "stranger"}
    with Ledger(url) as ledger:
        ledger.set_budget("user:greedy", caps={"day": 0})
        ledger.set_budget("stranger", caps={"day": 0}, warn_at=[80])
    rates = {tenant: [] for tenant in refused.values()}

    with Ledger(url) as neighbour, ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:

        def turn(tenant):
            end = time.perf_counter() + seconds  # one clock for both processes
            refusing = tenant and process.submit(_be_refused, url, tenant, end)
            latencies = call_until(product_pair(neighbour), ["user:1"], 0, end)
            if refusing:
                rates[tenant].append(refusing.result())
            return Timing.of(latencies, seconds)

        alone, *beside = in_turns(rounds, *(partial(turn, tenant) for tenant in (None, *refused.values())))
    for (where, tenant), timing in zip(refused.items(), beside, strict=True):
        made = events(url).count(("budget.refused", tenant))
        yield where, statistics.median(rates[tenant]), made, timing.p50_ms / alone.p50_ms


def _be_refused(url, tenant, end):
    """Returns its refusals a second. It calls on a schedule, since a caller that waits for each answer falls behind."""

    async def refused_call(ledger):
        with suppress(OverBudget):
            await ledger.reserve(tenant, ESTIMATE, ttl=60)

    async def keep_calling():
        async with AsyncLedger(url) as ledger, asyncio.TaskGroup() as calls:
            count = 0
            while (now := time.perf_counter()) < end:
                await asyncio.sleep(started + count / _REFUSALS_A_SECOND - now)
                calls.create_task(refused_call(ledger))
                count += 1
        return count

    started = time.perf_counter()
    return asyncio.run(keep_calling()) / (time.perf_counter() - started)


@contextmanager
def _reserving(url, names):
    """Yields the seconds of each reserve and settle that a caller makes meanwhile, and a little before and after."""
    stop, latencies = threading.Event(), []

    def keep_reserving(ledger):
        while not stop.is_set():
            started = time.perf_counter()
            hold = ledger.reserve(names[len(latencies) % len(names)], ESTIMATE, ttl=60)
            ledger.settle(hold.id, COST)
            latencies.append(time.perf_counter() - started)

    with Ledger(url) as ledger, ThreadPoolExecutor(1) as thread:
        caller = thread.submit(keep_reserving, ledger)
        wait_until(lambda: len(latencies) > 100)
        latencies.clear()
        try:
            yield latencies
            count = len(latencies)
            wait_until(lambda: len(latencies) > count + 100)
        finally:
            stop.set()
        caller.result()
