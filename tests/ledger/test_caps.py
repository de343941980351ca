"""Several caps on one budget, grants that raise them, and modes."""

import pickle

import pytest
from support import sql
from support.books import figures, problems, spend, utc
from support.limits import refusals

from holdkeeper import Blocked, Conflict, InvalidInput, OverBudget
from holdkeeper.testing import set_clock


@pytest.fixture(autouse=True)
def first_of_may(ledger, url):
    set_clock(ledger, utc("2026-05-01 12:00"))
    yield
    assert problems(url) == []


def caps(ledger, tenant="user"):
    return {period: (cap.cap, cap.spent) for period, cap in ledger.balance(tenant).by_period.items()}


def test_the_cap_with_the_least_available_decides_and_is_named(ledger):
    ledger.set_budget("user", caps={"day": 5, "month": 12})
    for day in (1, 2):
        set_clock(ledger, utc(f"2026-05-0{day} 12:00"))
        assert ledger.balance("user").period == "day"
        spend(ledger, 5, "user")
    set_clock(ledger, utc("2026-05-03 12:00"))
    balance = ledger.balance("user")
    assert (balance.available, balance.period, balance.by_period["day"].available) == (2, "month", 5)
    with pytest.raises(OverBudget, match="2 available for the month") as refusal:
        ledger.reserve("user", 3, ttl=60)
    assert (refusal.value.period, refusal.value.cap, refusal.value.resets_at) == ("month", 12, utc("2026-06-01"))
    ledger.reserve("user", 2, ttl=60)
    assert [cap.available for cap in ledger.balance("user").by_period.values()] == [3, 0]


def test_of_two_caps_that_are_used_up_the_one_that_resets_later_is_named(ledger):
    ledger.set_budget("user", caps={"day": 5, "week": 5})
    spend(ledger, 5, "user")
    with pytest.raises(OverBudget) as refusal:
        ledger.reserve("user", 1, ttl=60)
    assert (refusal.value.period, refusal.value.resets_at) == ("week", utc("2026-05-04"))


def test_caps_replaces_the_whole_set_and_a_new_cap_counts_earlier_spend(ledger):
    ledger.set_budget("user", caps={"day": 5, "month": 12})
    spend(ledger, 4, "user")
    set_clock(ledger, utc("2026-05-02 12:00"))
    ledger.set_budget("user", caps={"week": 6, "lifetime": 100})
    assert caps(ledger) == {"week": (6, 4), "lifetime": (100, 4)}
    ledger.set_budget("user", cap=7, period="day")
    assert caps(ledger) == {"day": (7, 0)}


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"cap": 9}, "several caps"),
        ({"period": "week"}, "several caps"),
        ({"cap": 9, "caps": {"day": 1}}, "either caps"),
        ({"caps": {}}, "an amount for each period"),
        ({"caps": {"year": 1}}, "day, week, month or lifetime"),
        ({"caps": {"day": -1}}, "negative"),
        ({"caps": 5}, "an amount for each period"),
        ({"mode": "watch"}, "enforce, observe or blocked"),
        ({"label": "x" * 256}, "255"),
        ({"warn_at": 80}, "list"),
        ({"warn_at": [0]}, "percentages"),
        ({"warn_below": 5}, "prepaid"),
        ({"unset": ["caps"]}, "needs a cap"),
        ({"unset": ["colour"]}, "unset can name"),
    ],
)
def test_bad_settings_are_named_and_change_nothing(ledger, settings, named):
    ledger.set_budget("user", caps={"day": 5, "month": 12})
    before = ledger.budgets("user")
    with pytest.raises(InvalidInput, match=named):
        ledger.set_budget("user", **{"timezone": "Asia/Tokyo"} | settings)
    assert ledger.budgets("user") == before


def test_a_refund_of_yesterdays_charge_frees_the_month_and_not_today(ledger):
    ledger.set_budget("user", caps={"day": 5, "month": 8})
    yesterdays = spend(ledger, 5, "user")
    set_clock(ledger, utc("2026-05-02 12:00"))
    spend(ledger, 1, "user")
    assert ledger.balance("user").period == "month"
    ledger.refund(yesterdays.id)
    assert caps(ledger) == {"day": (5, 1), "month": (8, 1)}
    assert (ledger.balance("user").period, ledger.balance("user").available) == ("day", 4)


def test_a_grant_raises_each_cap_until_it_resets_and_changes_nothing_else(ledger):
    ledger.set_budget("user", caps={"day": 5, "month": 50}, also=["acme"])
    spend(ledger, 5, "user")
    assert ledger.grant("user", 20, reference="ticket").available == 20
    assert ledger.grant("user", 20, reference="ticket").replayed
    assert caps(ledger) == {"day": (25, 5), "month": (70, 5)}
    assert figures(ledger, "acme") == (5, 0, 95)
    ledger.set_budget("user", label="Its grant outlasts a change of settings")
    assert caps(ledger) == {"day": (25, 5), "month": (70, 5)}
    set_clock(ledger, utc("2026-05-02 12:00"))
    assert caps(ledger) == {"day": (5, 0), "month": (70, 5)}
    set_clock(ledger, utc("2026-06-01"))
    assert caps(ledger) == {"day": (5, 0), "month": (50, 0)}


@pytest.mark.parametrize(("cap", "named"), [(None, "no cap"), (0, "a cap of 0")])
def test_a_grant_that_could_change_nothing_is_refused(ledger, cap, named):
    ledger.set_budget("user", cap=cap)
    with pytest.raises(InvalidInput, match=named):
        ledger.grant("user", 5)


def test_an_observing_budget_admits_what_it_would_refuse_and_counts_that(ledger, url, caller):
    ledger.set_budget("key", cap=5, mode="observe", also=["acme"])
    hold = caller.reserve("key", 4, ttl=60)
    caller.reserve("key", 4, ttl=60)
    caller.resize(hold.id, 6)
    assert (ledger.balance("key").mode, ledger.balance("key").available) == ("observe", -5)
    with pytest.raises(OverBudget, match="acme"):
        caller.reserve("key", 91, ttl=60)
    assert refusals(url) == {("key", "2026-05-01"): [0, 2], ("acme", "2026-05-01"): [1, 0]}


def test_refusals_are_counted_by_the_budgets_own_day(ledger, url):
    ledger.set_budget("user", cap=1, timezone="Asia/Tokyo", also=["acme"])
    for hour in (12, 14, 15):
        set_clock(ledger, utc(f"2026-05-01 {hour}:00"))
        with pytest.raises(OverBudget):
            ledger.reserve("user", 2, ttl=60)
    assert refusals(url) == {("user", "2026-05-01"): [2, 0], ("user", "2026-05-02"): [1, 0]}


@pytest.mark.parametrize("blocked", ["key", "acme"])
def test_a_block_refuses_new_holds_and_raises_while_open_holds_finish(ledger, connect, blocked):
    ledger.set_budget("key", cap=None, mode="observe", also=["acme"])
    hold = ledger.reserve("key", 10, ttl=60)
    assert ledger.set_budget(blocked, mode="blocked").available == 0
    for call in (lambda: ledger.reserve("key", 0, ttl=60), lambda: ledger.resize(hold.id, 11)):
        with pytest.raises(Blocked, match=f'"{blocked}" is blocked') as refusal:
            call()
        assert pickle.loads(pickle.dumps(refusal.value)).tenant == blocked
    assert connect(autocommit=True).execute(
        "SELECT status FROM holdkeeper.reserve('key', 1, '1 min', 'r')"
    ).fetchone() == ("blocked",)
    ledger.resize(hold.id, 8)
    ledger.heartbeat(hold.id)
    ledger.settle(hold.id, 12)
    ledger.adjust("key", 1)
    ledger.set_budget(blocked, mode="enforce")
    assert figures(ledger) == (13, 0, 87)


def test_a_block_is_named_before_a_cap_and_outlasts_other_settings(ledger):
    ledger.set_budget("key", cap=1, also=["acme"])
    ledger.set_budget("acme", mode="blocked")
    ledger.set_budget("acme", cap=500)
    with pytest.raises(Blocked, match="acme"):
        ledger.reserve("key", 2, ttl=60)


def test_a_label_can_change_and_never_enters_the_chain(ledger, url):
    ledger.set_default("user:", cap=5, label="Secret plan")
    ledger.set_budget("user:1", label="Secret name")
    ledger.set_budget("user:1", label="Secret alias", cap=6)
    ledger.run_tick()
    assert [budget.label for budget in ledger.budgets("user:")] == ["Secret alias"]
    assert sql(url, "SELECT count(*) FROM holdkeeper.audit WHERE extra::text LIKE '%%Secret%%'") == [(0,)]
    assert sql(url, "SELECT count(*) FROM holdkeeper.audit WHERE extra ->> 'tenant_id' = 'user:1'") == [(2,)]
    ledger.set_budget("user:1", label=None)
    assert [budget.label for budget in ledger.budgets("user:")] == [None]


def test_an_adjustment_has_also_and_metadata_and_needs_no_room(ledger, url):
    ledger.set_budget("user", cap=1)
    fee = {"reference": "fee", "also": ["acme"], "metadata": {"model": "large"}}
    assert ledger.adjust("user", 150, **fee).available == -149
    assert ledger.adjust("user", 150, **fee).replayed
    with pytest.raises(Conflict):
        ledger.adjust("user", 150, reference="fee")
    assert figures(ledger) == (150, 0, -50)
    assert sql(url, "SELECT also, metadata FROM holdkeeper.charges") == [(["acme"], {"model": "large"})]


def test_budgets_are_listed_by_prefix_page_by_page(ledger):
    for name in ("user:b", "user:a", "user:\U0001f600", "user%", "users"):
        ledger.set_budget(name, cap=1, also=["acme"], warn_at=[80])
    first = ledger.budgets("user:", limit=2)
    rest = ledger.budgets("user:", after=first[-1].tenant)
    assert [budget.tenant for budget in first + rest] == ["user:a", "user:b", "user:\U0001f600"]
    assert (first[0].also, first[0].warn_at, first[0].balance) == (("acme",), (80,), ledger.balance("user:a"))
    assert len(ledger.budgets()) == 6
