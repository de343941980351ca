"""How long writes wait while a full database of 0.1 is upgraded."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
from support import holdkeeper, migrated, sql, wait_until
from support.books import SqlCaller
from support.releases import frozen_site

from bench.loads import COST, ESTIMATE, tenant_names
from holdkeeper.local import LocalPostgres
from holdkeeper.values import new_id

_BATCH = 250
_CALLERS = 4


def measure(holds):
    """Returns the seconds that migrate took, those of the slowest call beside it, and how many calls there were."""
    with LocalPostgres() as server, frozen_site(server, "0.1") as site, ThreadPoolExecutor(_CALLERS) as threads:
        _fill(site.app, holds)
        sql(site.admin, "VACUUM ANALYZE")
        stop, latencies = threading.Event(), []
        callers = [threads.submit(_keep_calling, site.app, name, latencies, stop) for name in tenant_names(_CALLERS)]
        wait_until(lambda: len(latencies) > 1000)
        started = time.perf_counter()
        migrated(site.owner)
        seconds, calls_by_then = time.perf_counter() - started, len(latencies)
        wait_until(lambda: len(latencies) > calls_by_then + 1000)
        stop.set()
        for caller in callers:
            caller.result()  # none of its calls failed
        holdkeeper(site.app, "check")
        return seconds, max(latencies), len(latencies)


def _fill(url, holds):
    """By 0.1's own functions. Each hold counts against a tenant and its organisation, and 1 in 50 is refunded."""
    tenants = tenant_names(1000)
    with psycopg.connect(url, autocommit=True) as connection:

        def apply(calls):
            statuses = connection.execute("SELECT DISTINCT status FROM holdkeeper.apply(%s, 0)", [json.dumps(calls)])
            assert statuses.fetchall() == [("ok",)]

        for name, also in [("company", []), *((name, ["company"]) for name in tenants)]:
            settings = json.dumps({"cap": None, "also": also})
            connection.execute("SELECT holdkeeper.set_budget(%s, %s, 'first', NULL, NULL)", [name, settings])
        for first in range(0, holds, _BATCH):
            taken = {new_id(): tenants[number % len(tenants)] for number in range(first, first + _BATCH)}
            reserve = {"op": "reserve", "amount": str(ESTIMATE), "ttl_seconds": 60}
            apply([reserve | {"hold_id": id, "reference": id, "tenant": tenant} for id, tenant in taken.items()])
            apply([{"op": "settle", "hold_id": id, "amount": str(COST)} for id in taken])
            apply([{"op": "refund", "hold_id": id, "reference": id} for id in list(taken)[::50]])
            connection.execute("SELECT holdkeeper.seal()")


def _keep_calling(url, tenant, latencies, stop):
    with psycopg.connect(url, autocommit=True) as connection:
        caller = SqlCaller(connection)
        while not stop.is_set():
            started = time.perf_counter()
            caller.settle(caller.reserve(tenant, ESTIMATE, ttl=60).id, COST)
            latencies.append(time.perf_counter() - started)
