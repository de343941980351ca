"""Allowances: anniversaries, rollover, and changes of plan."""

import json
from dataclasses import asdict
from datetime import UTC, timedelta

import pytest
from support import sql
from support.books import spend, utc
from support.credit import DAY, MICROSECOND, START, available_at, day, moves, parts

from holdkeeper import Allowance, Conflict, UnknownTenant
from holdkeeper.testing import set_clock

pytestmark = pytest.mark.usefixtures("acct")


def month(number):
    return START.replace(month=number)


def renewal_times(ledger, count):
    times = []
    for _ in range(count):
        times.append(ledger.balance("acct").resets_at)
        set_clock(ledger, times[-1])
    assert [grant.granted_at for grant in ledger.grants("acct")][-count:] == times
    return times


def test_a_monthly_allowance_from_31_january_rolls_over(ledger):
    set_clock(ledger, utc("2026-01-31 09:00"))
    balance = ledger.set_allowance("acct", 1000, every="month", rollover=500, category="plan")
    assert (balance.available, balance.resets_at) == (1000, utc("2026-02-28 09:00"))
    spend(ledger, 200, "acct")
    assert available_at(ledger, utc("2026-02-28 09:00") - MICROSECOND) == 800
    assert available_at(ledger, utc("2026-02-28 09:00")) == 1500
    assert available_at(ledger, utc("2026-03-31 09:00")) == 1500
    spend(ledger, 1300, "acct")
    assert available_at(ledger, utc("2026-04-30 09:00")) == 1200
    assert list(parts(ledger).values()) == [(200, 800, 0, 0), (500, 500, 0, 0), (800, 0, 0, 200), (0, 0, 0, 1000)]
    assert [(grant.category, str(grant.expires_at.date())) for grant in ledger.grants("acct")] == [
        ("plan", expiry) for expiry in ("2026-03-31", "2026-04-30", "2026-05-31", "2026-05-31")
    ]


def test_a_year_from_a_leap_day(ledger):
    ledger.set_allowance("acct", 1, every="year", start=utc("2028-02-29 08:00"))
    days = [str(at.date()) for at in renewal_times(ledger, 5)]
    assert days == ["2028-02-29", "2029-02-28", "2030-02-28", "2031-02-28", "2032-02-29"]


@pytest.mark.parametrize(
    "times",
    [["03-28 01:30", "03-29 01:30", "03-30 00:30"], ["10-24 00:30", "10-25 01:30", "10-26 01:30"]],
    ids=["a time that is skipped", "a time that comes twice"],
)
def test_a_daily_allowance_keeps_its_local_time_through_daylight_saving(ledger, times):
    expected = [utc(f"2026-{time}") for time in times]  # 02:30 in Berlin
    ledger.set_budget("acct", timezone="Europe/Berlin")
    ledger.set_allowance("acct", 1, every="day", start=expected[0])
    assert renewal_times(ledger, 3) == expected


def test_a_change_of_zone_leaves_the_next_renewal_and_adds_none(ledger):
    ledger.set_allowance("acct", 1, every="day")
    set_clock(ledger, day(2))
    ledger.set_budget("acct", timezone="America/Los_Angeles")
    assert renewal_times(ledger, 2) == [day(3), day(4) + timedelta(hours=8)]
    assert len(ledger.grants("acct")) == 5


def test_a_start_in_the_past_grants_only_the_running_period(ledger):
    assert ledger.set_allowance("acct", 100, rollover=500, start=utc("2019-08-31 00:00")).available == 100
    [grant] = ledger.grants("acct")
    assert (grant.granted_at, grant.expires_at) == (START, utc("2026-01-31 00:00"))


def test_costs_from_before_an_allowance_stay_with_the_grants_that_were_there(ledger, url):
    ledger.grant("acct", 10, reference="pack")
    spend(ledger, 4, "acct")
    ledger.set_allowance("acct", 100)
    assert (parts(ledger)["pack"], moves(url, "used")) == ((4, 0, 0, 6), [("used", 4, START)])


def test_an_allowance_that_has_not_begun_can_be_replaced_or_removed(ledger):
    assert ledger.set_allowance("acct", 100, start=day(9)).available == 0
    assert ledger.set_allowance("acct", None).resets_at is None
    ledger.set_allowance("acct", 100, start=day(5))
    assert ledger.set_allowance("acct", 7, every="week").resets_at == day(5)
    assert (available_at(ledger, day(5)), ledger.balance("acct").resets_at) == (7, day(12))


def test_a_change_applies_from_the_next_renewal(ledger):
    ledger.set_allowance("acct", 100)
    set_clock(ledger, day(10))
    balance = ledger.set_allowance("acct", 30, every="week", rollover=60, category="small", priority=9)
    assert (balance.available, balance.resets_at, balance.replayed) == (100, month(2), False)
    assert (available_at(ledger, month(2)), ledger.balance("acct").resets_at) == (90, month(2) + 7 * DAY)
    assert [(grant.category, grant.priority) for grant in ledger.grants("acct")] == [(None, 50), ("small", 9)]


def test_its_terms_are_read_as_they_are_set(ledger, connect):
    assert ledger.allowance("acct") is ledger.allowance("acme") is None
    with pytest.raises(UnknownTenant):
        ledger.allowance("nobody")
    ledger.set_allowance("acct", 100)
    ledger.set_allowance("acct", "0.5", every="week", rollover=2, category="plan", priority=7)
    set_clock(ledger, day(50))
    terms = ledger.using(connect(options="-c timezone=Asia/Tokyo")).allowance("acct")
    assert (terms, terms.start.tzinfo) == (Allowance(0.5, "week", 2, START, "plan", 7), UTC)
    assert ledger.set_allowance("acct", **asdict(terms)).replayed
    ledger.set_allowance("acct", None)
    assert ledger.allowance("acct") is None


def test_none_stops_it_at_the_next_renewal_with_nothing_carried(ledger):
    ledger.set_allowance("acct", 100, rollover=500)
    assert ledger.set_allowance("acct", None).resets_at is None
    assert ledger.set_allowance("acct", 100, rollover=500).available == 100  # taken up again, with no second grant
    assert available_at(ledger, month(2)) == 200
    assert ledger.set_allowance("acct", None).available == 200
    assert available_at(ledger, month(3)) == 0
    set_clock(ledger, month(5) + DAY)
    assert ledger.set_allowance("acct", 5).resets_at == month(6) + DAY
    assert [grant.amount for grant in ledger.grants("acct")] == [100, 100, 5]


def test_the_same_terms_change_nothing_and_the_start_cannot_move(ledger, url):
    ledger.set_allowance("acct", 100, start=START)
    set_clock(ledger, day(40))
    for start in (None, START, month(2), month(3)):
        assert ledger.set_allowance("acct", "100.0", start=start, priority=50).replayed
    for start in (day(40), month(4)):  # the second asks for a pause, and must not be granted March
        with pytest.raises(Conflict, match="start cannot move"):
            ledger.set_allowance("acct", 200, start=start)
    assert sql(url, "SELECT count(*) FROM holdkeeper.records WHERE kind = 'allowance_set'") == [(1,)]
    assert available_at(ledger, month(3)) == 100


def test_a_late_retry_cannot_undo_a_later_change(ledger, url):
    def attempt(**fields):
        call = {"op": "set_allowance", "tenant": "acct", "reference": "r", "terms": {"amount": 100}, **fields}
        return sql(url, "SELECT holdkeeper.configure(%s, 0, NULL) ->> 'status'", json.dumps(call))[0][0]

    assert attempt() == "ok"
    ledger.set_allowance("acct", 7)
    assert (attempt(), attempt(reference="lost", not_after=0)) == ("replayed", "busy")
    assert available_at(ledger, month(2)) == 7


def test_renewals_repay_debt(ledger):
    ledger.set_allowance("acct", 100, rollover=30)
    ledger.adjust("acct", 250)
    ledger.grant("acct", -80)
    assert [available_at(ledger, month(number)) for number in range(2, 7)] == [-130, -30, 70, 130, 130]
    assert list(parts(ledger).values())[1:4] == [(100, 0, 0, 0), (50, 0, 50, 0), (0, 70, 30, 0)]


@pytest.mark.parametrize(("cost", "available"), [(0, 1500), (400, 1500), (700, 1300)])
def test_a_hold_that_is_open_over_a_renewal_ends_as_if_it_had_closed_before(ledger, cost, available):
    ledger.set_allowance("acct", 1000, rollover=500)
    hold = ledger.reserve("acct", 700, ttl=None)
    assert available_at(ledger, month(2)) == 1300
    ledger.settle(hold.id, cost)
    assert ledger.balance("acct").available == available


def test_a_refund_of_last_months_cost_does_not_get_round_the_rollover(ledger):
    ledger.set_allowance("acct", 1000, rollover=500)
    last_months = spend(ledger, 400, "acct")
    set_clock(ledger, month(2))
    this_months = spend(ledger, 100, "acct")
    set_clock(ledger, month(2) + DAY)
    ledger.refund(this_months.id)
    assert ledger.balance("acct").available == 1500
    ledger.refund(last_months.id)
    assert ledger.balance("acct").available == 1500


def test_end_grant_takes_a_renewals_reference_and_the_allowance_goes_on(ledger):
    ledger.set_allowance("acct", 100, rollover=500)
    set_clock(ledger, month(2))
    assert ledger.end_grant("acct", ledger.grants("acct")[1].reference).available == 100
    assert available_at(ledger, month(3)) == 200


@pytest.mark.parametrize(("rollover", "left"), [(0, 3), (10, 13), (10**9, 3 * 1827)])
def test_five_idle_years_are_caught_up_in_one_call(ledger, url, rollover, left):
    ledger.set_budget("acct", warn_below=1)
    ledger.grant("acct", 5, reference="first", priority=1)
    ledger.set_allowance("acct", 3, every="day", rollover=rollover)
    hold = ledger.reserve("acct", 5, ttl=None)
    assert available_at(ledger, day(1826)) == left
    due = moves(url, "renewed", "expired", "kept")
    ledger.settle(hold.id, 5)
    assert moves(url, "renewed", "expired", "kept") == due
    assert [at for kind, _, at in due if kind == "renewed"] == [day(number) for number in range(1827)]
    assert ledger.balance("acct").available == left
