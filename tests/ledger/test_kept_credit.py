"""Credit that an open hold has reserved outlives its grant, for that hold alone."""

import pytest
from psycopg import IsolationLevel
from psycopg.errors import SerializationFailure
from support import sql
from support.books import apply, expire, figures, spend, wait_for_lock_waiters
from support.credit import DAY, MICROSECOND, available_at, catch_up, day, moves, parts

from holdkeeper import OverBudget, Release, Settle
from holdkeeper.testing import set_clock

INSERT = "INSERT INTO cost_ledger_hold (tenant_id, estimated_usd, created_at) VALUES ('acct', %s, %s) RETURNING id"


@pytest.fixture(autouse=True)
def trial(ledger, acct):
    ledger.grant("acct", 50, reference="trial", expires=14 * DAY)


@pytest.fixture(params=["tenant", "link", "also"])
def reserve(request, ledger):
    """Takes a hold that counts against acct, in each way that one can."""
    ledger.set_budget("key", cap=1000, also=["acct"] if request.param == "link" else [])
    tenant, also = "acct" if request.param == "tenant" else "key", ["acct"] if request.param == "also" else []
    return lambda amount, ttl=None: ledger.reserve(tenant, amount, ttl=ttl, also=also)


@pytest.mark.parametrize(("cost", "available", "expired"), [(25, 0, 25), (45, -5, 10)])
def test_a_hold_is_paid_by_a_trial_that_ends_while_it_is_open(ledger, reserve, cost, available, expired):
    hold = reserve(40)
    assert available_at(ledger, day(14)) == 0
    assert parts(ledger) == {"trial": (0, 10, 0, 40)}
    with pytest.raises(OverBudget):
        reserve(1)
    ledger.settle(hold.id, cost)
    assert (ledger.balance("acct").available, parts(ledger)) == (available, {"trial": (50 - expired, expired, 0, 0)})


def test_only_what_stands_opposite_a_hold_is_kept_and_for_the_oldest_first(ledger):
    ledger.grant("acct", 10, reference="first", priority=1)
    ledger.grant("acct", 100, reference="pack")
    older = ledger.reserve("acct", 30, ttl=None)
    set_clock(ledger, day(1))
    newer = ledger.reserve("acct", 40, ttl=None)
    assert available_at(ledger, day(15)) == 90
    spend(ledger, 12, "acct")
    assert parts(ledger) == {"trial": (0, 0, 0, 50), "first": (10, 0, 0, 0), "pack": (2, 0, 0, 98)}
    ledger.release(older.id)
    assert parts(ledger)["trial"] == (0, 20, 0, 30)
    ledger.settle(newer.id, 35)
    assert parts(ledger) == {"trial": (30, 20, 0, 0), "first": (10, 0, 0, 0), "pack": (7, 0, 0, 93)}


def test_nothing_is_kept_for_a_hold_that_other_credit_covers(ledger):
    ledger.grant("acct", 40, reference="first", priority=1)
    ledger.reserve("acct", 40, ttl=None)
    assert (available_at(ledger, day(14)), parts(ledger)["trial"]) == (0, (0, 50, 0, 0))


def test_a_hold_uses_what_it_keeps_in_the_order_kept(ledger):
    ledger.grant("acct", 20, reference="gift", expires=20 * DAY, priority=1)
    hold = ledger.reserve("acct", 60, ttl=None)
    set_clock(ledger, day(30))
    ledger.settle(hold.id, 45)
    assert parts(ledger) == {"trial": (40, 10, 0, 0), "gift": (5, 15, 0, 0)}


def test_progress_and_resizes_draw_on_and_trim_what_is_kept(ledger, url, reserve):
    hold = reserve(40)
    ledger.progress(hold.id, 5)
    set_clock(ledger, day(15))
    ledger.progress(hold.id, 15)
    assert parts(ledger) == {"trial": (15, 10, 0, 25)}
    ledger.resize(hold.id, 30)
    assert parts(ledger) == {"trial": (15, 20, 0, 15)}
    with pytest.raises(OverBudget):
        ledger.resize(hold.id, 31)
    set_clock(ledger, day(16))
    ledger.settle(hold.id, 12)
    assert (figures(ledger, "acct"), parts(ledger)) == ((12, 0, 0), {"trial": (12, 38, 0, 0)})
    assert [(amount, at) for _, amount, at in moves(url, "expired")] == [
        (10, day(14)),
        (10, day(15)),
        (3, day(16)),
        (15, day(16)),
    ]


@pytest.mark.parametrize("is_caught_up", [False, True])
def test_the_sweeper_expires_what_a_hold_kept_and_its_late_cost_is_debt(ledger, url, reserve, is_caught_up):
    hold = reserve(40, ttl=20 * DAY)
    set_clock(ledger, day(15))
    assert not is_caught_up or catch_up(url) == 1
    expire(ledger, hold)
    assert moves(url, "expired") == [("expired", 10, day(14)), ("expired", 40, day(15))]
    ledger.settle(hold.id, 25)
    assert (figures(ledger, "acct"), parts(ledger)) == ((25, 0, -25), {"trial": (0, 50, 0, 0)})


@pytest.mark.parametrize(("verdict", "used"), [(Settle(25), 25), (Release(), 0)])
def test_a_verdict_closes_a_hold_that_keeps_credit(ledger, verdict, used):
    ledger.reserve("acct", 40, ttl=None)
    set_clock(ledger, day(15))
    ledger.reconcile_holds(older_than=0, reconciler=lambda hold: verdict, timeout=60)
    assert (figures(ledger, "acct"), parts(ledger)) == ((used, 0, 0), {"trial": (used, 50 - used, 0, 0)})


def test_a_withdrawn_hold_lets_its_credit_expire(ledger, connect):
    hold = ledger.reserve("acct", 40, ttl=None)
    ledger.end_grant("acct", "trial")
    assert parts(ledger) == {"trial": (0, 10, 0, 40)}
    apply(
        connect(autocommit=True),
        [{"op": "withdraw", "hold_id": hold.id, "tenant": "acct", "reference": hold.reference}],
    )
    assert parts(ledger) == {"trial": (0, 50, 0, 0)}


def test_a_negative_grant_leaves_kept_credit_to_its_hold(ledger):
    hold = ledger.reserve("acct", 40, ttl=None)
    set_clock(ledger, day(15))
    assert ledger.grant("acct", -30).available == -30
    ledger.settle(hold.id, 40)
    assert (ledger.balance("acct").available, parts(ledger)) == (-30, {"trial": (40, 10, 0, 0)})


@pytest.mark.parametrize(("surplus_on", "available"), [(0, 0), (15, 10)])
def test_with_a_surplus_holds_within_their_estimates_make_no_debt(ledger, surplus_on, available):
    first = ledger.reserve("acct", 40, ttl=None)
    set_clock(ledger, day(surplus_on))
    ledger.adjust("acct", -10)
    assert available_at(ledger, day(15)) == available
    second = ledger.reserve("acct", available, ttl=None)
    ledger.settle(first.id, 40)
    ledger.settle(second.id, available)
    assert ledger.balance("acct").available == 0


def test_a_hold_inserted_by_hand_keeps_only_credit_that_lapses_after_it(ledger, url):
    [(before,)] = sql(url, INSERT, 10, day(0))
    set_clock(ledger, day(15))
    sql(url, INSERT, 30, day(-1))
    assert sql(url, "SELECT hold_id, amount FROM holdkeeper.kept_credit") == [(before, 10)]
    assert figures(ledger, "acct") == (0, 40, -30)


@pytest.mark.parametrize(("is_swept", "expected"), [(False, (40, 5, 0, 5)), (True, (0, 45, 0, 5))])
def test_a_hold_from_before_its_budget_was_prepaid_keeps_credit_too(ledger, url, is_swept, expected):
    hold = ledger.reserve("acme", 40, ttl=20 * DAY)
    ledger.delete_budget("acme")
    ledger.set_budget("acme", prepaid=True)
    ledger.grant("acme", 50, reference="trial", expires=DAY)
    ledger.reserve("acme", 5, ttl=None)
    set_clock(ledger, day(1))
    catch_up(url)
    if is_swept:
        expire(ledger, hold)
    ledger.settle(hold.id, 40)
    assert parts(ledger, "acme") == {"trial": expected}


@pytest.mark.parametrize("first", ["settle", "expiry"])
def test_an_expiry_racing_a_settle_gives_one_result_in_both_orders(ledger, url, connect, background, first):
    hold = ledger.reserve("acct", 40, ttl=None)
    ahead = connect()
    if first == "settle":
        set_clock(ledger, day(14) - MICROSECOND)
        ledger.using(ahead).settle(hold.id, 25)
        set_clock(ledger, day(14))
        assert (catch_up(url), ledger.balance("acct").available) == (0, 0)
        behind = background.submit(ledger.using(connect(autocommit=True)).adjust, "acct", 0)
    else:
        set_clock(ledger, day(14))
        assert ahead.execute("SELECT holdkeeper.catch_up_credit()").fetchall() == [(1,)]
        behind = background.submit(ledger.using(connect(autocommit=True)).settle, hold.id, 25)
    wait_for_lock_waiters(url)
    ahead.commit()
    behind.result(timeout=60)
    assert (figures(ledger, "acct"), parts(ledger)) == ((25, 0, 0), {"trial": (25, 25, 0, 0)})


@pytest.mark.parametrize("in_transaction", [False, True])
def test_end_grant_keeps_credit_for_a_hold_that_it_waited_for(ledger, url, connect, background, in_transaction):
    ahead = connect()
    ledger.using(ahead).reserve("acct", 40, ttl=None)
    calls = ledger.using(connect(autocommit=True)) if in_transaction else ledger
    ending = background.submit(calls.end_grant, "acct", "trial")
    wait_for_lock_waiters(url)
    ahead.commit()
    assert (ending.result(timeout=60).available, parts(ledger)) == (0, {"trial": (0, 10, 0, 40)})


@pytest.mark.parametrize("change", ["end_grant", "set_allowance", "reserve", "catch_up"])
def test_an_old_snapshot_cannot_change_credit_that_has_changed(ledger, url, connect, change):
    old = ledger.using(connect(IsolationLevel.REPEATABLE_READ))
    old.balance("acct")
    if change == "end_grant":
        ledger.end_grant("acct", "trial")
    elif change == "set_allowance":
        ledger.set_allowance("acct", 5, start=day(9))
    elif change == "reserve":
        ledger.reserve("acct", 5, ttl=None)
    else:
        set_clock(ledger, day(14))
        catch_up(url)
    with pytest.raises(SerializationFailure):
        old.end_grant("acct", "trial")
