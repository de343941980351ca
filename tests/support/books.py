"""For tests of the rules about money."""

import json
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from types import SimpleNamespace
from uuid import uuid4

import psycopg
from psycopg.rows import dict_row
from psycopg.types.json import Jsonb

from holdkeeper import Conflict, HoldClosed, InvalidInput, OverBudget, UnknownHold, UnknownTenant
from holdkeeper.db.connection import Database
from holdkeeper.reports.check import check
from holdkeeper.testing import lapse
from support.databases import sql
from support.waiting import wait_until

ERRORS = {
    "over_budget": OverBudget,
    "unknown_tenant": UnknownTenant,
    "unknown_hold": UnknownHold,
    "hold_closed": HoldClosed,
    "conflict": Conflict,
    "invalid_input": InvalidInput,
}


class SqlCaller:
    """The public SQL functions, called by argument name, behind the signatures of `Ledger`."""

    def __init__(self, connection):
        self.connection = connection

    def _call(self, function, **arguments):
        casts = {"amount": "::numeric", "total": "::numeric", "actual": "::numeric", "also": "::text[]"}
        named = ", ".join(f"{name} => %({name})s{casts.get(name, '')}" for name in arguments)
        cursor = self.connection.cursor(row_factory=dict_row)
        [row] = cursor.execute(f"SELECT * FROM holdkeeper.{function}({named})", arguments)
        if row["status"] not in ("ok", "replayed"):
            raise ERRORS[row["status"]](row["message"])
        return SimpleNamespace(**row, id=row.get("hold_id"), replayed=row["status"] == "replayed")

    def reserve(self, tenant, amount, *, ttl, reference=None, also=(), metadata=None):
        return self._call(
            "reserve",
            tenant=tenant,
            amount=amount,
            ttl=None if ttl is None else timedelta(seconds=ttl),
            reference=uuid4().hex if reference is None else reference,
            also=list(also),
            metadata=None if metadata is None else Jsonb(metadata),
        )

    def heartbeat(self, id):
        return self._call("heartbeat", hold_id=id)

    def progress(self, id, total):
        return self._call("progress", hold_id=id, total=total)

    def resize(self, id, amount):
        return self._call("resize", hold_id=id, amount=amount)

    def settle(self, id, actual):
        return self._call("settle", hold_id=id, actual=actual)

    def release(self, id, reason=None):
        return self._call("release", hold_id=id, reason=reason)

    def balance(self, tenant):
        return self._call("balance", tenant=tenant)


def utc(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


def figures(ledger, tenant="acme"):
    """Spent, held and available."""
    balance = ledger.balance(tenant)
    return balance.spent, balance.held, balance.available


def decimals(*texts):
    return tuple(map(Decimal, texts))


def spend(ledger, amount, tenant="acme", **options):
    return ledger.settle(ledger.reserve(tenant, 0, ttl=60, **options).id, amount)


def expire(ledger, hold):
    lapse(ledger, hold.id)
    assert hold.id in ledger.run_tick().expired_hold_ids


def apply(connection, calls):
    """Send one batch, and return its results."""
    batch = json.dumps(calls, default=str)
    return connection.execute("SELECT holdkeeper.apply(%s::json, 0, NULL, NULL)", [batch]).fetchone()[0]


def audit_kinds(url, tenant="acme"):
    """The kinds of a tenant's records, sealed first."""
    sql(url, "SELECT holdkeeper.seal()")
    rows = sql(
        url, "SELECT extra ->> 'kind' FROM holdkeeper.audit WHERE extra ->> 'tenant_id' = %s ORDER BY seq", tenant
    )
    return [kind.removeprefix("ai.") for (kind,) in rows]


def problems(url):
    """What `holdkeeper check` finds."""
    with Database(url, timeout=60) as database:
        return check(database, lambda records, _: records).problems


def wait_for_lock_waiters(url, count=1):
    query = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
    with psycopg.connect(url, autocommit=True) as connection:
        wait_until(lambda: connection.execute(query).fetchone()[0] >= count, what=f"{count} waiting for a lock")
