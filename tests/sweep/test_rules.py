"""Which holds a tick takes, in what order, and what can and cannot stand in its way."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import psycopg
import pytest
from support import sql, wait_until
from support.holds import in_state, seed
from support.sweeping import (
    Gate,
    add_trigger,
    assert_expired_once,
    chain,
    counts,
    drop_trigger,
    fail_tenant,
    open_transaction,
    set_default,
    tick,
)

from holdkeeper import Ledger, Unavailable
from holdkeeper.db.connection import Database
from holdkeeper.sweep import backlog, run_tick
from holdkeeper.testing import lapse, set_clock

NOON = datetime(2026, 5, 15, 12, tzinfo=UTC)
LOCK_BUDGETS = "SELECT FROM holdkeeper.budget WHERE tenant_id LIKE %s FOR NO KEY UPDATE"


def expiry_order(url):
    return [record["extra"]["hold_id"] for record in chain(url, "ai.hold_expired")]


def test_a_tick_with_nothing_to_do_writes_no_record(any_url):
    seed(any_url, lapsed=-600)
    before = chain(any_url, seal=True)
    assert counts(tick(any_url)) == (0, 0, 0)
    assert chain(any_url) == before


def test_a_lease_lapses_only_after_its_last_instant(any_url):
    with Ledger(any_url) as ledger:
        set_clock(ledger, NOON)
        seed(any_url, lapsed=0)
        assert counts(ledger.run_tick()) == (0, 0, 0)
        set_clock(ledger, NOON + timedelta(microseconds=1))
        assert counts(ledger.run_tick()) == (1, 1, 0)


def test_the_first_500_by_expiry_then_id_are_chosen_and_processed_by_id(any_url):
    tied = seed(any_url, ids=range(400, 0, -1), lapsed=100)
    oldest = seed(any_url, ids=range(1001, 1301), lapsed=1000)
    with Database(any_url, timeout=60) as database:
        first = run_tick(database)
        assert expiry_order(any_url) == list(map(str, tied[:200] + oldest))
        pending, oldest_seconds = backlog(database)
        assert (pending, oldest_seconds >= 100) == (200, True)
        assert (first.left_some, run_tick(database).left_some) == (True, False)
        assert backlog(database) == (0, None)


def test_places_of_holds_that_close_or_lock_in_mid_tick_are_refilled(any_url):
    chosen = seed(any_url, ids=range(1001, 1501), lapsed=1000)
    refill = seed(any_url, ids=[9], lapsed=600) + seed(any_url, ids=[8], lapsed=400)
    seed(any_url, ids=[7], lapsed=10)
    gate = Gate(any_url, chosen[0])
    with ThreadPoolExecutor() as pool:
        running = pool.submit(tick, any_url)
        gate.reached()
        sql(any_url, "UPDATE cost_ledger_hold SET state = 'reconciled' WHERE id = %s", chosen[1])
        with open_transaction(any_url, "SELECT FROM cost_ledger_hold WHERE id = %s FOR UPDATE", chosen[2]):
            gate.open()
            report = running.result()
    order = [chosen[0], *chosen[3:], *sorted(refill)]
    assert counts(report) == (500, 500, 0)
    assert expiry_order(any_url) == list(map(str, order))
    assert list(report.expired_hold_ids) == sorted(order)


def test_a_hold_renewed_after_it_was_chosen_is_spared(url):
    [first] = seed(url, ids=[1])
    gate = Gate(url, first)
    with Ledger(url) as ledger, ThreadPoolExecutor() as pool:
        ledger.set_budget("worker", cap=10)
        hold = ledger.reserve("worker", 1, ttl=600)
        lapse(ledger, hold.id)
        running = pool.submit(tick, url)
        gate.reached()
        ledger.heartbeat(hold.id)
        gate.open()
        assert list(running.result().expired_hold_ids) == [first]


def test_expiry_returns_what_was_still_reserved_to_every_budget(url):
    with Ledger(url) as ledger:
        ledger.set_budget("team", cap=100)
        ledger.set_budget("key", cap=10, also=["team"])
        hold = ledger.reserve("key", 5, ttl=600)
        ledger.reserve("key", 1, ttl=None)
        ledger.progress(hold.id, "1.25")
        lapse(ledger, hold.id)
        assert counts(ledger.run_tick()) == (1, 1, 0)
        for balance in map(ledger.balance, ["key", "team"]):
            assert (balance.spent, balance.held) == (Decimal("1.25"), 1)
    assert chain(url, "ai.hold_expired")[0]["extra"]["refund_amount_usd"] == "3.75"


def test_500_failing_holds_do_not_starve_the_rest(any_url):
    seed(any_url, 501, tenant="bad", lapsed=1000)
    good = seed(any_url, 10)
    fail_tenant(any_url, "bad")
    assert counts(tick(any_url)) == (500, 0, 500)
    assert counts(tick(any_url)) == (500, 10, 490)
    assert_expired_once(any_url, good)
    assert len(chain(any_url, "ai.cleanup_run_completed")) == 1


def test_500_locked_holds_do_not_starve_the_rest(any_url):
    seed(any_url, 501, tenant="locked", lapsed=1000)
    good = seed(any_url, 10)
    with open_transaction(any_url, "SELECT FROM cost_ledger_hold WHERE tenant_id = 'locked' FOR UPDATE"):
        assert counts(tick(any_url)) == (10, 10, 0)
    assert_expired_once(any_url, good)


def test_a_failing_hold_is_retried_next_tick_then_after_30_s_doubling_to_5_minutes(any_url):
    fail_tenant(any_url, "bad")
    now = NOON
    with Ledger(any_url) as ledger:
        set_clock(ledger, now)
        seed(any_url, tenant="bad")
        assert [ledger.run_tick().holds_failed for _ in range(3)] == [1, 1, 0]
        for pause in (30, 60, 120, 240, 300, 300):
            now += timedelta(seconds=pause)
            set_clock(ledger, now - timedelta(milliseconds=1))
            assert counts(ledger.run_tick()) == (0, 0, 0)
            set_clock(ledger, now)
            assert counts(ledger.run_tick()) == (1, 0, 1)
        drop_trigger(any_url)
        set_clock(ledger, now + timedelta(seconds=300))
        assert counts(ledger.run_tick()) == (1, 1, 0)
    assert sql(any_url, "SELECT * FROM holdkeeper.expiry_failure") == []


@pytest.mark.parametrize(
    ("body", "options"),
    [
        ("ASSERT false", {}),
        ("RETURN NULL", {}),
        ("RAISE 'late'", {"kind": "CONSTRAINT TRIGGER", "on": "AFTER UPDATE ON {holds} INITIALLY DEFERRED"}),
    ],
    ids=["assertion", "dropped update", "deferred"],
)
def test_any_kind_of_failure_costs_only_its_hold(any_url, body, options):
    first, bad, last = seed(any_url, 3)
    add_trigger(any_url, f"NEW.id = '{bad}'", body, **options)
    assert counts(tick(any_url)) == (3, 2, 1)
    assert_expired_once(any_url, [first, last])


def test_a_hosts_trigger_finds_its_tables_without_a_schema(any_url):
    ids = seed(any_url, 2)
    sql(any_url, "CREATE TABLE seen (id uuid)")
    add_trigger(any_url, "true", "INSERT INTO seen VALUES (NEW.id)")
    assert counts(tick(any_url)) == (2, 2, 0)
    assert sql(any_url, "SELECT id FROM seen ORDER BY id") == [(id,) for id in ids]


def test_holds_whose_trigger_waits_for_a_lock_do_not_use_up_the_tick(any_url):
    seed(any_url, ids=range(1, 41), tenant="stuck")
    good = seed(any_url, 5)
    add_trigger(any_url, "NEW.tenant_id = 'stuck'", "PERFORM pg_advisory_xact_lock(1)")
    with open_transaction(any_url, "SELECT pg_advisory_xact_lock(1)"):
        assert counts(tick(any_url)) == (45, 5, 40)
    assert_expired_once(any_url, good)


def test_a_table_locked_against_writes_fails_the_tick_and_blames_no_hold(any_url):
    seed(any_url, 3)
    with (
        open_transaction(any_url, "LOCK TABLE cost_ledger_hold IN SHARE MODE"),
        Database(any_url, retry=False) as database,
        pytest.raises(Unavailable, match="lock timeout"),
    ):
        run_tick(database)
    assert sql(any_url, "SELECT * FROM holdkeeper.expiry_failure") == []
    assert counts(tick(any_url)) == (3, 3, 0)


def test_a_locked_budget_with_500_holds_is_skipped_uncounted_and_starves_nobody(url):
    stuck = seed(url, 501, tenant="locked", lapsed=1000)
    good = seed(url, 10)
    with open_transaction(url, LOCK_BUDGETS, "locked"):
        assert counts(tick(url)) == (10, 10, 0)
    assert [tick(url).holds_succeeded for _ in range(2)] == [500, 1]
    assert_expired_once(url, stuck + good)


def test_many_locked_budgets_cost_a_tick_one_second_of_waiting_at_most(url):
    insert = "INSERT INTO cost_ledger_hold (tenant_id, estimated_usd, expires_at)"
    sql(url, f"{insert} SELECT 'locked' || n, 1, now() FROM generate_series(1, 40) n")
    seed(url, 3)
    # The waits that the tick asks for are added up, since a stopwatch would measure the machine's load too.
    sql(
        url,
        """CREATE SEQUENCE public.waited_ms;
           ALTER FUNCTION holdkeeper.wait_for_budgets RENAME TO real_wait;
           CREATE FUNCTION holdkeeper.wait_for_budgets(id uuid, name text, ms integer) RETURNS void LANGUAGE sql AS $$
               SELECT setval('public.waited_ms', nextval('public.waited_ms') - 1 + ms);
               SELECT holdkeeper.real_wait(id, name, ms)
           $$""",
    )
    with open_transaction(url, LOCK_BUDGETS, "locked%"):
        assert counts(tick(url)) == (3, 3, 0)
    assert 1 < sql(url, "SELECT last_value FROM public.waited_ms")[0][0] <= 1000


def test_a_budget_that_is_merely_busy_is_swept(url):
    ids = seed(url, 5, tenant="busy")
    stop = threading.Event()

    def keep_busy():
        with psycopg.connect(url, autocommit=True) as connection:
            while not stop.is_set():
                connection.execute(
                    "SET LOCAL synchronous_commit = off;"
                    "UPDATE holdkeeper.budget SET held = held; SELECT pg_sleep(0.005)"
                )

    with ThreadPoolExecutor() as pool:
        writers = [pool.submit(keep_busy) for _ in range(2)]
        try:
            waiting = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
            wait_until(lambda: sql(url, waiting))
            reports = [tick(url) for _ in range(5)]
        finally:
            stop.set()
    assert [writer.exception() for writer in writers] == [None, None]
    assert sum(report.holds_failed for report in reports) == 0
    assert_expired_once(url, ids)


@pytest.mark.parametrize("isolation", ["read committed", "serializable"])
def test_two_sweepers_at_once_expire_each_hold_once(any_url, isolation):
    ids = sorted(id for tenant in "abc" for id in seed(any_url, 300, tenant=tenant))
    set_default(any_url, f"default_transaction_isolation = '{isolation}'")
    start = threading.Barrier(2)

    def drain(_):
        reports = []
        with Database(any_url, timeout=60, retry=False) as database:
            start.wait()
            while not reports or in_state(any_url, "held"):
                reports.append(run_tick(database).report)
        return reports

    with ThreadPoolExecutor() as pool:
        reports = [report for reports in pool.map(drain, range(2)) for report in reports]
    assert sorted(id for report in reports for id in report.expired_hold_ids) == ids
    assert sum(report.holds_failed for report in reports) == 0
    assert_expired_once(any_url, ids)


def test_a_slow_tick_stops_in_time_to_report(any_url):
    ids = seed(any_url, 100)
    add_trigger(any_url, "true", "PERFORM pg_sleep(0.1)")
    with Ledger(any_url, timeout=4) as ledger:
        report = ledger.run_tick()
    assert 0 < report.holds_succeeded <= 21
    assert_expired_once(any_url, ids[: report.holds_succeeded])


def test_a_tick_leaves_no_setting_or_lock_on_its_connection(any_url):
    seed(any_url, 2)
    state = "SELECT name, setting FROM pg_settings WHERE name NOT LIKE 'plpgsql.%' ORDER BY name"
    with Database(any_url) as database:
        before = database.rows(state)
        run_tick(database)
        assert database.rows(state) == before
        [backend] = database.rows("SELECT pg_backend_pid() AS pid")
        assert sql(any_url, "SELECT locktype FROM pg_locks WHERE pid = %s", backend["pid"]) == []


@pytest.mark.parametrize(("ttl", "lapsed", "expires"), [(1, 1.9, False), (1, 2.1, True), (5, 0.1, True)])
def test_a_very_short_lease_outlasts_a_stall_that_the_daemon_overlooks(url, ttl, lapsed, expires):
    with Ledger(url) as ledger:
        ledger.set_budget("acme", cap=1)
        hold = ledger.reserve("acme", 1, ttl=ttl)
        now = hold.expires_at + timedelta(seconds=lapsed)
        set_clock(ledger, now)
        assert run_tick(ledger._database, renewable_before=now).report.expired_hold_ids == [hold.id] * expires
