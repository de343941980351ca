"""How credit meets warnings, defaults and deletion."""

import pytest
from support import sql
from support.books import figures, problems, spend
from support.credit import DAY, START, available_at, catch_up, day, parts
from support.limits import events, sync

from holdkeeper import Conflict, OverBudget
from holdkeeper.testing import set_clock

pytestmark = pytest.mark.usefixtures("acct")


def delete_idle(url):
    return sql(url, "SELECT holdkeeper.delete_idle_budgets()")[0][0]


def test_each_fall_below_warn_below_is_one_event_dated_when_it_was_due(ledger, url):
    ledger.set_budget("acct", warn_below=20)
    ledger.grant("acct", 50, expires=14 * DAY)
    ledger.grant("acct", 5)
    ledger.set_allowance("acct", 100, start=day(20))
    set_clock(ledger, day(100))
    ledger.set_allowance("acct", None)
    set_clock(ledger, day(200))
    assert (catch_up(url), catch_up(url)) == (1, 0)
    assert events(url, "credit") == [("credit.low", "acct", "5")] * 2
    assert sql(url, "SELECT at FROM holdkeeper.event ORDER BY seq") == [(day(14),), (day(110),)]


def test_credit_is_low_only_once_a_hold_lets_go_of_what_it_kept(ledger, url):
    ledger.set_budget("acct", warn_below=20)
    ledger.grant("acct", 50, reference="trial")
    earlier, hold = spend(ledger, 25, "acct"), ledger.reserve("acct", 25, ttl=None)
    ledger.end_grant("acct", "trial")
    assert events(url) == []
    ledger.release(hold.id)
    ledger.refund(earlier.id)  # it expires at once, so it arms nothing
    assert events(url, "credit") == [("credit.low", "acct", "0")]


def test_warn_at_is_a_share_of_the_credit_that_has_not_expired(ledger, url):
    ledger.set_budget("acct", warn_at=[80])
    ledger.grant("acct", 10, priority=1)
    ledger.grant("acct", 90, expires=DAY)
    spend(ledger, 9, "acct")
    set_clock(ledger, day(1))
    catch_up(url)
    assert events(url, "cap", "spent") == [("budget.warning", "acct", "10", "9")]


def test_a_refusal_names_the_renewal_and_is_an_event_again_after_it(ledger, url):
    ledger.set_budget("acct", warn_below=1)
    ledger.set_allowance("acct", 10, every="day")
    for number in (0, 0, 1):
        set_clock(ledger, day(number))
        with pytest.raises(OverBudget) as refusal:
            ledger.reserve("acct", 11, ttl=60)
        assert refusal.value.resets_at == ledger.budgets("acct")[0].balance.resets_at == day(number + 1)
    assert events(url) == [("budget.refused", "acct")] * 2


def test_a_budget_with_an_allowance_or_kept_credit_cannot_be_deleted(ledger):
    ledger.set_allowance("acct", 10, every="day")
    hold = ledger.reserve("acct", 10, ttl=None)
    with pytest.raises(Conflict, match="has an allowance"):
        ledger.delete_budget("acct")
    ledger.set_allowance("acct", None)
    set_clock(ledger, day(1))
    ledger.adjust("acct", 30)
    with pytest.raises(Conflict, match="open holds have reserved"):
        ledger.delete_budget("acct")
    ledger.release(hold.id)
    assert ledger.delete_budget("acct")


def test_a_budget_made_again_has_its_grants_and_what_happened_while_it_was_deleted(ledger, url):
    ledger.grant("acct", 50, reference="trial", expires=DAY)
    ledger.grant("acct", 20, reference="pack", priority=1)
    hold = spend(ledger, 30, "acct")
    set_clock(ledger, day(2))
    assert ledger.delete_budget("acct")
    assert parts(ledger) == {"trial": (10, 40, 0, 0), "pack": (20, 0, 0, 0)}
    ledger.refund(hold.id, 15)
    assert ledger.set_budget("acct", cap=7, period="day").available == 7
    ledger.delete_budget("acct")
    set_clock(ledger, day(9))
    assert (catch_up(url), ledger.set_budget("acct", prepaid=True).available) == (0, 5)
    assert parts(ledger) == {"trial": (0, 50, 0, 0), "pack": (15, 0, 0, 5)}


def test_a_deleted_budgets_stopped_allowance_leaves_the_daemon_nothing(ledger, url):
    ledger.set_allowance("acct", 10, every="day")
    spend(ledger, 10, "acct")
    ledger.set_allowance("acct", None)
    ledger.delete_budget("acct")
    set_clock(ledger, day(2))
    assert catch_up(url) == 0


def test_check_passes_a_budget_made_again_with_a_shorter_allowance(ledger, url):
    ledger.set_allowance("acct", 10, every="year", rollover=10)
    set_clock(ledger, day(365))
    hold = spend(ledger, 20, "acct")
    ledger.set_allowance("acct", None)
    ledger.delete_budget("acct")
    ledger.set_budget("acct", prepaid=True)
    ledger.set_allowance("acct", 1, every="month")
    assert problems(url) == []
    ledger.refund(hold.id)
    assert (ledger.balance("acct").available, problems(url)) == (21, [])


def test_a_follower_is_deleted_when_idle_only_once_its_credit_has_gone(ledger, url):
    ledger.set_default("user:", prepaid=True, delete_after=DAY)
    ledger.grant("user:trial", 50, reference="trial", expires=14 * DAY)
    ledger.set_allowance("user:plan", 10, start=day(100))
    set_clock(ledger, day(13))
    assert delete_idle(url) == 0
    set_clock(ledger, day(14))
    assert (catch_up(url), delete_idle(url)) == (1, 1)
    assert [budget.tenant for budget in ledger.budgets("user:")] == ["user:plan"]
    assert ledger.grant("user:trial", 50, reference="trial", expires=14 * DAY).replayed  # no second trial
    assert figures(ledger, "user:trial") == (0, 0, 0)


def test_being_idle_gets_a_cancelled_plan_no_second_grant_in_its_month(ledger, url):
    ledger.set_default("user:", prepaid=True, delete_after=DAY)
    ledger.set_allowance("user:1", 10)
    spend(ledger, 10, "user:1")
    ledger.set_allowance("user:1", None)
    set_clock(ledger, day(5))
    delete_idle(url)
    assert ledger.set_allowance("user:1", 10).available == 0
    ledger.set_allowance("user:1", None)
    set_clock(ledger, day(31))
    assert delete_idle(url) == 1


def test_an_allowance_outlives_its_default_and_a_default_redates_no_renewal(ledger):
    ledger.set_default("user:", prepaid=True)
    ledger.set_allowance("user:1", 10, every="day", rollover=100)
    assert available_at(ledger, day(3), "user:1") == 40
    ledger.set_default("user:", timezone="America/Los_Angeles")
    assert available_at(ledger, day(3), "user:1") == 40
    ledger.delete_default("user:")
    assert available_at(ledger, day(4), "user:1") == 50


def test_a_large_sync_leaves_what_is_due_to_the_next_call(ledger, url):
    ledger.grant("acct", 50, reference="trial", expires=DAY)
    spend(ledger, 30, "acct")
    set_clock(ledger, day(5))
    sync(url, budgets={"acct": {"timezone": "Pacific/Kiritimati"}} | {f"key:{n}": {"cap": 1} for n in range(200)})
    assert catch_up(url) == 1
    assert sql(url, "SELECT kind, amount, day - %s FROM holdkeeper.credit_move ORDER BY id", START.date()) == [
        ("granted", 50, 0),
        ("used", 30, 0),
        ("expired", 20, 1),
    ]
