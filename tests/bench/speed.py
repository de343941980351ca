"""The product against its baseline."""

import asyncio
import re
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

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
from bench.processes import ORGANISATION, plain_pair, processes
from holdkeeper import AsyncLedger, Ledger
from holdkeeper.local import LocalPostgres

DISKS = {"this disk": {}, "1 ms flush": {"commit_delay": "1000", "commit_siblings": "0"}}
TICKS = "Ticks of 500 over 50 tenants"
PROCESSES = "16 processes, one tenant"
KEYS = "16 processes, 200 keys of one organisation"
LONE = "One caller"
TASKS = "64 async callers, one tenant"
MANY_TENANTS = "64 async callers, 1,000 tenants"
# The least ratio that is wanted on each disk.
TARGETS = {
    PROCESSES: (1.4, 4),
    KEYS: (1.2, 3),
    LONE: (0.75, 0.9),
    TASKS: (8, 18),
    MANY_TENANTS: (4, 4.5),
    TICKS: (2.2, 11),
}
_KEY_NAMES = [f"key-{number}" for number in range(200)]
_CONNECTIONS = "SELECT count(*) FROM pg_stat_activity WHERE application_name = %s"


@dataclass
class Row:
    work: str
    disk: str
    product: Timing
    baseline: Timing
    connections: int

    @property
    def ratio(self):
        """Above 1, the product is faster."""
        return self.product.per_second / self.baseline.per_second

    @property
    def target(self):
        return dict(zip(DISKS, TARGETS.get(self.work, (None, None)), strict=True))[self.disk]


def measure(rounds, seconds, only=""):
    """`only` is a pattern for the disk and the work of the rows to measure."""
    for disk, settings in DISKS.items():
        with LocalPostgres(settings=settings) as server:
            url = _with_budgets(migrated(server.url))
            if re.search(only, f"{disk}: {TICKS}"):
                yield Row(TICKS, disk, *_ticks(url, rounds), connections=1)
            # The real daemon seals beside the ledger, on the same processors.
            with Daemon(url) as daemon, Ledger(url) as sealer:
                daemon.wait_for("expiry_tick_complete")
                for number, (work, (sides, *arguments)) in enumerate(_WORKS.items()):
                    if re.search(only, f"{disk}: {work}"):
                        name = f"row-{number}"  # by which the product's connections are counted
                        with sides(url, f"{url}?application_name={name}", seconds, *arguments) as (product, plain):
                            yield Row(work, disk, *_compare(url, name, sealer, rounds, product, plain))
            holdkeeper(url, "check")


def _with_budgets(url):
    sql(url, baseline.TABLES)
    with Ledger(url) as ledger:
        for tenant in [ORGANISATION, *tenant_names(1000)]:
            ledger.set_budget(tenant, cap=CAP)
        for key in _KEY_NAMES:
            ledger.set_budget(key, cap=CAP, also=[ORGANISATION])
    sql(url, "INSERT INTO plain_budget SELECT tenant, cap FROM holdkeeper.budgets")
    return url


def _compare(url, name, sealer, rounds, product, plain):
    counts = []

    def product_turn():
        timing = product()
        counts.extend(sql(url, _CONNECTIONS, name)[0])
        sealer.run_tick()  # seals the rest, so that none of the product's work slows the baseline
        return timing

    return *in_turns(rounds, product_turn, plain), max(counts)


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


# Each of these gives a turn of the product and one of the baseline.

_EIGHT = {"min_size": 8, "max_size": 8, "kwargs": {"autocommit": True}}


@contextmanager
def _in_processes(url, product_url, seconds, side, tenants):
    with processes(product_url if side == "sql" else url, product_url, 16) as turn:
        yield lambda: turn(side, tenants, seconds), lambda: turn("baseline", tenants, seconds)


@contextmanager
def _alone(url, product_url, seconds, tenants):
    with Ledger(product_url) as ledger, psycopg.connect(url, autocommit=True) as connection:
        yield [
            partial(on_threads, pair, 1, tenants, seconds) for pair in (product_pair(ledger), plain_pair(connection))
        ]


@contextmanager
def _in_threads(url, product_url, seconds, tenants):
    with Ledger(product_url) as ledger, ConnectionPool(url, **_EIGHT) as pool:

        def plain(tenant):
            with pool.connection() as connection:
                plain_pair(connection)(tenant)

        yield [partial(on_threads, pair, 64, tenants, seconds) for pair in (product_pair(ledger), plain)]


@contextmanager
def _in_tasks(url, product_url, seconds, callers, tenants):
    ledger, pool = AsyncLedger(product_url), AsyncConnectionPool(url, open=False, **_EIGHT)

    async def product(tenant):
        await ledger.settle((await ledger.reserve(tenant, ESTIMATE, ttl=60)).id, COST)

    async def plain(tenant):
        async with pool.connection() as connection:
            hold_id = await baseline.transact_async(connection, baseline.reserve([tenant], ESTIMATE))
        async with pool.connection() as connection:
            await baseline.transact_async(connection, baseline.settle([tenant], hold_id, ESTIMATE, COST))

    with asyncio.Runner() as loop:
        loop.run(pool.open(wait=True))
        yield [lambda pair=pair: loop.run(on_tasks(pair, callers, tenants, seconds)) for pair in (product, plain)]
        loop.run(ledger.close())
        loop.run(pool.close())


_WORKS = {
    PROCESSES: (_in_processes, "product", tenant_names(1)),
    KEYS: (_in_processes, "product", _KEY_NAMES),
    "16 processes by SQL's CALL, one tenant": (_in_processes, "sql", tenant_names(1)),
    LONE: (_alone, tenant_names(1)),
    TASKS: (_in_tasks, 64, tenant_names(1)),
    MANY_TENANTS: (_in_tasks, 64, tenant_names(1000)),
    "64 threads, one tenant": (_in_threads, tenant_names(1)),
    "One async caller": (_in_tasks, 1, tenant_names(1)),
}
