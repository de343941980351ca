"""The rules that every policy can rely on, and what becomes of its decisions."""

import asyncio
import ctypes
import os
import resource
import signal
import sys
import threading
import time
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import psycopg
import pytest
from support import Proxy, sql, wait_until

from holdkeeper import AsyncLedger, Keep, Ledger, Release, Settle
from holdkeeper.policy import failure_log
from holdkeeper.testing import lapse, set_clock

RELEASED, SETTLED, KEPT = ("released", None), ("settled", None), ("kept", None)


def test_keep_release_and_settle_do_what_they_say(ledger, reserve, verdicts, money):
    running, failed, done, free = reserve("running", "failed", "done", "free")
    decisions = {"running": Keep(), "failed": Release(), "done": Settle("12.5"), "free": Settle(0)}

    found = verdicts(lambda hold: decisions[hold.reference])

    assert found == {"running": KEPT, "failed": RELEASED, "done": SETTLED, "free": SETTLED}
    assert money() == (Decimal("12.5"), 10)
    states = [(hold.state, hold.refund_reason) for hold in (ledger.get(h.id) for h in (running, failed, done, free))]
    assert states == [("held", None), ("refunded", "policy"), ("reconciled", None), ("reconciled", None)]


def test_with_no_reconciler_every_hold_is_kept(ledger, reserve, money):
    reserve("a", "b")
    report = ledger.reconcile_holds(older_than=0)
    assert [(each.outcome, each.reason) for each in report.outcomes] == [("kept", "no_reconciler")] * 2
    assert money() == (0, 20)


def test_age_is_not_evidence(ledger, reserve, verdicts):
    start = datetime(2026, 5, 15, tzinfo=UTC)
    set_clock(ledger, start)
    reserve("alive", "dead", ttl=None)
    set_clock(ledger, start + timedelta(hours=9))

    assert [hold.age_seconds for hold in ledger.pending_holds(older_than=0)] == [9 * 3600] * 2
    assert ledger.run_tick().holds_processed == 0
    assert verdicts(lambda hold: Keep() if hold.reference == "alive" else Release()) == {
        "alive": KEPT,
        "dead": RELEASED,
    }


def test_the_policy_sees_the_whole_hold(ledger, verdicts):
    ledger.set_budget("team", cap=None)
    taken = ledger.reserve("acme", "0.5", ttl=60, reference="задача:1", also=["team"], metadata={"queue": "gpu"})
    ledger.progress(taken.id, "0.1")
    lapse(ledger, taken.id)
    expected = (taken.id, taken.held_at, ("team",), Decimal("0.5"), Decimal("0.1"), {"queue": "gpu"}, True)

    def decide(hold):
        assert (hold.id, hold.held_at, hold.also, hold.amount, hold.charged, hold.metadata, hold.lapsed) == expected
        return Release()

    assert verdicts(decide) == {"задача:1": RELEASED}
    assert [ledger.balance(name).spent for name in ("acme", "team")] == [Decimal("0.1")] * 2


def test_two_nodes_both_ask_and_money_moves_once(url, ledger, reserve, money, gate):
    reserve("a", "b")
    with Ledger(url) as other:
        options = {"older_than": 0, "reconciler": gate.before(Settle(7)), "timeout": 60}
        with gate.thinking(4, *(lambda node=node: node.reconcile_holds(**options) for node in (ledger, other))) as runs:
            pass
    reports = [run.result() for run in runs]
    assert (sum(r.settled for r in reports), sum(r.already_closed for r in reports)) == (2, 2)
    assert money() == (14, 0)
    ledger.run_tick()
    assert sql(url, "SELECT count(*) FROM holdkeeper.audit WHERE extra ->> 'actor' = 'policy'") == [(2,)]


def test_no_transaction_or_lock_is_open_while_the_policy_runs(url, reserve, verdicts, gate):
    reserve("a")
    others = "FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'holdkeeper'"
    with gate.thinking(1, lambda: verdicts(gate.before(Release()), timeout=60)) as [run]:
        assert set(sql(url, f"SELECT state, xact_start {others}")) == {("idle", None)}
        assert sql(url, f"SELECT FROM pg_locks WHERE pid IN (SELECT pid {others})") == []
    assert run.result() == {"a": RELEASED}


def test_a_decision_is_advisory_until_it_is_applied(ledger, reserve, verdicts, money, gate):
    settled, renewed = reserve("settled", "renewed")
    with gate.thinking(2, lambda: verdicts(gate.before(Release()), timeout=60)) as [run]:
        ledger.settle(settled.id, 6)
        ledger.heartbeat(renewed.id)
    assert run.result() == {"settled": ("already_closed", None), "renewed": ("kept", "changed")}
    assert money() == (6, 10)


@pytest.mark.parametrize("dry_run", [False, True])
def test_any_change_or_close_overrules_the_decision(ledger, reserve, verdicts, money, gate, dry_run):
    resized, charged, released, expired = reserve("resized", "charged", "released", "expired")
    lapse(ledger, expired.id)
    with gate.thinking(4, lambda: verdicts(gate.before(Settle(9)), timeout=60, dry_run=dry_run)) as [run]:
        ledger.resize(resized.id, 20)
        ledger.progress(charged.id, 3)
        ledger.release(released.id)
        ledger.run_tick()
    assert list(run.result().values()) == [("kept", "changed")] * 2 + [("already_closed", None)] * 2
    assert money() == (3, 27)


def test_a_workers_late_settle_replaces_the_policys_figure(ledger, reserve, verdicts, money):
    guessed, released = reserve("guessed", "released")
    verdicts(lambda hold: Settle(9) if hold.reference == "guessed" else Release())
    assert (ledger.settle(guessed.id, 4).state, ledger.settle(released.id, 1).state) == ("reconciled", "refunded")
    assert money() == (5, 0)


def test_a_policy_that_raises_exits_or_crashes_keeps_the_hold(reserve, verdicts, money, caplog):
    def segfault():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)

    def interrupt():
        raise KeyboardInterrupt

    failures = {
        "raises": lambda: 1 / 0,
        "interrupts": interrupt,
        "exits with 0": lambda: sys.exit(0),
        "exits at once with 0": lambda: os._exit(0),
        "segfaults": segfault,
        "is killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    }
    reserve(*failures, "sound")

    found = verdicts(lambda hold: (failures.get(hold.reference, int)(), Release())[1])

    assert found == dict.fromkeys(failures, ("kept", "callback_exit")) | {"sound": RELEASED}
    assert money() == (0, 60)
    assert {record.name for record in caplog.records} == {"holdkeeper"}
    for cause in ("Traceback", "ZeroDivisionError", "exited with 0", "killed by signal 11"):
        assert cause in caplog.text


def test_each_distinct_error_is_logged_once_with_a_count_though_it_names_its_hold(reserve, verdicts, caplog):
    def decide(hold):
        kind, _, name = hold.reference.partition(":")
        if kind == "job":
            return {}[name]
        raise OSError(f"{'refused' if kind == 'chat' else 'no route'} for {hold.reference!r}, {hold.id}, {hold.id.hex}")

    names = ["1", "22", "ann", "bo-bo's", "é\nx"]
    reserve(*(f"{kind}:{name}" for kind in ("job", "chat", "mail") for name in names), amount=1)
    verdicts(decide)
    assert caplog.text.count("Traceback") == 3
    assert [record.holds for record in caplog.records] == [5, 5, 5]
    for cause in ("KeyError", "OSError: refused", "OSError: no route"):
        assert sum(record.error.startswith(cause) for record in caplog.records) == 1


def test_errors_that_all_differ_fill_only_so_much_of_the_log(reserve, verdicts, caplog):
    def decide(hold):
        raise OSError("x" * int(hold.reference))

    reserve(*map(str, range(1, 61)), amount=1)
    verdicts(decide)
    assert sorted(record.holds for record in caplog.records) == [1] * 20 + [40]


def test_a_long_pass_logs_its_errors_before_it_ends_and_each_traceback_once(reserve, verdicts, caplog, monkeypatch):
    monkeypatch.setattr(failure_log, "_WRITE_EVERY_SECONDS", 0)
    reserve("a", "b", "c")
    verdicts(lambda hold: 1 / 0)
    assert [(record.holds, "Traceback" in record.error) for record in caplog.records] == [
        (1, True),
        (2, False),
        (3, False),
    ]


def test_a_policy_that_hangs_or_ignores_sigterm_is_killed_and_keeps_the_hold(reserve, verdicts, money):
    def decide(hold):
        if hold.reference == "ignores SIGTERM":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if hold.reference == "stops":
            os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(600)
        return Release()

    holds = reserve("hangs", "ignores SIGTERM", "stops")
    assert verdicts(decide, timeout=0.5) == {hold.reference: ("kept", "callback_timeout") for hold in holds}
    assert money() == (0, 30)


def test_the_timeout_is_five_seconds_by_default(reserve, verdicts, caplog):
    reserve("a")
    assert verdicts(lambda hold: asyncio.sleep(600, Release())) == {"a": ("kept", "callback_timeout")}
    assert "no answer in 5 s" in caplog.text


def test_anything_but_a_valid_decision_keeps_the_hold(reserve, verdicts, money):
    amounts = [-1, "-0.01", float("nan"), Decimal("NaN"), Decimal("sNaN"), float("inf"), True, None, "ten", 10**15]
    answers = [None, True, False, "release", 0, Release, Settle, ("settle", 1), [Release()], *map(Settle, amounts)]
    holds = reserve(*map(str, range(len(answers))), amount=1)

    found = verdicts(lambda hold: answers[int(hold.reference)])

    assert found == {hold.reference: ("kept", "callback_invalid") for hold in holds}
    assert money() == (0, len(answers))


def test_what_a_policy_prints_is_no_decision_and_stays_out_of_stdout(reserve, verdicts, capfd):
    def decide(hold):
        print('["release", null]' * 20_000)
        os.write(1, b"release\n")
        return Keep() if hold.reference == "decides" else None

    reserve("decides", "only prints")
    assert verdicts(decide) == {"decides": KEPT, "only prints": ("kept", "callback_invalid")}
    printed = capfd.readouterr()
    assert printed.out == ""
    assert "release\n" in printed.err


def test_amounts_arrive_exactly_however_they_are_written(ledger, reserve, verdicts):
    amounts = {"float": 0.1, "exponent": Decimal("1E+1"), "half": "0.0000000000005", "long": f"5.{'0' * 9000}7"}
    holds = reserve(*amounts)
    verdicts(lambda hold: Settle(amounts[hold.reference]))
    assert [ledger.get(hold.id).charged for hold in holds] == [Decimal("0.1"), 10, Decimal("1E-12"), 5]


def test_a_password_in_a_traceback_is_not_logged(reserve, verdicts, caplog):
    def decide(hold):
        # At one of these lengths, the cut of a long traceback falls just before the password.
        raise OSError(f"postgresql://app:{'hunter'}2@db/" + "x" * int(hold.reference))

    reserve("0", "7985", "7987")
    verdicts(decide)
    assert "app:***@db" in caplog.text
    assert "hunter2" not in caplog.text


def test_a_quoted_password_is_not_logged(reserve, verdicts, caplog):
    def decide(hold):
        raise OSError(f'connect(password="{"hunter"}2")', {"password": "hunter" + "3"})

    reserve("a")
    verdicts(decide)
    assert "password=***" in caplog.text
    assert "hunter2" not in caplog.text and "hunter3" not in caplog.text


@pytest.mark.parametrize("dry_run", [True, 1, "false"])
def test_a_dry_run_asks_the_real_policy_and_writes_nothing(reserve, verdicts, everything, dry_run):
    reserve("a", "b", "c")
    decisions = {"a": Keep(), "b": Release(), "c": Settle(3)}
    before = everything()
    found = verdicts(lambda hold: decisions[hold.reference], dry_run=dry_run)
    assert found == {"a": KEPT, "b": RELEASED, "c": SETTLED}
    assert everything() == before


def test_a_hold_that_the_database_refuses_costs_only_itself(url, reserve, verdicts, money, caplog):
    reserve("a", "bad", "c", "d", "e", "f")
    sql(url, "ALTER TABLE holdkeeper.hold ADD CONSTRAINT stubborn CHECK (idempotency_key <> 'bad' OR state = 'held')")
    assert verdicts(lambda hold: Release()) == dict.fromkeys("acdef", RELEASED) | {"bad": ("failed", "database_error")}
    assert money() == (0, 10)
    assert "stubborn" in caplog.text


def test_a_budget_that_stays_locked_fails_its_holds_and_no_others(url, ledger, reserve, verdicts, money):
    reserve("locked")
    ledger.set_budget("other", cap=100)
    ledger.reserve("other", 1, ttl=None, reference="free")
    with psycopg.connect(url) as connection:
        ledger.using(connection).adjust("acme", 1, reference="slow")
        assert verdicts(lambda hold: Release()) == {"locked": ("failed", "locked"), "free": RELEASED}
    assert money() == (1, 10)


def test_a_decision_waits_for_a_settle_that_is_not_yet_committed(url, ledger, reserve, verdicts, money, gate):
    [hold] = reserve("a")
    tried = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND query ~ 'holdkeeper.submit[(]'"
    with gate.thinking(1, lambda: verdicts(gate.before(Release()), timeout=60)) as [run], psycopg.connect(url) as app:
        ledger.using(app).settle(hold.id, 6)
        gate.open()
        wait_until(lambda: sql(url, tried), what="the decision to meet the lock")
    assert run.result() == {"a": ("already_closed", None)}
    assert money() == (6, 0)


def test_an_outage_while_the_policy_thinks_fails_the_decision_and_keeps_the_hold(url, reserve, money, gate):
    reserve("a", "b")
    with Proxy(url) as proxy, Ledger(proxy.url, timeout=2, reconciler=gate.before(Release())) as remote:
        with gate.thinking(2, lambda: remote.reconcile_holds(older_than=0, timeout=60)) as [run]:
            proxy.refuse()
            proxy.drop_connections()
        assert [(each.outcome, each.reason) for each in run.result().outcomes] == [("failed", "database_error")] * 2
    assert money() == (0, 20)


def test_a_cancelled_call_applies_no_later_decision(url, reserve, money, gate):
    async def cancel_midway(ledger):
        run = asyncio.create_task(ledger.reconcile_holds(older_than=0, reconciler=gate.before(Release()), timeout=60))
        await asyncio.to_thread(gate.wait_for, 1)
        [task] = [thread for thread in threading.enumerate() if thread.name == "holdkeeper-task"]
        run.cancel()
        await asyncio.wait([run])
        gate.open()
        await asyncio.to_thread(task.join)
        await ledger.close()

    reserve("a")
    asyncio.run(cancel_midway(AsyncLedger(url)))
    assert money() == (0, 10)
