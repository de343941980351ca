"""The product against its baseline."""

import asyncio
from dataclasses import dataclass

import psycopg
from psycopg_pool import AsyncConnectionPool, ConnectionPool
from support import Daemon, holdkeeper, migrated, sql
from support.holds import seed

from bench import baseline
from bench.loads import (
    CAP,
    COST,
    ESTIMATE,
    Timing,
    in_turns,
    on_tasks,
    on_threads,
    product_pair,
    tenant_names,
    ticks,
)
from holdkeeper import AsyncLedger, Ledger
from holdkeeper.local import LocalPostgres

DISKS = {"this disk": {}, "1 ms flush": {"commit_delay": "1000", "commit_siblings": "0"}}
TICKS = "Ticks of 500 over 50 tenants"
LONE = "One caller, median latency"
# The least ratio that is wanted on each disk. A lone caller may take 1.3 times as long as the baseline.
TARGETS = {
    TICKS: (1.8, 10),
    "64 async callers, one tenant": (7, 15),
    "64 async callers, 1,000 tenants": (4, 5),
    LONE: (1 / 1.3, 1 / 1.3),
}


@dataclass
class Row:
    work: str
    disk: str
    product: Timing
    baseline: Timing

    @property
    def ratio(self):
        """Above 1, the product is faster."""
        if self.work.endswith("latency"):
            return self.baseline.p50_ms / self.product.p50_ms
        return self.product.per_second / self.baseline.per_second

    @property
    def target(self):
        return dict(zip(DISKS, TARGETS.get(self.work, (None, None)), strict=True))[self.disk]


def measure(rounds, seconds):
    for disk, settings in DISKS.items():
        with LocalPostgres(settings=settings) as server:
            url = migrated(server.url)
            sql(url, baseline.TABLES)
            with Ledger(url) as ledger:
                for tenant in tenant_names(1000):
                    ledger.set_budget(tenant, cap=CAP)
            sql(url, "INSERT INTO plain_budget SELECT unnest(%s::text[]), %s", tenant_names(1000), CAP)
            yield Row(TICKS, disk, *_ticks(url, rounds))
            # The real daemon seals beside the ledger, on the same processors.
            with Daemon(url) as daemon:
                daemon.wait_for("expiry_tick_complete")
                for work, timings in _calls(url, rounds, seconds):
                    yield Row(work, disk, *timings)
            holdkeeper(url, "check")


def _ticks(url, rounds, ticks_in_round=4):
    count = 500 * ticks_in_round * (rounds + 1)
    seed(url, count, tenant=tenant_names(50), amount=ESTIMATE)
    sql(url, baseline.COPY_HOLDS)
    holdkeeper(url, "audit", "head")
    sql(url, "VACUUM ANALYZE")
    with Ledger(url) as ledger, psycopg.connect(url, autocommit=True) as connection:
        return in_turns(
            rounds,
            lambda: ticks(lambda: ledger.run_tick().holds_succeeded, ticks_in_round),
            lambda: ticks(lambda: baseline.tick(connection), ticks_in_round),
        )


def _calls(url, rounds, seconds):
    eight = {"min_size": 8, "max_size": 8, "kwargs": {"autocommit": True}}
    with Ledger(url) as ledger, ConnectionPool(url, **eight) as pool, asyncio.Runner() as loop:
        async_ledger, async_pool = AsyncLedger(url), AsyncConnectionPool(url, open=False, **eight)
        loop.run(async_pool.open(wait=True))

        def plain_pair(tenant):
            with pool.connection() as connection:
                hold_id = baseline.transact(connection, baseline.reserve(tenant, ESTIMATE))
            with pool.connection() as connection:
                baseline.transact(connection, baseline.settle(hold_id, COST))

        async def plain_async_pair(tenant):
            async with async_pool.connection() as connection:
                hold_id = await baseline.transact_async(connection, baseline.reserve(tenant, ESTIMATE))
            async with async_pool.connection() as connection:
                await baseline.transact_async(connection, baseline.settle(hold_id, COST))

        async def async_pair(tenant):
            await async_ledger.settle((await async_ledger.reserve(tenant, ESTIMATE, ttl=60)).id, COST)

        def tasks(*arguments):
            return loop.run(on_tasks(*arguments))

        def compare(load, product, plain, callers, tenants):
            def product_turn():
                timing = load(product, callers, tenant_names(tenants), seconds)
                ledger.run_tick()  # seals the rest, so that none of the product's work slows the baseline
                return timing

            return in_turns(rounds, product_turn, lambda: load(plain, callers, tenant_names(tenants), seconds))

        asynchronous, threaded = (tasks, async_pair, plain_async_pair), (on_threads, product_pair(ledger), plain_pair)
        yield "64 async callers, one tenant", compare(*asynchronous, 64, 1)
        yield "64 async callers, 1,000 tenants", compare(*asynchronous, 64, 1000)
        yield LONE, compare(*threaded, 1, 1)
        yield "One async caller, median latency", compare(*asynchronous, 1, 1)
        yield "64 threads, one tenant", compare(*threaded, 64, 1)
        yield "64 threads, 1,000 tenants", compare(*threaded, 64, 1000)
        loop.run(async_ledger.close())
        loop.run(async_pool.close())
