"""Periods, time zones, prepaid credit and links between budgets."""

import pickle
from datetime import date, timedelta

import pytest
from support import sql
from support.books import SqlCaller, audit_kinds, decimals, expire, figures, problems, spend, utc

from holdkeeper import Balance, Conflict, InvalidInput, OverBudget, UnknownTenant
from holdkeeper.testing import set_clock


def test_a_new_budget_needs_a_cap_or_prepaid_and_a_refused_one_leaves_nothing(ledger, url):
    with pytest.raises(InvalidInput, match="needs a cap"):
        ledger.set_budget("new", period="day")
    assert sql(url, "SELECT tenant_id FROM holdkeeper.budget") == [("acme",)]


def test_no_cap_is_unlimited_and_zero_is_nothing(ledger):
    ledger.set_budget("acme", cap=None)
    ledger.reserve("acme", 10**14, ttl=60)
    assert figures(ledger) == (0, 10**14, None)
    ledger.set_budget("closed", cap=0)
    with pytest.raises(OverBudget):
        ledger.reserve("closed", "1e-12", ttl=60)


def test_only_the_named_fields_change_and_the_same_settings_write_no_record(ledger, url):
    ledger.set_budget("key", cap=5, period="week", timezone="Asia/Tokyo", also=["acme"])
    ledger.set_budget("key", cap=7)
    ledger.set_budget("key", cap="7.0", period="week")
    stored = sql(url, "SELECT cap, period, timezone, also FROM holdkeeper.budgets WHERE tenant = 'key'")
    assert stored == [(7, "week", "Asia/Tokyo", ["acme"])]
    assert audit_kinds(url, "key") == ["budget_set"] * 2


def test_a_late_retry_of_a_setting_does_not_undo_a_later_one(ledger, url):
    retry = """SELECT holdkeeper.configure(
        '{"op": "set_budget", "tenant": "acme", "settings": {"cap": "5"}, "reference": "token"}', 0, NULL)"""
    sql(url, retry)
    ledger.set_budget("acme", cap=7)
    sql(url, retry)
    assert ledger.balance("acme").cap == 7


def test_a_refusal_explains_itself_in_numbers(ledger):
    set_clock(ledger, utc("2026-05-15 12:00"))
    spend(ledger, 55)
    for _ in range(4):
        ledger.reserve("acme", 10, ttl=60)
    with pytest.raises(OverBudget, match=r"5 available \(cap 100, spent 55, held 40\), too little for 10") as refusal:
        ledger.reserve("acme", 10, ttl=60)
    assert vars(pickle.loads(pickle.dumps(refusal.value))) == {
        "tenant": "acme",
        "requested": 10,
        "period": "month",
        "cap": 100,
        "spent": 55,
        "held": 40,
        "available": 5,
        "resets_at": utc("2026-06-01"),
    }


def test_a_lowered_cap_refuses_estimates_but_never_costs(ledger):
    hold = ledger.reserve("acme", 60, ttl=60)
    assert ledger.set_budget("acme", cap=10).available == -50
    with pytest.raises(OverBudget):
        ledger.resize(hold.id, 61)
    ledger.resize(hold.id, 50)
    ledger.settle(hold.id, 70)
    assert figures(ledger) == (70, 0, -60)


@pytest.mark.parametrize(
    ("period", "timezone", "start", "end"),
    [
        ("day", "Asia/Tokyo", "2026-05-14 15:00", "2026-05-15 15:00"),
        ("day", "Europe/Berlin", "2026-03-28 23:00", "2026-03-29 22:00"),  # 23 hours
        ("day", "Europe/Berlin", "2026-10-24 22:00", "2026-10-25 23:00"),  # 25 hours
        ("day", "Atlantic/Azores", "2024-03-30 01:00", "2024-03-31 01:00"),  # the next has no midnight
        ("day", "Atlantic/Azores", "2024-10-26 00:00", "2024-10-27 00:00"),  # the next has two
        ("day", "America/Santiago", "2024-04-06 03:00", "2024-04-07 04:00"),  # its last hour comes twice
        ("week", "UTC", "2026-12-28 00:00", "2027-01-04 00:00"),
        ("month", "Asia/Kathmandu", "2028-01-31 18:15", "2028-02-29 18:15"),
    ],
)
def test_a_cap_that_is_used_up_returns_at_the_first_instant_of_its_next_period(
    ledger, connect, url, period, timezone, start, end
):
    far_away = connect(autocommit=True, options="-c TimeZone=America/Los_Angeles")
    set_clock(ledger, utc(start))
    ledger.set_budget("acme", period=period, timezone=timezone)
    spend(ledger, 100)
    set_clock(ledger, utc(end) - timedelta(seconds=1))
    assert ledger.using(far_away).balance("acme") == Balance(100, 100, 0, 0, utc(start), utc(end))
    with pytest.raises(OverBudget, match=f"resets at {end.replace(' ', 'T')}:00Z"):
        SqlCaller(far_away).reserve("acme", 1, ttl=60)
    set_clock(ledger, utc(end))
    SqlCaller(far_away).reserve("acme", 100, ttl=60)
    assert ledger.balance("acme").period_start == utc(end)
    assert problems(url) == []


def test_a_hold_over_midnight_counts_once(ledger):
    set_clock(ledger, utc("2026-05-15 23:59:50"))
    ledger.set_budget("acme", period="day")
    hold = ledger.reserve("acme", 80, ttl=60)
    set_clock(ledger, utc("2026-05-16 00:00:10"))
    assert figures(ledger) == (0, 80, 20)
    ledger.settle(hold.id, 20)
    assert figures(ledger) == (20, 0, 80)


def test_a_change_of_period_forgets_nothing(ledger):
    for day, amount in {"2026-04-30": 1, "2026-05-01": 2, "2026-05-11": 4, "2026-05-15": 8}.items():
        set_clock(ledger, utc(day))
        spend(ledger, amount)
    for period, spent in [("day", 8), ("lifetime", 15), ("week", 12), ("month", 14), ("lifetime", 15)]:
        assert ledger.set_budget("acme", period=period).spent == ledger.balance("acme").spent == spent
    assert ledger.balance("acme") == Balance(100, 15, 0, 85, None, None)


def test_a_change_of_time_zone_leaves_the_reports_of_past_days_alone(ledger, url):
    set_clock(ledger, utc("2026-05-15 20:00"))
    spend(ledger, 10)
    assert ledger.set_budget("acme", timezone="Asia/Tokyo").spent == 10
    spend(ledger, 20)
    assert ledger.set_budget("acme", period="day").spent == 30
    days = sql(url, "SELECT period, spent_usd FROM cost_ledger ORDER BY 1")
    assert days == [(date(2026, 5, 15), 10), (date(2026, 5, 16), 20)]
    assert problems(url) == []


@pytest.fixture
def credit(ledger):
    ledger.set_budget("wallet", prepaid=True)
    ledger.grant("wallet", 10, reference="first")
    return "wallet"


def test_credit_adds_up_after_every_step(caller, credit):
    hold = caller.reserve(credit, "2.26", ttl=60)
    assert figures(caller, credit) == decimals("0", "2.26", "7.74")
    caller.release(hold.id)
    assert figures(caller, credit) == (0, 0, 10)
    hold = caller.reserve(credit, "2.26", ttl=60)
    assert figures(caller, credit) == decimals("0", "2.26", "7.74")
    caller.settle(hold.id, 1)
    assert figures(caller, credit) == (1, 0, 9)


def test_a_grant_counts_once_under_its_reference(ledger, credit):
    first, second = (ledger.grant(credit, 100, reference="invoice") for _ in range(2))
    assert (first.cap, first.replayed, second.cap, second.replayed) == (110, False, 110, True)
    with pytest.raises(Conflict, match="invoice"):
        ledger.grant(credit, 50, reference="invoice")
    assert ledger.balance(credit).cap == 110


def test_credit_never_resets_and_can_be_taken_back(ledger, url, credit):
    spend(ledger, 4, credit)
    set_clock(ledger, utc("2099-01-01"))
    assert ledger.grant(credit, -8, reference="chargeback") == Balance(2, 4, 0, -2, None, None)
    assert ledger.set_budget(credit, prepaid=True).cap == 2
    assert problems(url) == []


def test_prepaid_and_capped_budgets_do_not_mix(ledger, credit):
    for setting in ({"prepaid": False}, {"cap": 5}, {"period": "month"}):
        with pytest.raises(InvalidInput, match=next(iter(setting))):
            ledger.set_budget(credit, **setting)
    assert (ledger.balance(credit).cap, ledger.balance("acme").cap) == (10, 100)


def test_a_grant_credits_no_other_budget(ledger, credit):
    ledger.set_budget("child", prepaid=True, also=[credit])
    ledger.grant("child", 5, reference="first")
    assert (ledger.balance("child").cap, ledger.balance(credit).cap) == (5, 10)


@pytest.fixture
def family(ledger):
    """A key in two teams of acme."""
    ledger.set_budget("red", cap=50, also=["acme"])
    ledger.set_budget("blue", cap=30, also=["acme"])
    ledger.set_budget("key", cap=None, also=["red", "blue"])
    return lambda: {figures(ledger, name)[:2] for name in ("key", "red", "blue", "acme")}


def test_every_change_counts_once_against_each_budget_that_is_reached(ledger, url, family):
    hold = ledger.reserve("key", 20, ttl=60, also=["acme", "key"])
    assert sorted(hold.also) == ["acme", "blue", "red"]
    assert family() == {(0, 20)}
    ledger.progress(hold.id, 5)
    assert family() == {(5, 15)}
    expire(ledger, hold)
    assert family() == {(5, 0)}
    ledger.refund(hold.id, 2, reference="r")
    ledger.adjust("key", 4, reference="r")
    assert family() == {(7, 0)}
    assert sql(url, "SELECT sum(amount) FROM holdkeeper.charges") == [(7,)]
    assert problems(url) == []


def test_the_tightest_budget_refuses_and_none_is_touched(ledger, family):
    with pytest.raises(OverBudget) as refusal:
        ledger.reserve("key", 60, ttl=60)
    assert (refusal.value.tenant, refusal.value.available) == ("blue", 30)
    assert family() == {(0, 0)}


def test_a_hold_keeps_the_budgets_that_it_was_taken_against(ledger, family):
    hold = ledger.reserve("key", 20, ttl=60, reference="job")
    ledger.set_budget("key", also=[])
    assert ledger.reserve("key", 20, ttl=60, reference="job").replayed
    ledger.settle(hold.id, 3)
    assert family() == {(3, 0)}
    assert ledger.reserve("key", 500, ttl=60).also == ()


@pytest.mark.parametrize("target", ["acme", "red", "key"])
def test_a_cycle_is_refused(ledger, family, target):
    with pytest.raises(InvalidInput, match="cycle"):
        ledger.set_budget("acme", cap=1, also=[target])
    assert ledger.reserve("acme", 100, ttl=60).also == ()


def test_a_link_needs_a_budget_at_its_end(ledger):
    with pytest.raises(UnknownTenant, match="nobody"):
        ledger.set_budget("acme", also=["nobody"])


def test_eight_budgets_in_all_is_the_limit_however_they_are_reached(ledger, caller):
    for level in range(8):
        ledger.set_budget(f"b{level}", cap=100, also=[f"b{level - 1}"] if level else [])
    assert len(caller.reserve("b7", 1, ttl=60).also) == 7
    for ninth in (
        lambda: caller.reserve("b7", 1, ttl=60, also=["acme"]),
        lambda: ledger.set_budget("b8", cap=100, also=["b7"]),
        lambda: ledger.set_budget("b0", also=["acme"]),
    ):
        with pytest.raises(InvalidInput, match=r"at most 8 budgets.*would be 9"):
            ninth()
    assert (ledger.balance("b0").held, ledger.balance("acme").held) == (1, 0)
