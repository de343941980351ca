"""A page's work does not grow with the ledger's past. Work is counted in rows and calls, never in time."""

from functools import partial

import httpx
import psycopg
import pytest
from support import sql, wait_until
from support.books import spend
from support.credit import day
from support.databases import wait_until_alone, work_of
from support.finance import load_charges

from holdkeeper import Ledger
from holdkeeper.testing import set_clock

ROWS_READ = """SELECT (SELECT sum(seq_tup_read) FROM pg_stat_user_tables)
                    + (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes)"""
BALANCES_WORKED_OUT = "SELECT coalesce(sum(calls), 0) FROM pg_stat_user_functions WHERE funcname = 'as_of'"


def add_history(url, count, first_day):
    """Settled holds of the busy key, 100 to a day, each with its charge and its record."""
    sql(
        url,
        """WITH holds AS (
               INSERT INTO holdkeeper.hold (
                   tenant_id, also, estimated_usd, first_amount, charged, state, created_at, by_hand)
               SELECT 'key:busy', '{org}', 1, 1, 1, 'reconciled', %s::timestamptz + n * interval '864 s', false
               FROM generate_series(1, %s) n RETURNING *
           ), records AS (
               INSERT INTO holdkeeper.audit (seq, ts_ns, op, path, extra, prev_chain, chain)
               SELECT -extract(epoch FROM created_at), 0, '', '', jsonb_build_object('hold_id', id), '', '' FROM holds
           )
           INSERT INTO holdkeeper.charge (at, tenant_id, also, amount, kind, hold_id, reference, day)
           SELECT created_at, tenant_id, also, 1, 'settle', id, idempotency_key, created_at FROM holds""",
        first_day,
        count,
    )
    sql(url, "VACUUM ANALYZE")


@pytest.fixture
def hold(url):
    """A refunded hold of the quiet key. No connection is left open."""
    with Ledger(url) as ledger:
        set_clock(ledger, day(0))
        ledger.set_budget("org", prepaid=True)
        ledger.grant("org", 100, reference="payment")
        ledger.set_default("key:", cap=10, also=["org"])
        spend(ledger, 1, "key:busy")
        hold = ledger.refund(spend(ledger, 2, "key:quiet", reference="job", metadata={"model": "large"}).id, 1)
        ledger.run_tick()
    return hold


def test_no_page_reads_more_rows_beside_ten_times_the_charges(ui, url, hold):
    paths = ["", "search?q=key", "search?q=job", "search?q=payment", f"hold?id={hold.id}"]
    paths += [f"{path}?tenant={name}" for path in ("budget", "spend", "statement") for name in ("org", "key:quiet")]
    add_history(url, 3000, day(-31))
    at_first = {path: work_of(url, ROWS_READ, partial(ui.get, path)) for path in paths}
    add_history(url, 27_000, day(-302))
    later = {path: work_of(url, ROWS_READ, partial(ui.get, path)) for path in paths}
    assert min(later.values()) > 0
    assert {path: (at_first[path], later[path]) for path in paths if later[path] > 1.1 * at_first[path] + 20} == {}


def test_a_busy_organisations_spend_comes_from_totals_until_a_split_is_chosen(ui, url):
    charges = 30_000
    with Ledger(url, timeout=120) as ledger:
        load_charges(ledger, url, charges)
    assert work_of(url, ROWS_READ, partial(ui.get, "spend?tenant=org")) < charges / 2
    unsplit, split = ui.get("spend?tenant=org"), ui.get("spend?tenant=org&by=metadata.model")
    assert "7,250.00" in unsplit and "2026-01-15: 250.00" in unsplit and "by=metadata.model" in unsplit
    assert "7,250.00" in split and "<bdi>m2</bdi>" in split


def test_a_list_works_out_only_its_own_page_of_balances(ui, url, hold):
    sql(url, f"ALTER DATABASE {sql(url, 'SELECT current_database()')[0][0]} SET track_functions = pl")
    sql(
        url,
        """INSERT INTO holdkeeper.budget (tenant_id, follows, used_at)
           SELECT 'key:' || n, 'key:', holdkeeper.clock() - interval '1 day' FROM generate_series(1, 3000) n""",
    )
    for path in ("", "?budgets=40", "search?q=key", "budget?tenant=org"):
        assert 20 <= work_of(url, BALANCES_WORKED_OUT, partial(ui.get, path)) < 60, path


def test_a_download_begins_before_it_is_all_read_and_fails_if_the_database_does(ui, url):
    with Ledger(url) as ledger:
        ledger.set_budget("org", cap=None)
    add_history(url, 6000, day(-100))
    # Each page of the statement reads the clock, and the second waits here.
    sql(
        url,
        """CREATE SEQUENCE pages;
           CREATE OR REPLACE FUNCTION holdkeeper.clock() RETURNS timestamptz LANGUAGE sql AS $$
               SELECT now() FROM (SELECT CASE WHEN nextval('public.pages') > 1 THEN pg_advisory_lock(1) END) wait $$""",
    )
    with psycopg.connect(url, autocommit=True) as blocker:
        blocker.execute("SELECT pg_advisory_lock(1)")
        with ui.client.stream("GET", "statement.csv?tenant=org") as response:
            lines = response.iter_lines()
            assert next(lines).startswith("\ufeffat,") and "key:busy" in next(lines)
            waiting = """SELECT pg_terminate_backend(pid) FROM pg_stat_activity
                         WHERE datname = current_database() AND wait_event = 'advisory'"""
            wait_until(lambda: blocker.execute(waiting).fetchall())
            with pytest.raises(httpx.RemoteProtocolError):
                list(lines)
    assert ui.get("statement.csv?tenant=org").count("key:busy") == 6000


def test_a_download_that_is_abandoned_gives_up_its_connection(ui, url, hold):
    add_history(url, 20_000, day(-300))
    with ui.client.stream("GET", "statement.csv?tenant=org") as response:
        assert next(response.iter_lines())
    wait_until_alone(url)
