"""`spent` is what was charged between `period_start` and `resets_at`, less what has been given back of it."""

from datetime import date

import pytest
from support import sql
from support.books import apply, expire, figures, problems, spend, utc

from holdkeeper import OverBudget
from holdkeeper.testing import set_clock


@pytest.fixture
def at(ledger, url):
    """Sets the clock, in May 2026. acme's cap of 100 is daily, and the books must add up at the end."""
    set_clock(ledger, utc("2026-05-01"))
    ledger.set_budget("acme", period="day")
    yield lambda day_and_time: set_clock(ledger, utc(f"2026-05-{day_and_time}"))
    assert problems(url) == []


def test_a_refund_after_midnight_makes_no_room_and_is_reported_on_its_own_day(ledger, url, at):
    at("15 23:59")
    hold = spend(ledger, 80)
    at("16 00:01")
    ledger.refund(hold.id)
    assert figures(ledger) == (0, 0, 100)
    with pytest.raises(OverBudget):
        ledger.reserve("acme", 101, ttl=60)
    days = sql(url, "SELECT period, spent_usd FROM cost_ledger ORDER BY period")
    assert days == [(date(2026, 5, 15), 80), (date(2026, 5, 16), -80)]


def test_a_settle_below_yesterdays_progress_makes_no_room(caller, at):
    at("15 23:59")
    hold = caller.progress(caller.reserve("acme", 90, ttl=None).id, 80)
    at("16 00:01")
    caller.settle(hold.id, 20)
    assert figures(caller) == (0, 0, 100)


def test_give_backs_free_only_what_their_own_hold_charged_in_each_budgets_period(ledger, at):
    ledger.set_budget("month", cap=1000)
    ledger.set_budget("tokyo", cap=1000, period="day", timezone="Asia/Tokyo")
    hold = ledger.reserve("acme", 0, ttl=None, also=["month", "tokyo"])
    for moment, total in [("15 14:00", 10), ("15 23:00", 30), ("16 01:00", 70)]:
        at(moment)
        ledger.progress(hold.id, total)
    spend(ledger, 5)

    def spent():
        return [ledger.balance(name).spent for name in ("acme", "tokyo", "month")]

    assert spent() == [45, 60, 70]
    ledger.settle(hold.id, 55)
    assert spent() == [30, 45, 55]
    ledger.refund(hold.id, 35)
    assert spent() == [5, 10, 20]
    ledger.refund(hold.id)
    assert spent() == [5, 0, 0]


@pytest.mark.parametrize("in_one_batch", [False, True])
def test_a_charge_after_a_give_back_counts_when_it_is_made(ledger, connect, at, in_one_batch):
    at("15 12:00")
    hold = ledger.progress(ledger.reserve("acme", 50, ttl=60).id, 50)
    expire(ledger, hold)
    at("16 12:00")
    calls = [
        {"op": "refund", "hold_id": hold.id, "amount": 30, "reference": "first"},
        {"op": "progress", "hold_id": hold.id, "amount": 90},
        {"op": "refund", "hold_id": hold.id, "amount": 15, "reference": "second"},
    ]
    for batch in [calls] if in_one_batch else [[call] for call in calls]:
        apply(connect(autocommit=True), batch)
    assert ledger.balance("acme").spent == 25
    assert ledger.set_budget("acme", period="week").spent == 45


def test_a_change_of_period_after_a_give_back_finds_it_with_its_charge(ledger, at):
    at("10 12:00")  # a Sunday
    hold = spend(ledger, 80)
    at("11 12:00")
    ledger.refund(hold.id, 30)
    for period, spent in [("week", 0), ("month", 50), ("day", 0), ("lifetime", 50)]:
        assert ledger.set_budget("acme", period=period).spent == ledger.balance("acme").spent == spent


def test_a_change_of_zone_gives_no_second_allowance(ledger, at):
    at("15 20:00")
    spend(ledger, 100)
    assert ledger.set_budget("acme", timezone="Asia/Tokyo").spent == 100
    with pytest.raises(OverBudget, match="resets at 2026-05-16T15:00:00Z"):
        ledger.reserve("acme", 1, ttl=60)


@pytest.mark.parametrize(
    "zone", ["Asia/Tokyo", "Asia/Kathmandu", "Pacific/Kiritimati", "Pacific/Pago_Pago", "America/St_Johns"]
)
def test_after_any_change_spent_is_what_lies_between_the_periods_ends(ledger, at, zone):
    moments = ["10 12:00", "14 14:59", "14 18:14:59", "14 18:15", "15 02:29", "15 02:30", "15 09:59", "15 10:30"]
    for number, moment in enumerate(moments):
        at(moment)
        ledger.adjust("acme", 2**number)
    for settings in ({"timezone": zone}, {"period": "week"}, {"timezone": "UTC"}, {"period": "day", "timezone": zone}):
        balance = ledger.set_budget("acme", **settings)
        inside = [balance.period_start <= utc(f"2026-05-{moment}") < balance.resets_at for moment in moments]
        assert balance.spent == sum(2**number for number, is_inside in enumerate(inside) if is_inside)


@pytest.mark.parametrize("amount", [20, 0])
@pytest.mark.parametrize("tenant", ["acme", "key"])
def test_a_cap_of_zero_refuses_every_reserve(ledger, caller, tenant, amount):
    ledger.set_budget("key", cap=None, also=["acme"])
    hold = caller.reserve(tenant, 0, ttl=60)
    ledger.adjust("acme", -20)
    assert ledger.set_budget("acme", cap=0).available == 0
    with pytest.raises(OverBudget, match='"acme" has a cap of 0'):
        caller.reserve(tenant, amount, ttl=60)
    with pytest.raises(OverBudget):
        caller.resize(hold.id, 1)
    assert caller.settle(hold.id, 25).state == "reconciled"
    assert figures(ledger) == (5, 0, -5)


def test_a_prepaid_budget_with_no_grant_can_spend_what_was_given_back(ledger):
    ledger.set_budget("wallet", prepaid=True)
    ledger.adjust("wallet", -20)
    assert ledger.reserve("wallet", 20, ttl=60).state == "held"


@pytest.mark.parametrize("way", ["lone call", "batch", "hand insert"])
def test_the_first_change_in_a_quarter_stores_the_one_before(ledger, url, connect, at, way):
    ledger.set_budget("key", cap=100, also=["acme"])
    at("15 14:50")
    spend(ledger, 10, "key")
    spend(ledger, 20, "key")
    assert sql(url, "SELECT FROM holdkeeper.quarter_total") == []

    at("15 15:00")  # midnight in Tokyo
    if way == "hand insert":
        sql(url, "INSERT INTO cost_ledger_hold (tenant_id, estimated_usd) SELECT 'key', 0 FROM generate_series(1, 2)")
    else:
        calls = [{"op": "reserve", "tenant": "key", "amount": 0, "reference": name} for name in "ab"]
        apply(connect(autocommit=True), calls if way == "batch" else calls[:1])
    stored = sql(url, "SELECT tenant_id, starts_at, spent FROM holdkeeper.quarter_total ORDER BY 1")
    assert stored == [(name, utc("2026-05-15 14:45"), 30) for name in ("acme", "key")]

    spend(ledger, 4, "key")
    for zone, spent in [("Asia/Tokyo", 4), ("UTC", 34)]:
        ledger.set_budget("acme", timezone=zone)
        assert figures(ledger)[0] == spent


def test_a_clock_that_steps_back_into_a_stored_quarter_loses_no_charge(ledger, at):
    for moment in ("15 14:59", "15 15:00", "15 14:59", "15 15:00"):
        at(moment)
        spend(ledger, 1)
    ledger.set_budget("acme", timezone="Asia/Tokyo")
    assert figures(ledger)[0] == 2
