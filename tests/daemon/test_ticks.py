"""When the daemon ticks, and what it needs for that."""

from collections import Counter
from contextlib import ExitStack
from datetime import datetime

import pytest
from support import Daemon, PgBouncer, holdkeeper, sql, wait_until
from support.daemons import backends, count_records
from support.holds import seed, states
from support.lone_callers import LoneCallers
from support.sweeping import open_transaction

from holdkeeper import Ledger
from holdkeeper.daemon.settings import tick_seconds

INTERVAL = "CYBEROS_AI_EXPIRY_TICK_SECONDS"


def seconds_between(earlier, later):
    return (datetime.fromisoformat(later["ts"]) - datetime.fromisoformat(earlier["ts"])).total_seconds()


def test_cost_hold_expiry_sweeps_a_gateways_holds_500_a_tick_without_catching_up(gateway_url):
    sql(gateway_url, "INSERT INTO cost_ledger VALUES (DEFAULT, 'org:acme', '2026-05-01', 50, 100)")
    seed(gateway_url, 503)
    seed(gateway_url, 2, lapsed=-3600)
    with Daemon(gateway_url, command=["cost_hold_expiry"], env={INTERVAL: "1"}) as daemon:
        first = daemon.wait_for("expiry_tick_complete")
        assert daemon.metrics()["cleanup_holds_pending_gauge"] == 3
        second = daemon.wait_for("expiry_tick_complete", 2)
        daemon.stop()
    assert (first["holds_succeeded"], second["holds_succeeded"]) == (500, 3)
    assert seconds_between(first, second) >= 5
    assert Counter(states(gateway_url)) == {"expired": 503, "held": 2}
    assert sql(gateway_url, "SELECT spent_usd FROM cost_ledger") == [(50,)]
    assert count_records(gateway_url, "ai.hold_expired") == 503
    holdkeeper(gateway_url, "audit", "verify", "--head", second["head"])


def test_run_catches_up_on_a_spike_with_two_connections(url):
    seed(url, 1700)
    seen = set()
    with Daemon(url, "--tick-seconds", 9999) as daemon:
        wait_until(lambda: seen.update(backends(url)) or len(daemon.events("expiry_tick_complete")) == 4, timeout=90)
        assert daemon.metrics()["cleanup_holds_pending_gauge"] == 0
        daemon.stop()
    ticks = daemon.events("expiry_tick_complete")
    assert daemon.wait_for("process_start")["tick_seconds"] == 300
    assert [tick["holds_succeeded"] for tick in ticks] == [500, 500, 500, 200]
    # Between the two lines lie a rest as long as the first tick, and the second tick.
    assert seconds_between(ticks[1], ticks[2]) * 1000 >= ticks[1]["duration_ms"] + ticks[2]["duration_ms"] - 2
    assert 1 <= len(seen) <= 2


def test_run_no_catch_up_rests_after_a_full_tick_and_seals_meanwhile(url):
    seed(url, 501)
    with Daemon(url, "--no-catch-up", "--tick-seconds", 300) as daemon, Ledger(url) as ledger:
        daemon.wait_for("expiry_tick_complete")
        for cap in range(3):
            ledger.set_budget("acme", cap=cap)
            wait_until(lambda: not sql(url, "SELECT FROM holdkeeper.audit_pending"), timeout=2.5, what="the seal")
        assert len(daemon.events("expiry_tick_complete")) == 1
    assert Counter(states(url)) == {"expired": 500, "held": 1}


def test_400_holds_of_an_organisation_that_16_processes_call_on_expire_within_two_ticks(url, tmp_path):
    with Ledger(url, timeout=60) as ledger:
        ledger.set_budget("org", cap=None)
        keys = [f"key{number}" for number in range(16)]
        for key in keys:
            ledger.set_budget(key, cap=None, also=["org"])
        lapsed = seed(url, 400, tenant=keys)
        with LoneCallers(url, keys, tmp_path) as callers:
            callers.wait_for_more_settles()
            expired = [hold_id for _ in range(2) for hold_id in ledger.run_tick().expired_hold_ids]
            callers.wait_for_more_settles()
    assert len(expired) == 400
    assert sorted(expired) == lapsed


def test_a_tick_that_had_to_leave_lapsed_holds_is_followed_by_another(url):
    seed(url, 3)
    with ExitStack() as locked:
        locked.enter_context(open_transaction(url, "SELECT FROM holdkeeper.budget FOR UPDATE"))
        with Daemon(url, "--tick-seconds", 300) as daemon:
            assert daemon.wait_for("expiry_tick_complete")["holds_succeeded"] == 0
            locked.close()
            wait_until(lambda: states(url) == ["expired"] * 3)


def test_the_daemon_works_through_pgbouncer(url):
    seed(url, 3)
    with PgBouncer(url, pool_size=1) as pooler, Daemon(pooler.url) as daemon:
        assert daemon.wait_for("expiry_tick_complete")["holds_succeeded"] == 3
        daemon.stop()
    assert {entry["level"] for entry in daemon.events()} == {"info"}


def test_a_locked_table_does_not_make_the_daemon_pile_up_backends(url):
    seen = []
    with Daemon(url) as daemon:
        daemon.wait_for("expiry_tick_complete")
        with open_transaction(url, "LOCK holdkeeper.daemon"):
            wait_until(lambda: seen.append(len(backends(url))) or len(daemon.events("expiry_tick_failed")) >= 2)
    assert max(seen) <= 2


@pytest.mark.parametrize(
    ("variable", "option", "seconds"),
    [
        (None, None, 30),
        ("", None, 30),
        ("45", None, 45),
        ("0", None, 5),
        ("301", None, 300),
        ("30s", None, 30),
        (" 1.5m ", None, 90),
        ("1h", None, 300),
        ("soon", "7.5", 7.5),
        (None, "2m", 120),
    ],
)
def test_the_interval_is_30_by_default_and_clamped_to_5_to_300(monkeypatch, variable, option, seconds):
    monkeypatch.delenv(INTERVAL, raising=False)
    if variable is not None:
        monkeypatch.setenv(INTERVAL, variable)
    assert tick_seconds(option) == seconds


@pytest.mark.parametrize(
    ("arguments", "env", "named"),
    [
        ([], {INTERVAL: "soon"}, INTERVAL),
        ([], {INTERVAL: "-7"}, INTERVAL),
        (["--tick-seconds", "nan"], {}, "--tick-seconds"),
        ([], {"DATABASE_URL": None}, "holdkeeper dev"),
        ([], {"HOLDKEEPER_METRICS_ADDR": "nowhere"}, "HOLDKEEPER_METRICS_ADDR"),
        ([], {"HOLDKEEPER_AUDIT_RELAY": "writer 'open"}, "HOLDKEEPER_AUDIT_RELAY"),
    ],
)
def test_a_wrong_setting_is_one_sentence_and_exit_2(url, arguments, env, named):
    [sentence] = holdkeeper(url, "run", *arguments, env=env, expect=2, timeout=60).stderr.splitlines()
    assert named in sentence
