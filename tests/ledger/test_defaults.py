"""Defaults by prefix, their followers, and deleting budgets."""

import secrets
import threading
from collections import Counter
from datetime import timedelta

import pytest
from psycopg import IsolationLevel
from psycopg.errors import SerializationFailure
from support import sql, wait_until
from support.books import SqlCaller, figures, problems, spend, utc
from support.limits import sync

from holdkeeper import Blocked, Conflict, InvalidInput, Ledger, OverBudget, UnknownTenant
from holdkeeper.testing import set_clock

START = utc("2026-05-01 12:00")


@pytest.fixture(autouse=True)
def users(ledger, url):
    set_clock(ledger, START)
    ledger.set_default("user:", cap=10, also=["acme"])
    yield
    assert problems(url) == []


def caps(ledger, prefix="user:"):
    return {budget.tenant: budget.balance.cap for budget in ledger.budgets(prefix)}


def delete_idle(url):
    return sql(url, "SELECT holdkeeper.delete_idle_budgets()")[0][0]


def test_a_first_use_takes_the_longest_matching_prefix_as_tenant_or_in_also(ledger, caller):
    ledger.set_default("user:admin:", cap=30)
    caller.reserve("user:1", 2, ttl=60, also=["user:admin:1"])
    ledger.adjust("user:2", 1)
    ledger.grant("user:3", 5)
    assert caps(ledger) == {"user:1": 10, "user:2": 10, "user:3": 15, "user:admin:1": 30}
    assert figures(ledger) == (1, 2, 97)
    assert [budget.default for budget in ledger.budgets()] == [None, "user:", "user:", "user:", "user:admin:"]


def test_a_name_that_no_default_matches_is_unknown_and_named(ledger):
    with pytest.raises(UnknownTenant) as unknown:
        ledger.reserve("user:1", 1, ttl=60, also=["USER:2"])
    assert unknown.value.tenant == "USER:2"


def test_the_balance_of_an_unused_name_shows_the_default_and_creates_nothing(ledger, url):
    assert figures(ledger, "user:1") == (0, 0, 10)
    assert sql(url, "SELECT tenant_id FROM holdkeeper.budget") == [("acme",)]


@pytest.mark.parametrize("way", ["python", "sql"])
def test_of_eight_first_reserves_at_once_two_fit(ledger, url, connect, background, way):
    start = threading.Barrier(8)

    def attempt(_):
        with Ledger(url, timeout=60) as own:
            caller = own if way == "python" else SqlCaller(connect(autocommit=True))
            own.balance("acme")
            start.wait()
            try:
                return caller.reserve("user:1", 4, ttl=60).state
            except OverBudget:
                return "refused"

    assert Counter(background.map(attempt, range(8))) == {"held": 2, "refused": 6}
    assert caps(ledger) == {"user:1": 10}
    assert sql(url, "SELECT count(*) FROM holdkeeper.records WHERE tenant = 'user:1' AND kind = 'budget_set'") == [(1,)]


def test_followers_take_a_change_at_once_but_for_the_fields_set_on_them(ledger):
    spend(ledger, 10, "user:plain")
    ledger.set_budget("user:small", cap=1)
    ledger.set_budget("user:blocked", mode="blocked")
    ledger.set_default("user:", cap=30)
    assert caps(ledger) == {"user:blocked": 30, "user:plain": 30, "user:small": 1}
    ledger.reserve("user:plain", 20, ttl=60)
    with pytest.raises(OverBudget):
        ledger.reserve("user:small", 2, ttl=60)
    with pytest.raises(Blocked):
        ledger.reserve("user:blocked", 1, ttl=60)
    assert ledger.set_budget("user:small", unset=["caps"]).cap == 30


def test_a_default_changes_only_the_named_fields_and_reads_back_as_it_is_set(ledger):
    ledger.set_default("user:", mode="observe", delete_after="7d")
    settings = {"caps": {"month": "10"}, "also": ["acme"], "mode": "observe", "delete_after": 7 * 86_400}
    assert ledger.defaults() == {"user:": settings}
    ledger.set_default("copy:", **settings)
    assert ledger.defaults()["copy:"] == settings


def test_followers_take_new_links_and_open_holds_keep_their_own(ledger):
    ledger.set_budget("other", cap=100)
    hold = ledger.reserve("user:1", 2, ttl=60)
    ledger.set_default("user:", also=["other"])
    spend(ledger, 3, "user:1")
    ledger.settle(hold.id, 1)
    assert (figures(ledger), figures(ledger, "other")) == ((1, 0, 99), (3, 0, 97))


def test_a_budget_that_was_there_before_the_default_does_not_follow_it(ledger):
    ledger.set_budget("team:1", cap=5)
    ledger.set_default("team:", cap=50, mode="blocked", also=["acme"])
    assert spend(ledger, 1, "team:1").also == ()


def test_an_old_snapshot_cannot_give_a_name_the_default_that_a_longer_one_has_replaced(ledger, connect):
    connection = connect(IsolationLevel.REPEATABLE_READ)
    connection.execute("SELECT FROM holdkeeper.budgets")
    ledger.set_default("user:guest:", cap=1, mode="blocked")
    with pytest.raises(SerializationFailure):
        SqlCaller(connection).reserve("user:guest:1", 1, ttl=60)


def test_an_old_snapshot_cannot_reserve_under_a_default_that_has_changed(ledger, connect):
    spend(ledger, 1, "user:1")
    connection = connect(IsolationLevel.REPEATABLE_READ)
    connection.execute("SELECT FROM holdkeeper.budgets")
    ledger.set_default("user:", mode="blocked")
    with pytest.raises(SerializationFailure):
        SqlCaller(connection).reserve("user:1", 1, ttl=60)


@pytest.mark.parametrize(
    ("prefix", "settings", "error", "named"),
    [
        ("new:", {"mode": "observe"}, InvalidInput, "needs a cap"),
        ("new:", {"cap": 1, "also": ["nobody"]}, UnknownTenant, "nobody"),
        ("new:", {"cap": 1, "also": ["new:all"]}, InvalidInput, "cycle"),
        ("user:", {"delete_after": "soon"}, InvalidInput, "not a duration"),
        ("user:", {"delete_after": 0}, InvalidInput, "delete_after"),
        ("user:", {"prepaid": True}, InvalidInput, "prepaid"),
        ("x" * 256, {"cap": 1}, InvalidInput, "255"),
    ],
)
def test_a_bad_default_is_refused_whole(ledger, prefix, settings, error, named):
    before = ledger.defaults()
    with pytest.raises(error, match=named):
        ledger.set_default(prefix, **settings)
    assert ledger.defaults() == before


def test_with_its_default_deleted_a_follower_without_caps_is_unknown_and_its_holds_finish(ledger):
    hold = ledger.reserve("user:plain", 4, ttl=60)
    ledger.set_budget("user:own", cap=3)
    ledger.set_budget("user:blocked", mode="blocked")
    assert (ledger.delete_default("user:"), ledger.delete_default("user:")) == (True, False)
    assert caps(ledger) == {"user:own": 3}
    with pytest.raises(UnknownTenant):
        ledger.reserve("user:plain", 1, ttl=60)
    ledger.settle(hold.id, 2)
    assert spend(ledger, 1, "user:own").also == ()
    assert figures(ledger) == (2, 0, 98)

    ledger.set_default("user:", cap=10)
    assert (figures(ledger, "user:plain"), ledger.balance("user:blocked").mode) == ((2, 0, 8), "blocked")


def test_credit_outlives_the_default_that_made_its_budget_prepaid(ledger):
    ledger.set_default("wallet:", prepaid=True)
    ledger.grant("wallet:1", 5)
    ledger.delete_default("wallet:")
    spend(ledger, 2, "wallet:1")
    assert figures(ledger, "wallet:1") == (2, 0, 3)


def test_a_deleted_budgets_holds_finish_and_one_made_again_has_its_spend(ledger):
    ledger.set_budget("key", cap=10, mode="observe", label="Old")
    spend(ledger, 3, "key")
    hold = ledger.reserve("key", 4, ttl=60)
    assert (ledger.delete_budget("key"), ledger.delete_budget("key")) == (True, False)
    with pytest.raises(UnknownTenant):
        ledger.reserve("key", 1, ttl=60)
    ledger.settle(hold.id, 2)
    assert ledger.budgets("key") == []
    again = ledger.set_budget("key", cap=6)
    assert (again.spent, again.available, again.mode, ledger.budgets("key")[0].label) == (5, 1, "enforce", None)


def test_a_budget_cannot_be_deleted_while_others_count_against_it_or_it_has_credit(ledger):
    with pytest.raises(Conflict, match='default "user:" counts against it'):
        ledger.delete_budget("acme")
    ledger.set_budget("wallet", prepaid=True)
    ledger.set_budget("key", cap=1, also=["wallet"])
    ledger.grant("wallet", 5)
    with pytest.raises(Conflict, match='budget "key" counts against it'):
        ledger.delete_budget("wallet")
    ledger.delete_budget("key")
    with pytest.raises(Conflict, match="has credit"):
        ledger.delete_budget("wallet")
    ledger.grant("wallet", -5)
    assert ledger.delete_budget("wallet")


def test_only_followers_that_are_idle_and_have_nothing_set_on_them_are_deleted(ledger, url):
    ledger.set_default("run:", cap=2, period="lifetime", delete_after="7d")
    for name in ("run:idle", "run:labelled", "run:parent", "run:used", "user:1"):
        spend(ledger, 2, name)
    ledger.reserve("run:open", 1, ttl=None)
    ledger.set_budget("run:labelled", label="Keep")
    ledger.set_budget("key", cap=1, also=["run:parent"])
    set_clock(ledger, START + timedelta(days=6))
    ledger.adjust("run:used", 1)
    assert delete_idle(url) == 0
    set_clock(ledger, START + timedelta(days=7))
    assert (delete_idle(url), delete_idle(url)) == (1, 0)
    assert list(caps(ledger, "run:")) == ["run:labelled", "run:open", "run:parent", "run:used"]
    with pytest.raises(OverBudget):  # its deletion gave it no second allowance
        ledger.reserve("run:idle", 1, ttl=60)


def test_a_follower_deleted_after_its_default_changed_zone_dates_a_late_cost_as_its_records_do(ledger, url):
    hold = ledger.reserve("user:1", 1, ttl=60)
    ledger.set_default("user:", timezone="Pacific/Auckland")
    ledger.delete_budget("user:1")
    ledger.settle(hold.id, 1)
    assert problems(url) == []


def test_a_budget_that_is_not_to_be_prepaid_needs_a_cap_under_a_prepaid_default(ledger):
    ledger.set_default("wallet:", prepaid=True)
    with pytest.raises(InvalidInput, match="needs a cap"):
        ledger.set_budget("wallet:1", prepaid=False)
    assert ledger.set_budget("wallet:1", prepaid=False, cap=5).available == 5


def test_a_name_that_is_far_too_long_is_refused_as_any_bad_name_is(ledger):
    name = secrets.token_hex(4000)
    with pytest.raises(InvalidInput, match="1 to 255 characters"):
        ledger.set_budget(name, cap=1)
    assert not ledger.delete_budget(name)


def test_an_empty_set_of_caps_is_not_taken_for_no_limit(url):
    assert sync(url, budgets={"acme": {"caps": {}}})["status"] == "invalid_input"


def test_a_dry_run_names_the_credit_that_would_stop_a_prune(ledger, url):
    sync(url, budgets={"wallet": {"prepaid": True}})
    ledger.grant("wallet", 5)
    preview = sync(url, prune=True, dry_run=True)
    assert preview["status"] == "conflict"
    assert preview == sync(url, prune=True)


def test_a_hold_inserted_by_hand_for_a_name_with_no_budget_can_be_raised(ledger, url):
    [(hold_id,)] = sql(url, "INSERT INTO cost_ledger_hold (tenant_id, estimated_usd) VALUES ('guest', 1) RETURNING id")
    assert ledger.resize(hold_id, 2).amount == 2


def test_a_default_cannot_be_deleted_while_a_budget_counts_against_one_of_its_followers(ledger):
    ledger.set_budget("key", cap=1, also=["user:1"])
    ledger.set_budget("user:2", also=["user:3"])  # which is unknown again too
    with pytest.raises(Conflict, match='budget "key" counts against budget "user:1"'):
        ledger.delete_default("user:")
    ledger.set_budget("user:1", cap=5)
    assert ledger.delete_default("user:")


def test_a_capped_budget_does_not_turn_prepaid_by_following_a_default(ledger):
    ledger.set_budget("wallet:1", cap=5)
    ledger.set_default("wallet:", prepaid=True)
    with pytest.raises(InvalidInput, match="needs a cap"):
        ledger.set_budget("wallet:1", unset=["caps"])


def test_no_call_takes_its_turns_out_of_order_after_a_default_gains_a_link(ledger, url, connect, background):
    ledger.set_default("late:", cap=50)
    [(name,)] = sql(
        url,
        """SELECT 'late:' || n FROM generate_series(1, 999) n
           WHERE holdkeeper.queue_of('late:' || n) > holdkeeper.queue_of('acme') LIMIT 1""",
    )
    spend(ledger, 1, name)
    ledger.set_default("late:", also=["acme"])
    turn = "SELECT FROM holdkeeper.turn WHERE queue = holdkeeper.queue_of(%s) FOR UPDATE SKIP LOCKED"
    with connect() as earlier:
        earlier.execute(turn, [name])
        waiting = background.submit(ledger.reserve, name, 1, ttl=60)
        wait_until(lambda: not sql(url, turn, "acme"))
    assert waiting.result().also == ("acme",)


def test_settings_that_are_sent_again_after_their_default_has_gone_are_no_refusal(ledger, url):
    block = """SELECT holdkeeper.configure(
        '{"op": "set_budget", "tenant": "user:1", "settings": {"mode": "blocked"}, "reference": "lost"}', 0, NULL)"""
    sql(url, block)
    ledger.delete_default("user:")
    [(answer,)] = sql(url, block)
    assert (answer["status"], answer["balance"]["available"]) == ("ok", "0")
