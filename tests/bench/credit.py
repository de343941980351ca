"""A reserve and settle beside many grants, against the same with one. Also the calls that move credit."""

import time
from datetime import UTC, datetime, timedelta
from functools import partial

from support import migrated, sql
from support.credit import add_grants

from bench.loads import CAP, in_turns, on_threads, product_pair
from holdkeeper import Ledger
from holdkeeper.local import LocalPostgres
from holdkeeper.testing import set_clock

_YEAR = timedelta(days=365)


def beside_grants(rounds, seconds):
    """For each budget: the median time of a reserve and settle, and that over the time with one grant."""
    tenants = ["One grant", "100 live grants", "10,000 spent grants"]
    with LocalPostgres() as server, Ledger(url := migrated(server.create_database())) as ledger:
        for tenant in tenants:
            ledger.set_budget(tenant, prepaid=True)
        add_grants(url, tenants[2], 10_000, are_spent=True)
        for tenant, live in zip(tenants, (1, 100, 1), strict=True):
            for number in range(live):
                ledger.grant(tenant, CAP // live, expires=_YEAR + timedelta(days=number))
        sql(url, "VACUUM ANALYZE")
        turns = (partial(on_threads, product_pair(ledger), 1, [tenant], seconds) for tenant in tenants)
        timings = in_turns(rounds, *turns)
    for tenant, timing in zip(tenants, timings, strict=True):
        yield tenant, timing.p50_ms, timing.p50_ms / timings[0].p50_ms


def catching_up():
    """For each allowance, after five idle years: the seconds of a balance, and of the first reserve."""
    start = datetime(2026, 1, 1, tzinfo=UTC)
    allowances = {
        "Monthly": {"every": "month", "rollover": 500},
        "Daily": {"every": "day", "rollover": 500},
        "Daily, all rolled over": {"every": "day", "rollover": CAP},
    }
    with LocalPostgres() as server, Ledger(migrated(server.create_database())) as ledger:
        set_clock(ledger, start)
        for tenant, terms in allowances.items():
            ledger.set_budget(tenant, prepaid=True, warn_below=1)
            ledger.set_allowance(tenant, 1000, **terms)
        set_clock(ledger, start + 5 * _YEAR)
        for tenant in allowances:
            yield tenant, _seconds(ledger.balance, tenant), _seconds(ledger.reserve, tenant, 1, ttl=60)


def _seconds(call, *args, **options):
    started = time.perf_counter()
    call(*args, **options)
    return time.perf_counter() - started
