"""Most tests here write a daemon's row themselves, and stop the clock so that it stays fresh."""

from datetime import UTC, datetime, timedelta

import pytest
from support import Daemon, Proxy, holdkeeper, holdkeeper_json, sql, wait_until
from support.daemons import status
from support.holds import seed
from support.roles import Site, administer
from support.sweeping import add_trigger, drop_trigger

from holdkeeper import Ledger
from holdkeeper.db.connection import Database
from holdkeeper.policy import cover
from holdkeeper.reports.status import status as read_status
from holdkeeper.testing import set_clock

START = datetime(2026, 5, 15, 9, 30, tzinfo=UTC)
ONE, ANOTHER = (f"00000000-0000-0000-0000-00000000000{digit}" for digit in (1, 2))


@pytest.fixture
def ledger(url):
    with Ledger(url) as ledger:
        set_clock(ledger, START)
        ledger.set_budget("acme", cap=100)
        yield ledger


@pytest.fixture
def database(url):
    with Database(url) as database:
        yield database


def touch(url, daemon=ONE, tick="t", failures=0):
    query = "SELECT holdkeeper.touch_daemon(%s, 'node', 7, 30, %s, %s, %s)"
    sql(url, query, daemon, tick, failures, "no luck" if failures else None)


@pytest.fixture
def after(url, ledger, database):
    """The status at so long after START, with a daemon that has just ticked and sealed."""

    def read(**time):
        set_clock(ledger, START + timedelta(**time))
        touch(url, tick=str(time))
        sql(url, "SELECT holdkeeper.seal()")
        return read_status(database)

    return read


def test_status_follows_real_daemons_as_they_start_stop_and_are_killed(gateway_url):
    seed(gateway_url, 2, lapsed=90)
    idle = holdkeeper_json(gateway_url, "expiry-status", expect=1)
    assert (idle["healthy"], idle["pending"], idle["daemons"]) == (False, 2, [])
    assert 90 <= idle["oldest_pending_seconds"] < 200

    with Daemon(gateway_url, "--tick-seconds", 300) as killed, Daemon(gateway_url, "--tick-seconds", 300) as stopped:
        ticks = {daemon.process.pid: daemon.wait_for("expiry_tick_complete")["tick_id"] for daemon in (killed, stopped)}
        both = holdkeeper_json(gateway_url, "status")
        assert (both["healthy"], both["pending"], both["oldest_pending_seconds"]) == (True, 0, None)
        assert {daemon["pid"]: daemon["last_tick_id"] for daemon in both["daemons"]} == ticks
        assert both["warnings"] == ["2 daemons are running. That is safe, but one is enough."]

        stopped.stop()
        text = holdkeeper(gateway_url, "status").stdout
        assert text.startswith("Healthy.\nPending holds: 0.")
        assert str(killed.process.pid) in text

        killed.process.kill()
        wait_until(lambda: not status(gateway_url)["daemons"], interval=1)
    assert "Problem: No daemon is running" in holdkeeper(gateway_url, "expiry-status", expect=1).stdout


def test_status_allows_for_a_daemon_that_runs_but_has_lost_its_rights(postgres):
    with Site(postgres).grant() as site, Daemon(site.daemon) as daemon, Ledger(site.owner) as ledger:
        daemon.wait_for("expiry_tick_complete")
        administer(site.admin, "DROP OWNED BY {}", site.names["daemon"])
        assert "--grant-daemon" in daemon.wait_for("expiry_tick_failed")["error"]
        set_clock(ledger, datetime.now(UTC) + timedelta(minutes=3, seconds=30))
        [problem] = status(site.owner)["problems"]
    assert problem.startswith("No daemon is running, or none can report")
    assert f"(pid {daemon.process.pid}) last reported 3m ago" in problem
    assert "its log" in problem


def test_failing_daemons_are_a_problem_only_if_none_is_ticking(url, ledger, database):
    touch(url, failures=3)
    [problem] = read_status(database).problems
    assert "No daemon is ticking" in problem
    assert "no luck" in problem

    touch(url, ANOTHER)
    found = read_status(database)
    assert found.healthy
    assert "no luck" in found.warnings[0]


def test_a_daemon_that_is_in_touch_but_neither_ticks_nor_seals_is_a_problem(url, ledger, database):
    touch(url)
    set_clock(ledger, START + timedelta(minutes=2))
    touch(url)
    ticking, sealing = read_status(database).problems
    assert "has not ticked for 2m" in ticking
    assert "waited 2m to be sealed" in sealing


def test_a_hold_that_has_waited_over_30_minutes_is_a_problem(ledger, after):
    ledger.reserve("acme", 1, ttl=60)
    assert after(minutes=31).healthy
    found = after(minutes=31, seconds=1)
    assert (found.healthy, found.pending, found.oldest_pending_seconds) == (False, 1, 1801)
    assert "30m" in found.problems[0]


def test_a_hold_that_fails_once_is_a_warning_and_twice_a_problem(url, ledger, after):
    hold = ledger.reserve("acme", 1, ttl=1)
    add_trigger(url, "true", "RAISE 'not today'")
    after(seconds=2)
    ledger.run_tick()
    once = after(seconds=3)
    assert once.healthy
    assert "not today" in once.warnings[0]

    ledger.run_tick()
    [problem] = after(seconds=4).problems
    assert str(hold.id) in problem

    drop_trigger(url)
    after(minutes=1)
    ledger.run_tick()
    assert after(minutes=2).healthy


def test_a_policy_that_keeps_failing_or_has_not_run_for_10_minutes_is_a_problem(database, after):
    cover.cover(database, "job:", "app:decide")
    assert after(minutes=10).healthy
    [idle] = after(minutes=10, seconds=1).problems
    assert "'job:' has not run for 10m" in idle

    cover.note_run(database, "job:", 1, "its store is down", ends_clean_pass=False)
    assert after(minutes=11).healthy
    cover.note_run(database, "job:", 1, "its store is down", ends_clean_pass=False)
    [failing] = after(minutes=12).problems
    assert "its store is down" in failing

    cover.note_run(database, "job:", 0, None, ends_clean_pass=True)
    assert after(minutes=13).healthy


def test_a_relay_that_no_daemon_carries_on_is_a_problem(url, after):
    sql(url, "SELECT holdkeeper.lease_relay(%s, 10, 0, NULL)", ANOTHER)
    assert after(seconds=59).healthy
    [problem] = after(seconds=61).problems
    assert "no daemon is relaying" in problem


def test_old_holds_that_are_lapsed_but_kept_or_that_nothing_will_close_are_warnings(ledger, database, after):
    cover.cover(database, "job:", "app:decide")
    ledger.reserve("acme", 1, ttl=60, reference="job:lapsed")
    ledger.reserve("acme", 1, ttl=None, reference="job:watched")
    ledger.reserve("acme", 1, ttl=86_400)
    for _ in range(2):
        ledger.reserve("acme", 1, ttl=None)
    assert after(minutes=59).warnings == []

    after(minutes=61)
    cover.note_run(database, "job:", 0, None, ends_clean_pass=True)
    found = after(minutes=62)
    assert (found.healthy, found.pending) == (True, 0)
    assert found.warnings == [
        "Holds over an hour old are lapsed but kept by their policy (1 in all); see `holdkeeper holds list`.",
        "Holds over an hour old have no lease and no policy, so nothing will close them (2 in all); "
        "see `holdkeeper holds list`.",
    ]


def test_status_of_an_unreachable_or_unmigrated_database_is_one_sentence_and_exit_1(empty_url):
    [unmigrated] = holdkeeper(empty_url, "status", expect=1).stderr.splitlines()
    assert "holdkeeper migrate" in unmigrated
    with Proxy(empty_url) as proxy:
        proxy.refuse()
        [unreachable] = holdkeeper(proxy.url, "status", expect=1).stderr.splitlines()
    assert "Cannot reach the database" in unreachable
