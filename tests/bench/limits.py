"""How far large changes of limits, and a client that is refused all the time, delay other calls."""

import math
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from support import migrated, sql, wait_until
from support.books import spend
from support.limits import add_followers, events, sync

from bench.loads import COST, ESTIMATE
from holdkeeper import Ledger, OverBudget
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


def beside_refusals(url, seconds):
    """A neighbour's median time beside a refused client, over that alone; refusals a second; and their events."""
    with Ledger(url) as refused:
        refused.set_budget("user:greedy", caps={"day": 0})
        with _reserving(url, ["user:1"]) as alone:
            time.sleep(seconds)
        with _reserving(url, ["user:1"]) as beside:
            started, count = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - started) < seconds:
                time.sleep(max(count / _REFUSALS_A_SECOND - elapsed, 0))
                with suppress(OverBudget):
                    refused.reserve("user:greedy", ESTIMATE, ttl=60)
                count += 1
    return statistics.median(beside) / statistics.median(alone), math.floor(count / elapsed), len(events(url))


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
