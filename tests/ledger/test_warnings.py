"""When events are made. Their delivery is the daemon's."""

from contextlib import suppress

import pytest
from psycopg import IsolationLevel
from psycopg.errors import SerializationFailure
from support.books import spend, utc
from support.limits import events

from holdkeeper import OverBudget
from holdkeeper.testing import set_clock

WARNING, REFUSED, LOW = "budget.warning", "budget.refused", "credit.low"


@pytest.fixture(autouse=True)
def first_of_may(ledger):
    set_clock(ledger, utc("2026-05-01 12:00"))


def try_twice(ledger, tenant, amount):
    for _ in range(2):
        with suppress(OverBudget):
            ledger.release(ledger.reserve(tenant, amount, ttl=60).id)


def test_a_budget_that_asks_for_none_makes_none(ledger, url):
    spend(ledger, 100)
    try_twice(ledger, "acme", 1)
    assert events(url) == []


def test_a_warning_comes_once_for_each_cap_percentage_and_period(ledger, url):
    ledger.set_budget("user", caps={"day": 10, "month": 20}, warn_at=[50, 100])
    hold = ledger.reserve("user", 10, ttl=60)
    ledger.progress(hold.id, "4.99")
    assert events(url) == []
    ledger.progress(hold.id, 5)
    ledger.settle(hold.id, 9)
    set_clock(ledger, utc("2026-05-02 12:00"))
    ledger.adjust("user", 10)
    ledger.adjust("user", "0.5")
    assert [event[2:] for event in events(url, "period", "percent", "spent")] == [
        ("day", "50", "5"),
        ("day", "50", "10"),
        ("day", "100", "10"),
        ("month", "50", "19"),
    ]


def test_a_team_is_warned_of_what_its_keys_spend(ledger, url):
    ledger.set_budget("acme", warn_at=[80], label="Acme")
    ledger.set_default("key:", cap=50, also=["acme"])
    spend(ledger, 40, "key:1")
    spend(ledger, 40, "key:2")
    assert events(url, "label", "cap", "available") == [(WARNING, "acme", "Acme", "100", "20")]


@pytest.mark.parametrize(
    "raise_cap", [lambda ledger: ledger.set_budget("acme", cap=200), lambda ledger: ledger.grant("acme", 100)]
)
def test_a_higher_cap_arms_a_warning_again_and_a_refund_does_not(ledger, url, raise_cap):
    ledger.set_budget("acme", warn_at=[80])
    ledger.refund(spend(ledger, 80).id)
    spend(ledger, 80)
    raise_cap(ledger)
    spend(ledger, 79)
    assert events(url, "cap") == [(WARNING, "acme", "100")]
    spend(ledger, 1)
    assert events(url, "cap")[1:] == [(WARNING, "acme", "200")]


def test_a_lower_cap_can_make_a_warning_due(ledger, url):
    spend(ledger, 50)
    ledger.set_budget("acme", warn_at=[80])
    ledger.set_budget("acme", cap=60)
    ledger.set_budget("acme", cap=55)
    assert events(url, "cap") == [(WARNING, "acme", "60")]


def test_the_first_refusal_of_each_period_is_an_event_though_100_percent_never_comes(ledger, url):
    ledger.set_budget("acme", period="day", warn_at=[100])
    spend(ledger, 96)
    try_twice(ledger, "acme", 5)
    set_clock(ledger, utc("2026-05-02 12:00"))
    try_twice(ledger, "acme", 101)
    assert events(url, "requested", "observed") == [(REFUSED, "acme", "5", False), (REFUSED, "acme", "101", False)]


def test_an_observing_budget_tells_unasked_and_its_first_real_refusal_is_news_too(ledger, url):
    ledger.set_budget("acme", mode="observe")
    try_twice(ledger, "acme", 101)
    ledger.set_budget("acme", mode="enforce", warn_at=[80])
    try_twice(ledger, "acme", 101)
    assert events(url, "observed") == [(REFUSED, "acme", True), (REFUSED, "acme", False)]


def test_low_credit_is_armed_by_having_enough_and_a_refusal_by_each_grant(ledger, url):
    ledger.set_budget("wallet", prepaid=True, warn_below=10)
    ledger.grant("wallet", 5)
    try_twice(ledger, "wallet", 6)
    ledger.grant("wallet", 15)
    spend(ledger, 10, "wallet")
    assert events(url) == [(REFUSED, "wallet")]
    last = spend(ledger, 1, "wallet")
    try_twice(ledger, "wallet", 10)
    ledger.refund(last.id)
    ledger.grant("wallet", -2)
    assert events(url, "credit")[1:] == [(LOW, "wallet", "9"), (REFUSED, "wallet", None), (LOW, "wallet", "8")]


def test_an_event_is_rolled_back_with_its_cause_and_is_then_still_due(ledger, url, connect):
    ledger.set_budget("acme", warn_at=[80])
    connection = connect()
    ledger.using(connection).adjust("acme", 90)
    connection.rollback()
    assert events(url) == []
    ledger.adjust("acme", 85)
    assert events(url, "spent") == [(WARNING, "acme", "85")]


def test_an_old_snapshot_cannot_grant_without_arming_a_refusal_that_it_has_not_seen(ledger, url, connect):
    ledger.set_budget("wallet", prepaid=True, warn_below=5)
    connection = connect(IsolationLevel.REPEATABLE_READ)
    connection.execute("SELECT FROM holdkeeper.budgets")
    try_twice(ledger, "wallet", 9)
    with pytest.raises(SerializationFailure):
        ledger.using(connection).grant("wallet", 2)
    connection.rollback()
    ledger.grant("wallet", 2)
    try_twice(ledger, "wallet", 9)
    assert events(url) == [(REFUSED, "wallet")] * 2
