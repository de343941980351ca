"""Races between two connections in a fixed order of steps, and crowds that start together."""

import random
import threading
from collections import Counter
from contextlib import suppress
from datetime import timedelta

import pytest
from psycopg import IsolationLevel
from psycopg.errors import SerializationFailure
from support import sql, wait_until
from support.books import SqlCaller, audit_kinds, figures, problems, spend, utc, wait_for_lock_waiters

from holdkeeper import Conflict, HoldClosed, HoldkeeperError, InvalidInput, Ledger, OverBudget, UnknownTenant
from holdkeeper.testing import lapse, set_clock

LEVELS = pytest.mark.parametrize("level", list(IsolationLevel)[1:], ids=lambda level: level.name)


def refusal_at(level, error):
    return error if level is IsolationLevel.READ_COMMITTED else SerializationFailure


@pytest.fixture
def together(connect, background):
    """Run `call(caller)` on many connections at once, and count the outcomes."""

    def run(count, call):
        start = threading.Barrier(count)

        def attempt(caller):
            start.wait()
            try:
                return "replayed" if call(caller).replayed else "ok"
            except HoldkeeperError as error:
                return type(error)

        return Counter(background.map(attempt, [SqlCaller(connect(autocommit=True)) for _ in range(count)]))

    return run


def test_five_of_fifty_reserves_fit_the_credit(ledger, together):
    ledger.set_budget("wallet", prepaid=True)
    ledger.grant("wallet", 5000, reference="r")
    assert together(50, lambda caller: caller.reserve("wallet", 1000, ttl=60)) == {"ok": 5, OverBudget: 45}
    assert figures(ledger, "wallet") == (0, 5000, 0)


def test_a_crowd_at_the_first_instant_of_a_period_and_one_for_an_unknown_tenant(ledger, together):
    set_clock(ledger, utc("2026-05-31 23:59:59"))
    ledger.set_budget("acme", cap=10)
    spend(ledger, 10)
    set_clock(ledger, utc("2026-06-01"))
    assert together(8, lambda caller: caller.reserve("acme", 4, ttl=60)) == {"ok": 2, OverBudget: 6}
    assert together(8, lambda caller: caller.reserve("nobody", 4, ttl=60)) == {UnknownTenant: 8}


def test_five_settles_charge_once(ledger, url, together):
    hold = ledger.reserve("acme", 30, ttl=60)
    assert together(3, lambda caller: caller.settle(hold.id, 7)) == {"ok": 1, "replayed": 2}
    assert ledger.settle(hold.id, 7).replayed and ledger.settle(hold.id, 7).replayed
    with pytest.raises(Conflict):
        ledger.settle(hold.id, 9)
    assert figures(ledger) == (7, 0, 93)
    assert audit_kinds(url).count("hold_settled") == 1


def test_a_crowd_with_one_reference_takes_one_hold(ledger, together):
    assert together(8, lambda caller: caller.reserve("acme", 4, ttl=60, reference="job")) == {"ok": 1, "replayed": 7}
    assert figures(ledger) == (0, 4, 96)


@LEVELS
def test_the_second_of_two_reserves_waits_and_is_refused(ledger, url, connect, background, level):
    ledger.set_budget("acme", cap=10)
    first, second = connect(), connect(level)
    ledger.using(first).reserve("acme", 8, ttl=60)
    waiting = background.submit(ledger.using(second).reserve, "acme", 8, ttl=60)
    wait_for_lock_waiters(url)
    first.commit()
    assert isinstance(waiting.exception(), refusal_at(level, OverBudget))
    second.commit()
    assert figures(ledger) == (0, 8, 2)


@LEVELS
@pytest.mark.parametrize("taker", ["reserve", "sibling", "resize", "late settle", "adjust", "lower cap", "insert"])
def test_an_old_snapshot_cannot_spend_room_that_has_gone(ledger, url, connect, level, taker):
    ledger.set_budget("acme", cap=10)
    for key in ("key", "sibling"):
        ledger.set_budget(key, cap=None, also=["acme"])
    empty, closed = ledger.reserve("acme", 0, ttl=60), ledger.release(ledger.reserve("acme", 0, ttl=60).id)
    old = ledger.using(connect(level))
    assert old.balance("acme").available == 10
    {
        "reserve": lambda: ledger.reserve("acme", 8, ttl=60),
        "sibling": lambda: ledger.reserve("sibling", 8, ttl=60),
        "resize": lambda: ledger.resize(empty.id, 8),
        "late settle": lambda: ledger.settle(closed.id, 8),
        "adjust": lambda: ledger.adjust("acme", 8, reference="r"),
        "lower cap": lambda: ledger.set_budget("acme", cap=2),
        "insert": lambda: sql(url, "INSERT INTO cost_ledger_hold (tenant_id, estimated_usd) VALUES ('acme', 8)"),
    }[taker]()
    with pytest.raises(refusal_at(level, OverBudget)):
        old.reserve("key", 8, ttl=60)


@LEVELS
def test_two_links_at_once_cannot_close_a_cycle(ledger, url, connect, background, level):
    ledger.set_budget("other", cap=100)
    first = connect()
    ledger.using(first).set_budget("acme", also=["other"])
    waiting = background.submit(ledger.using(connect(level)).set_budget, "other", also=["acme"])
    wait_for_lock_waiters(url)
    first.commit()
    assert isinstance(waiting.exception(), refusal_at(level, InvalidInput))


def test_a_reserve_follows_a_link_that_appeared_while_it_waited(ledger, url, connect, background):
    ledger.set_budget("key", cap=None)
    first = connect()
    ledger.using(first).set_budget("key", also=["acme"])
    waiting = background.submit(SqlCaller(connect(autocommit=True)).reserve, "key", 101, ttl=60)
    wait_for_lock_waiters(url)
    first.commit()
    assert isinstance(waiting.exception(), OverBudget)


@pytest.mark.parametrize("call", ["reserve", "heartbeat"])
def test_the_clock_is_read_after_the_locks_are_won(ledger, url, connect, background, call):
    hold, first, second = ledger.reserve("acme", 1, ttl=60), connect(), SqlCaller(connect())
    SqlCaller(first).progress(hold.id, 1)
    calls = {"reserve": lambda: second.reserve("acme", 1, ttl=60), "heartbeat": lambda: second.heartbeat(hold.id)}
    waiting = background.submit(calls[call])
    wait_for_lock_waiters(url)
    [(still_locked_at,)] = first.execute("SELECT clock_timestamp()")
    first.commit()
    assert waiting.result().expires_at > still_locked_at + timedelta(seconds=60)


def test_a_locked_budget_delays_neither_a_heartbeat_nor_another_budget(ledger, caller, connect):
    ledger.set_budget("other", cap=100)
    hold = ledger.reserve("acme", 1, ttl=60)
    ledger.using(connect()).reserve("acme", 1, ttl=60)  # and never commits
    assert caller.heartbeat(hold.id).expires_at > hold.expires_at
    assert caller.reserve("other", 1, ttl=60).state == "held"
    assert figures(caller) == (0, 1, 99)


@pytest.mark.parametrize(("call", "state"), [("settle", "reconciled"), ("progress", "held")])
def test_a_sweep_skips_a_hold_that_its_worker_reached_first(ledger, connect, call, state):
    hold, worker = ledger.reserve("acme", 30, ttl=60), connect()
    lapse(ledger, hold.id)
    getattr(ledger.using(worker), call)(hold.id, 12)
    assert ledger.run_tick().holds_processed == 0
    worker.commit()
    assert ledger.run_tick().holds_processed == 0
    assert (ledger.get(hold.id).state, ledger.balance("acme").spent) == (state, 12)


def test_a_settle_that_waited_for_a_sweep_is_recorded_late(ledger, url, connect, background):
    hold, sweeper = ledger.reserve("acme", 30, ttl=60), connect()
    lapse(ledger, hold.id)
    assert sweeper.execute("SELECT holdkeeper.expire_hold(%s, 'tick', 'infinity')", [hold.id]).fetchone() == (True,)
    settle = background.submit(SqlCaller(connect(autocommit=True)).settle, hold.id, 12)
    heartbeat = background.submit(SqlCaller(connect(autocommit=True)).heartbeat, hold.id)
    wait_for_lock_waiters(url, 2)
    sweeper.commit()
    assert settle.result().state == "expired"
    assert isinstance(heartbeat.exception(), HoldClosed)
    assert figures(ledger) == (12, 0, 88)
    assert problems(url) == []


def test_a_mixed_load_with_two_sweepers_logs_no_deadlock_and_check_holds_throughout(
    postgres, ledger, url, connect, background
):
    names = ["a", "B", "c", "D"]
    for name in names:
        ledger.set_budget(name, cap=10**6, period="lifetime", also=["acme"] if name < "a" else [])
    ledger.set_budget("acme", cap=None, period="lifetime")
    log_start, stop, rounds = postgres.log.stat().st_size, threading.Event(), Counter()

    def work(seed, caller):
        chance, spent = random.Random(seed), 0
        while not stop.is_set():
            tenant, *also = chance.sample(names, chance.randint(1, 3))
            hold = caller.reserve(tenant, 5, ttl=1, also=also)
            with suppress(InvalidInput, HoldClosed):  # a sweeper was quicker
                lapse(ledger, hold.id)
                chance.choice([caller.heartbeat, caller.release, lambda id: caller.resize(id, 9)])(hold.id)
            charge = chance.choice([caller.progress, caller.settle])
            spent += charge(hold.id, 2).charged
            rounds[seed] += 1
        return spent

    def sweep(name):
        with Ledger(url, timeout=60) as sweeper:
            while not stop.wait(0.01):
                rounds[name] += sweeper.run_tick().holds_succeeded

    callers = [ledger] * 4 + [SqlCaller(connect(autocommit=True)) for _ in range(4)]
    workers = [background.submit(work, seed, caller) for seed, caller in enumerate(callers)]
    sweepers = [background.submit(sweep, name) for name in ("one", "two")]

    def is_enough():
        assert problems(url) == []
        rounds["checks"] += 1
        has_failed = any(thread.done() for thread in workers + sweepers)
        return has_failed or (
            rounds.total() > 600 and min(rounds[key] for key in [*range(8), "one", "two", "checks"]) > 4
        )

    try:
        wait_until(is_enough, timeout=150, interval=0.2)
    finally:
        stop.set()
    spent = sum(worker.result() for worker in workers)
    assert [sweeper.exception() for sweeper in sweepers] == [None, None]
    assert sql(url, "SELECT sum(amount) FROM holdkeeper.charges") == [(spent,)]
    assert problems(url) == []
    assert b"deadlock" not in postgres.log.read_bytes()[log_start:]
