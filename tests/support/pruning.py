"""For tests of pruning: a clock that moves cheaply, a history with a bit of everything, and what must not change."""

import gzip
import json
from collections import Counter
from datetime import timedelta
from types import SimpleNamespace

from holdkeeper import Ledger, keys
from holdkeeper.audit.archive import verify_with_archives
from holdkeeper.audit.chain import current_head, read_chain
from holdkeeper.db.connection import Database
from holdkeeper.prune import run
from support.books import spend, utc
from support.databases import sql

START = utc("2026-01-01 12:00")
DAY = timedelta(days=1)


def move_clock(url, at):
    """Unlike `set_clock`, it changes no function after the first time, so connections keep their plans."""
    if sql(url, "SELECT to_regclass('public.test_clock')") == [(None,)]:
        sql(
            url,
            """CREATE TABLE public.test_clock AS SELECT now() AS at; GRANT SELECT ON public.test_clock TO PUBLIC;
               CREATE OR REPLACE FUNCTION holdkeeper.clock() RETURNS timestamptz LANGUAGE sql VOLATILE
               AS 'SELECT at FROM public.test_clock'""",
        )
    sql(url, "UPDATE public.test_clock SET at = %s", at)


def prune(url, folder=None, *, days=35, **options):
    with Database(url, timeout=60) as database:
        return run.prune(database, days * 86400, folder, **options)


def keep_history(url):
    """Leaves the clock on day 100. Returns the holds by name: `gone` and `refunded` are old and closed."""
    move_clock(url, START)
    with Ledger(url, timeout=60) as ledger:
        ledger._gives_grace = False
        ledger.set_budget("team", caps={"month": 1000, "lifetime": 5000}, timezone="Asia/Tokyo", warn_at=[1])
        ledger.set_default("user:", cap=200, also=["team"])
        ledger.set_budget("acct", prepaid=True)
        ledger.set_budget("leaver", prepaid=True, also=["team"], label="Lee Leaver")
        ledger.grant("acct", 100, reference="trial", expires=14 * 86400, category="trial")
        ledger.set_allowance("acct", 30, every="month")
        ledger.grant("team", 5, reference="raise")
        ledger.grant("leaver", 9, reference="pack", category="pack")
        keys.create_key(ledger._database, "old", "read")
        holds = {
            "gone": spend(ledger, "10.000000000001", "user:1", reference="gone", metadata={"model": "large"}),
            "refunded": spend(ledger, 20, "acct", reference="refunded"),
            "open": ledger.reserve("user:2", 50, ttl=None, reference="open"),
            "expired": ledger.reserve("user:1", 1, ttl=60, reference="expired"),
            "revisited": spend(ledger, 30, "user:1", reference="revisited"),
        }
        spend(ledger, 9, "leaver")
        ledger.progress(holds["open"].id, 7)
        ledger.resize(holds["open"].id, 40)
        move_clock(url, START + 2.2 * DAY)
        ledger.run_tick()
        ledger.refund(holds["refunded"].id, reference="ticket")
        ledger.adjust("acct", 3, reference="storage")
        ledger.set_budget("team", timezone="America/New_York")
        ledger.delete_budget("leaver")
        move_clock(url, START + 99 * DAY)
        ledger.refund(holds["revisited"].id, 4)
        holds["recent"] = spend(ledger, 2, "acct", reference="recent")
        spend(ledger, 1, "user:1")
        move_clock(url, START + 100 * DAY)
        current_head(ledger._database)
    return SimpleNamespace(**{name: hold.id for name, hold in holds.items()})


def balances(url):
    """Of each budget, as stored and as summed afresh."""
    return sql(
        url,
        """SELECT tenant, balance, (SELECT holdkeeper.balance_json(holdkeeper.in_period(
                      holdkeeper.with_settings(budget, budget.settings), holdkeeper.clock()))
                  FROM holdkeeper.budget WHERE tenant_id = tenant)
           FROM holdkeeper.budgets ORDER BY tenant""",
    )


_KEYS = {"audit": ["seq", "chain"], "hold": ["id", "version"], "charge": ["reference", "kind"], "event": ["seq"]}


def stored_rows(url):
    """Enough of each row of the main tables to tell it from the others."""
    query = "SELECT to_jsonb(stored) FROM holdkeeper.{} stored"
    return Counter(_key(table, row) for table in _KEYS for (row,) in sql(url, query.format(table)))


def archived(folder):
    """Each line of the folder's archives."""
    return [
        json.loads(line)
        for path in sorted(folder.glob("*.gz"))
        for line in gzip.decompress(path.read_bytes()).splitlines()
    ]


def archived_rows(folder):
    return Counter(_key(line["table"], line["row"]) for line in archived(folder) if line["table"] in _KEYS)


def _key(table, row):
    return table, *(row[column] for column in _KEYS[table])


def verify_archives(url, folder, kept=None):
    with Database(url, timeout=60) as database:
        return verify_with_archives(read_chain(database), kept, folder, database)
