"""Puts faults in a tick's way, and reads what it did. All of it suits both kinds of database."""

import json
from collections import Counter
from contextlib import contextmanager
from hashlib import sha256

import psycopg

from holdkeeper import Ledger
from holdkeeper.audit.chain import current_head, read_chain
from holdkeeper.db.connection import Database
from support.databases import sql
from support.holds import hold_table, in_state, is_gateway
from support.waiting import wait_until

STAGES = ["ai.hold_expired_started", "ai.hold_expired", "ai.hold_expired_completed"]


def tick(url):
    with Ledger(url, timeout=60) as ledger:
        return ledger.run_tick()


def counts(report):
    return report.holds_processed, report.holds_succeeded, report.holds_failed


def chain(url, kind=None, *, seal=False):
    """The sealed records, each checked by the published recipe."""
    with Database(url, timeout=60) as database:
        if seal:
            current_head(database)
        records = list(read_chain(database))
    assert_chained(records)
    return [record for record in records if kind in (None, record["extra"]["kind"])]


def assert_chained(records):
    previous = "0" * 64
    for seq, record in enumerate(records, 1):
        assert (record["seq"], record["prev_chain"]) == (seq, previous)
        body = {k: v for k, v in record.items() if k != "chain"}
        text = json.dumps(body, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
        assert record["chain"] == sha256(text.encode() + bytes.fromhex(record["prev_chain"])).hexdigest()
        previous = record["chain"]


def assert_expired_once(url, ids):
    """Just these holds are expired, each has one record of each stage, and budgets hold what is left."""
    assert in_state(url, "expired") == sorted(ids)
    extras = [record["extra"] for record in chain(url)]
    found = Counter((extra["hold_id"], extra["kind"]) for extra in extras if extra["kind"] in STAGES)
    assert found == {(str(id), stage): 1 for id in ids for stage in STAGES}
    if not is_gateway(url):
        assert not sql(
            url,
            """SELECT tenant_id FROM holdkeeper.budget WHERE held <> (
                   SELECT coalesce(sum(estimated_usd - charged), 0) FROM cost_ledger_hold hold
                   WHERE state = 'held' AND budget.tenant_id = ANY (hold.tenant_id || hold.also))""",
        )


@contextmanager
def open_transaction(url, query, *params):
    """Keep the locks that a query takes until the block ends, then commit."""
    with psycopg.connect(url) as connection:
        connection.execute(query, params or None)
        yield connection


def add_trigger(url, when, body, on="BEFORE UPDATE ON {holds}", kind="TRIGGER"):
    on = on.format(holds=hold_table(url))
    sql(
        url,
        f"""CREATE FUNCTION public.fault() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {body}; RETURN NEW; END $$;
            CREATE {kind} fault {on} FOR EACH ROW WHEN ({when}) EXECUTE FUNCTION public.fault()""",
    )


def drop_trigger(url):
    sql(url, "DROP FUNCTION public.fault CASCADE")


def fail_tenant(url, tenant):
    add_trigger(url, f"NEW.tenant_id = '{tenant}'", "RAISE 'injected'")


class Gate:
    """Halts a tick inside one hold's transaction, after its audit row and before its update."""

    def __init__(self, url, hold_id):
        self._url = url
        sql(url, "CREATE TABLE public.gate AS SELECT 1 AS shut")
        wait = "WHILE EXISTS (SELECT FROM public.gate) LOOP PERFORM pg_sleep(0.02); END LOOP"
        add_trigger(url, f"NEW.id = '{hold_id}'", wait)

    def reached(self):
        """Wait for a tick to get here, and return its backend's pid."""
        query = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'"
        return wait_until(lambda: sql(self._url, query), timeout=60, what="a tick to reach the gate")[0][0]

    def open(self):
        sql(self._url, "DELETE FROM public.gate")


def wait_for_exit(url, backend):
    wait_until(lambda: not sql(url, "SELECT 1 FROM pg_stat_activity WHERE pid = %s", backend), what="a backend's end")


def set_default(url, setting):
    """For the database's later sessions."""
    [(name,)] = sql(url, "SELECT current_database()")
    sql(url, f"ALTER DATABASE {name} SET {setting}")
