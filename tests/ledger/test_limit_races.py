"""Races that defaults, blocks, deletion and syncs add. Most are two connections in a fixed order of steps."""

import threading
from collections import Counter
from contextlib import suppress
from datetime import timedelta
from uuid import uuid4

import pytest
from psycopg import IsolationLevel
from psycopg.errors import SerializationFailure
from support import sql, wait_until
from support.books import SqlCaller, audit_kinds, figures, problems, spend, utc, wait_for_lock_waiters
from support.limits import sync_through
from support.ways import calling

from holdkeeper import Blocked, Conflict, InvalidInput, OverBudget, UnknownTenant
from holdkeeper.testing import set_clock

LEVELS = pytest.mark.parametrize("level", list(IsolationLevel)[1:], ids=lambda level: level.name)
DELETE_IDLE = "SELECT holdkeeper.delete_idle_budgets()"
PAUSE = """
    CREATE FUNCTION public.pause() RETURNS trigger LANGUAGE plpgsql SET lock_timeout = 0
        AS $$ BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NEW; END $$;
    CREATE TRIGGER pause BEFORE INSERT ON {} EXECUTE FUNCTION public.pause()"""
PAUSE_SYNCS = PAUSE.format("holdkeeper.receipt FOR EACH ROW WHEN (NEW.op = 'sync')")
PAUSE_BEFORE_LOCKING = PAUSE.format("holdkeeper.budget WHEN (current_setting('application_name') = 'paused')")
NOON = utc("2026-05-12 12:00")


@pytest.fixture(autouse=True)
def books_add_up(url):
    yield
    assert problems(url) == []


@pytest.fixture
def race(ledger, url, connect, background):
    """Make `first` in a transaction, and commit it once `second` waits for it. Return the future of `second`."""

    def run(first, second, level=None):
        ahead, behind = connect(), connect(level)
        first(ledger.using(ahead))
        waiting = background.submit(second, ledger.using(behind))
        wait_for_lock_waiters(url)
        ahead.commit()
        waiting.exception(timeout=60)
        behind.commit()
        return waiting

    return run


def refusal_at(level, error):
    return error if level is IsolationLevel.READ_COMMITTED else (error, SerializationFailure)


def names(ledger, prefix):
    return [budget.tenant for budget in ledger.budgets(prefix)]


def sync(ledger, budgets, defaults=None, prune=False):
    return sync_through(ledger._database, budgets=budgets, defaults=defaults or {}, prune=prune, actor="operator")


@pytest.mark.parametrize("way", ["python", "function", "procedure", "transaction"])
@pytest.mark.parametrize("named_as", ["tenant", "also", "link"])
def test_two_of_eight_first_reserves_fit_the_default(ledger, url, background, way, named_as):
    ledger.set_default("user:", cap=10, warn_at=[80])
    ledger.set_default("key:", cap=None, also=["user:1"] if named_as == "link" else [])
    start = threading.Barrier(8)

    def attempt(number):
        tenant = "user:1" if named_as == "tenant" else f"key:{number}"
        with calling(url, way) as caller:
            start.wait()
            return caller.reserve(tenant, 4, f"job {number}", also=["user:1"] if named_as == "also" else [])

    assert Counter(background.map(attempt, range(8))) == {"ok": 2, "over_budget": 6}
    assert (names(ledger, "user:"), figures(ledger, "user:1")) == (["user:1"], (0, 8, 2))
    assert audit_kinds(url, "user:1").count("budget_set") == 1
    assert sql(url, "SELECT tenant, sum(refused) FROM holdkeeper.refusals GROUP BY tenant") == [("user:1", 6)]
    assert sql(url, "SELECT type FROM holdkeeper.event") == [("budget.refused",)]


@pytest.mark.parametrize(("ending", "held"), [("commit", 8), ("rollback", 4)])
def test_a_follower_that_an_open_transaction_has_made_delays_only_its_own_callers(
    ledger, url, caller, connect, background, ending, held
):
    ledger.set_default("user:", cap=10)
    maker = connect()
    ledger.using(maker).reserve("user:1", 4, ttl=60)
    waiting = background.submit(caller.reserve, "user:1", 4, ttl=60)
    wait_for_lock_waiters(url)
    for other in (ledger, SqlCaller(connect(autocommit=True))):
        assert other.reserve(f"user:{uuid4()}", 4, ttl=60).state == other.reserve("acme", 4, ttl=60).state == "held"
    assert not waiting.done()
    getattr(maker, ending)()
    assert waiting.result().state == "held"
    assert figures(ledger, "user:1") == (0, held, 10 - held)
    assert audit_kinds(url, "user:1").count("budget_set") == 1


@LEVELS
def test_the_second_of_two_first_uses_cannot_take_the_same_room(ledger, race, level):
    ledger.set_default("user:", cap=10)

    def reserve(calls):
        return calls.reserve("user:1", 8, ttl=60)

    assert isinstance(race(reserve, reserve, level).exception(), refusal_at(level, OverBudget))
    assert figures(ledger, "user:1") == (0, 8, 2)


def delete(calls):
    assert calls.delete_budget("acme")


@pytest.mark.parametrize("call", ["reserve", "grant", "link"])
@LEVELS
def test_a_call_that_waited_for_a_deletion_finds_no_budget(ledger, race, call, level):
    ledger.set_budget("key", cap=5)
    calls = {
        "reserve": lambda calls: calls.reserve("acme", 1, ttl=60),
        "grant": lambda calls: calls.grant("acme", 1, reference="r"),
        "link": lambda calls: calls.set_budget("key", also=["acme"]),
    }
    assert isinstance(race(delete, calls[call], level).exception(), refusal_at(level, UnknownTenant))
    assert names(ledger, "acme") == []
    assert not ledger.reserve("key", 1, ttl=60).also


def test_a_reserve_that_waited_for_a_deletion_makes_the_follower_again_with_its_spend(ledger, race):
    ledger.set_default("acme", cap=10, period="lifetime")
    spend(ledger, 7)
    refusal = race(delete, lambda calls: calls.reserve("acme", 4, ttl=60)).exception()
    assert (type(refusal), refusal.cap, refusal.spent) == (OverBudget, 10, 7)


def test_a_deletion_that_waited_for_a_reserve_lets_the_hold_finish(ledger, race):
    race(lambda calls: calls.reserve("acme", 30, ttl=60, reference="job"), delete).result()
    assert ledger.settle(ledger.find("acme", "job").id, 7).state == "reconciled"
    assert names(ledger, "acme") == []
    ledger.set_budget("acme", cap=10)
    assert figures(ledger) == (7, 0, 3)


@pytest.mark.parametrize("deleted", ["acme", "pot"])
def test_a_call_that_is_sent_again_after_a_deletion_is_a_replay(ledger, deleted):
    ledger.set_budget("pot", cap=100)
    calls = [
        lambda: ledger.reserve("acme", 1, ttl=None, reference="r", also=["pot"]),
        lambda: ledger.adjust("acme", 1, reference="r", also=["pot"]),
        lambda: ledger.grant("acme", 1, reference="r"),
    ]
    assert not any(call().replayed for call in calls)
    ledger.delete_budget(deleted)
    assert all(call().replayed for call in calls)


def test_a_raise_that_waited_for_a_deletion_finds_no_budget(ledger, race):
    hold = ledger.reserve("acme", 30, ttl=60)
    assert isinstance(race(delete, lambda calls: calls.resize(hold.id, 1000)).exception(), UnknownTenant)
    assert ledger.resize(hold.id, 20).amount == 20


@pytest.mark.parametrize("order", [1, -1], ids=["deletion first", "settle first"])
def test_a_late_settle_beside_a_deletion_is_recorded_and_brings_nothing_back(ledger, race, order):
    ledger.set_default("acme", cap=10)
    hold = ledger.release(ledger.reserve("acme", 30, ttl=60).id)
    race(*[delete, lambda calls: calls.settle(hold.id, 7)][::order]).result()
    assert names(ledger, "acme") == []
    assert figures(ledger) == (7, 0, 3)


def test_a_deletion_that_waited_for_a_grant_of_credit_is_refused(ledger, race):
    ledger.set_budget("wallet", prepaid=True)
    deletion = race(lambda calls: calls.grant("wallet", 5, reference="r"), lambda calls: calls.delete_budget("wallet"))
    assert isinstance(deletion.exception(), Conflict)
    assert figures(ledger, "wallet") == (0, 0, 5)


NEW_LINKS = {
    "from a budget": lambda calls: calls.set_budget("key", also=["acme"]),
    "from a new budget": lambda calls: calls.set_budget("new key", cap=5, also=["acme"]),
    "from a default": lambda calls: calls.set_default("user:", cap=5, also=["acme"]),
}


@pytest.mark.parametrize("link", NEW_LINKS)
def test_a_deletion_that_waited_for_a_new_link_is_refused(ledger, race, link):
    ledger.set_budget("key", cap=5)
    assert isinstance(race(NEW_LINKS[link], delete).exception(), Conflict)
    assert names(ledger, "acme") == ["acme"]


@pytest.mark.parametrize("call", ["delete_budget", "delete_default"])
def test_nothing_is_deleted_from_a_snapshot_that_could_miss_a_new_link(ledger, connect, call):
    with pytest.raises(InvalidInput, match="READ COMMITTED"):
        getattr(ledger.using(connect(IsolationLevel.REPEATABLE_READ)), call)("acme")


@pytest.mark.parametrize("link", list(NEW_LINKS)[1:])
@LEVELS
def test_nothing_new_is_linked_to_a_budget_that_was_deleted_meanwhile(ledger, race, link, level):
    assert isinstance(race(delete, NEW_LINKS[link], level).exception(), refusal_at(level, UnknownTenant))
    assert (names(ledger, ""), ledger.defaults()) == ([], {})


@pytest.mark.parametrize(("order", "refusal"), [(1, Conflict), (-1, UnknownTenant)], ids=["link first", "link second"])
def test_a_default_is_not_deleted_from_under_another_that_links_to_its_follower(ledger, race, order, refusal):
    ledger.set_default("team:", cap=10)
    changes = [
        lambda calls: calls.set_default("user:", cap=5, also=["team:1"]),
        lambda calls: calls.delete_default("team:"),
    ]
    with pytest.raises(refusal, match="team:1"):
        race(*changes[::order]).result()


@pytest.fixture
def idle_run(ledger):
    """`run:1` has spent 7 of 10, and is due for deletion."""
    set_clock(ledger, NOON)
    ledger.set_default("run:", cap=10, period="lifetime", delete_after="1h")
    spend(ledger, 7, "run:1")
    set_clock(ledger, NOON + timedelta(hours=2))


def test_an_idle_follower_is_spared_by_a_use_that_reached_it_first(ledger, url, connect, idle_run):
    user = connect()
    ledger.using(user).adjust("run:1", 1, reference="r")
    assert sql(url, DELETE_IDLE) == [(0,)]
    user.commit()
    assert sql(url, DELETE_IDLE) == [(0,)]
    assert names(ledger, "run:") == ["run:1"]


def test_a_use_that_waited_for_an_idle_deletion_makes_the_follower_again(
    ledger, url, caller, connect, background, idle_run
):
    daemon = connect()
    assert daemon.execute(DELETE_IDLE).fetchone() == (1,)
    waiting = background.submit(caller.reserve, "run:1", 2, ttl=60)
    wait_for_lock_waiters(url)
    daemon.commit()
    assert waiting.result().state == "held"
    assert (names(ledger, "run:"), figures(ledger, "run:1")) == (["run:1"], (7, 2, 1))
    assert audit_kinds(url, "run:1")[-3:] == ["budget_deleted", "budget_set", "hold_reserved"]


CHANGES = {
    "lowered default": (lambda ledger: ledger.set_default("user:", cap=2), OverBudget),
    "blocked default": (lambda ledger: ledger.set_default("user:", mode="blocked"), Blocked),
    "default linked to a full budget": (lambda ledger: ledger.set_default("user:", also=["full"]), OverBudget),
    "deleted default": (lambda ledger: ledger.delete_default("user:"), UnknownTenant),
    "block": (lambda ledger: ledger.set_budget("user:1", mode="blocked"), Blocked),
    "blocked team": (lambda ledger: ledger.set_budget("acme", mode="blocked"), Blocked),
    "grant taken back": (lambda ledger: ledger.grant("user:1", -8, reference="r"), OverBudget),
    "sync": (lambda ledger: sync(ledger, {}, {"user:": {"cap": "2"}}), OverBudget),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("is_used", [True, False], ids=["follower", "unused name"])
@pytest.mark.parametrize("level", list(IsolationLevel)[2:], ids=lambda level: level.name)
def test_an_old_snapshot_cannot_reserve_under_settings_that_have_gone(ledger, connect, level, is_used, change):
    ledger.set_budget("full", cap=1)
    ledger.set_default("user:", cap=10, also=["acme"])
    if is_used:
        spend(ledger, 0, "user:1")
    old, (make_change, refusal) = connect(level), CHANGES[change]
    assert ledger.using(old).balance("user:1").available == 10
    make_change(ledger)
    with pytest.raises((refusal, SerializationFailure)):
        ledger.using(old).reserve("user:1", 8, ttl=60)
    old.rollback()
    with pytest.raises(refusal):
        ledger.using(old).reserve("user:1", 8, ttl=60)


def test_a_reserve_that_waited_for_a_block_is_refused(race):
    waiting = race(
        lambda calls: calls.set_budget("acme", mode="blocked"), lambda calls: calls.reserve("acme", 1, ttl=60)
    )
    assert isinstance(waiting.exception(), Blocked)


@pytest.mark.parametrize("order", [1, -1], ids=["default first", "default second"])
@pytest.mark.parametrize("other", ["budget", "default"])
@LEVELS
def test_two_changes_at_once_cannot_close_a_cycle_through_a_default(ledger, race, level, other, order):
    ledger.set_default("user:", cap=10)
    ledger.set_default("team:", cap=10)
    changes = [
        lambda calls: calls.set_default("user:", also=["team:1"]),
        {
            "budget": lambda calls: calls.set_budget("team:1", also=["user:1"]),
            "default": lambda calls: calls.set_default("team:", also=["user:1"]),
        }[other],
    ]
    assert isinstance(race(*changes[::order], level).exception(), refusal_at(level, InvalidInput))
    assert [len(ledger.reserve(name, 1, ttl=60).also) for name in ("user:1", "team:1")] == [1, 0][::order]


@pytest.mark.parametrize("is_pruned", [False, True], ids=["changed", "pruned"])
def test_a_block_survives_a_sync_that_waited_for_it(ledger, url, connect, background, is_pruned):
    sync(ledger, {"team": {"cap": "10"}})
    operator = connect()
    ledger.using(operator).set_budget("team", mode="blocked")
    changed = {"cap": "20", "mode_unless_blocked": "observe"}
    waiting = background.submit(sync, ledger, {} if is_pruned else {"team": changed}, prune=True)
    wait_for_lock_waiters(url)
    operator.commit()
    assert waiting.result()["status"] == "ok"
    balance = ledger.balance("team")
    assert (balance.mode, balance.cap) == ("blocked", 10 if is_pruned else 20)


@pytest.fixture
def overtaken(ledger, url, connect, background):
    """Hold a set_budget of user:1 between its plan and its lock, until `meanwhile` is done. Return its balance."""

    def run(meanwhile, **settings):
        sql(url, PAUSE_BEFORE_LOCKING)
        pause, operator = connect(), connect()
        pause.execute("SELECT pg_advisory_xact_lock(1)")
        operator.execute("SET application_name = 'paused'")
        waiting = background.submit(ledger.using(operator).set_budget, "user:1", **settings)
        wait_for_lock_waiters(url)
        meanwhile()
        pause.commit()
        balance = waiting.result()
        operator.commit()
        return balance

    return run


def test_a_change_that_was_planned_under_an_old_default_does_not_bring_that_back(ledger, url, overtaken):
    def raise_and_use():
        ledger.set_default("user:", cap=20)
        ledger.adjust("user:1", 1, reference="second")

    ledger.set_default("user:", cap=10)
    ledger.adjust("user:1", 1, reference="first")
    assert overtaken(raise_and_use, mode="observe").cap == 20
    ledger.run_tick()
    recorded = """SELECT extra #>> '{budget, cap_usd}', extra #>> '{budget, mode}' FROM holdkeeper.audit
                  WHERE extra ? 'budget' AND extra ->> 'tenant_id' = 'user:1' ORDER BY seq"""
    assert sql(url, recorded) == [("10", None), ("20", None), ("20", "observe")]


@pytest.mark.parametrize("has_shorter_default", [False, True])
def test_a_change_does_not_take_a_budget_from_a_default_that_it_began_to_follow_meanwhile(
    ledger, overtaken, has_shorter_default
):
    def make_follower():
        ledger.set_default("user:", cap=10, also=["acme"])
        spend(ledger, 1, "user:1")

    if has_shorter_default:
        ledger.set_default("u", cap=50)
    assert overtaken(make_follower, cap=5).cap == 5
    spend(ledger, 1, "user:1")
    assert ledger.balance("acme").spent == 2


def test_a_follower_whose_default_is_gone_can_be_changed_under_a_shorter_one(ledger):
    ledger.set_default("u", cap=50)
    ledger.set_default("user:", cap=10)
    spend(ledger, 1, "user:1")
    ledger.delete_default("user:")
    assert ledger.set_budget("user:1", mode="observe").cap == 50


@pytest.mark.parametrize("level", list(IsolationLevel)[2:], ids=lambda level: level.name)
def test_an_old_snapshot_cannot_take_a_block_that_has_gone_for_its_own(ledger, connect, level):
    ledger.set_budget("acme", mode="blocked")
    old = connect(level)
    assert ledger.using(old).set_budget("acme", mode="blocked").mode == "blocked"
    old.commit()
    old.execute("SELECT 1")
    ledger.set_budget("acme", mode="enforce")
    with pytest.raises(SerializationFailure):
        ledger.using(old).set_budget("acme", mode="blocked")


@pytest.mark.parametrize("kind", ["budget", "default"])
def test_a_block_survives_a_sync_that_had_just_chosen_to_prune_it(ledger, url, connect, background, kind):
    """The sync is held between choosing what to prune and taking its first lock."""
    sync(ledger, {"team": {"cap": "10"}}, {"user:": {"cap": "10"}})
    sql(url, PAUSE_SYNCS)
    pause = connect()
    pause.execute("SELECT pg_advisory_xact_lock(1)")
    waiting = background.submit(sync, ledger, {}, prune=True)
    wait_for_lock_waiters(url)
    calls = ledger.using(connect(autocommit=True))
    calls.set_budget("team", mode="blocked") if kind == "budget" else calls.set_default("user:", mode="blocked")
    pause.commit()
    assert [kept["kind"] for kept in waiting.result()["kept"]] == [kind]
    assert ledger.balance("team" if kind == "budget" else "user:1").mode == "blocked"


def test_a_sync_that_waits_for_one_budget_leaves_the_others_free_and_unchanged(ledger, url, connect, background):
    sync(ledger, {name: {"cap": "10"} for name in "abc"})
    busy = connect()
    ledger.using(busy).reserve("b", 1, ttl=60)
    waiting = background.submit(sync, ledger, {name: {"cap": "2"} for name in "abc"})
    wait_for_lock_waiters(url)
    assert [ledger.reserve(name, 8, ttl=60).state for name in "ac"] == ["held", "held"]
    busy.commit()
    assert waiting.result()["status"] == "ok"
    assert [ledger.balance(name).available for name in "abc"] == [-6, 1, -6]


def test_syncs_under_traffic_apply_whole_and_lose_no_cost(postgres, ledger, url, connect, background):
    teams, stop, rounds = ["team:a", "team:B", "team:c"], threading.Event(), Counter()
    log_start = postgres.log.stat().st_size

    def sync_caps(cap):
        settings = {"cap": str(cap), "period": "lifetime"}
        answer = sync(ledger, dict.fromkeys(teams, settings), {"user:": settings | {"also": teams[:1]}})
        assert answer["status"] == "ok"

    def work(number, caller):
        spent = 0
        while not stop.is_set():
            with suppress(OverBudget):
                hold = caller.reserve(f"user:{rounds[number] % 5}", 1, ttl=60, also=[teams[number % 3]])
                spent += caller.settle(hold.id, 1).charged
            rounds[number] += 1
        return spent

    def is_enough():
        rounds["syncs"] += 1
        sync_caps(cap := 10**6 * (rounds["syncs"] % 2) + 1)
        assert sql(url, "SELECT DISTINCT cap FROM holdkeeper.budgets WHERE tenant <> 'acme'") == [(cap,)]
        return any(worker.done() for worker in workers) or min(rounds[key] for key in [*range(4), "syncs"]) > 15

    sync_caps(10**6)
    callers = [ledger, ledger, *(SqlCaller(connect(autocommit=True)) for _ in range(2))]
    workers = [background.submit(work, number, caller) for number, caller in enumerate(callers)]
    try:
        wait_until(is_enough, timeout=120)
    finally:
        stop.set()
    assert sum(worker.result() for worker in workers) == ledger.balance(teams[0]).spent > 0
    assert b"deadlock" not in postgres.log.read_bytes()[log_start:]
