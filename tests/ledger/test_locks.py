"""A single call is never in a deadlock, and is not starved, whichever way it is made."""

import threading
import time

import pytest
from psycopg import IsolationLevel
from psycopg.errors import DeadlockDetected, InvalidTransactionTermination, LockNotAvailable
from support import sql, wait_until
from support.books import SqlCaller, figures, problems, wait_for_lock_waiters
from support.ways import WAYS, InSql, calling


@pytest.fixture
def no_deadlock(postgres, url):
    """A call hides a deadlock by trying again, so this counts the ones that the server has."""
    yield
    others = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND backend_type = 'client backend'"
    wait_until(lambda: len(sql(url, others)) == 1, what="connections to close, and so report their statistics")
    assert sql(url, "SELECT deadlocks FROM pg_stat_database WHERE datname = current_database()") == [(0,)]
    assert problems(url) == []


@pytest.fixture(params=WAYS)
def single(request, no_deadlock, url):
    with calling(url, request.param) as caller:
        yield caller


@pytest.fixture
def keys(ledger):
    """Their names lie on both sides of their organisation's."""
    for key in "az":
        ledger.set_budget(key, cap=None, also=["acme"])
    return "az"


@pytest.mark.parametrize("order", [1, -1])
def test_beside_a_transaction_that_reserves_on_two_keys(single, ledger, url, connect, background, keys, order):
    first, second = keys[::order]
    transaction = connect()
    SqlCaller(transaction).reserve(first, 1, ttl=60)
    call = background.submit(single.reserve, second, 1, "single")
    wait_for_lock_waiters(url)
    SqlCaller(transaction).reserve(second, 1, ttl=60)
    transaction.commit()
    assert (call.result(), figures(ledger)) == ("ok", (0, 3, 97))


def test_when_its_budget_gains_a_link_while_it_waits(single, ledger, url, connect, background):
    ledger.set_budget("key", cap=None)
    linking, transaction = connect(), connect()
    ledger.using(linking).set_budget("key", also=["acme"])
    SqlCaller(transaction).reserve("acme", 1, ttl=60)
    call = background.submit(single.reserve, "key", 1, "single")
    wait_for_lock_waiters(url)
    linking.commit()
    behind_transaction = "SELECT FROM pg_stat_activity WHERE %s = ANY (pg_blocking_pids(pid))"
    wait_until(lambda: sql(url, behind_transaction, transaction.info.backend_pid))
    SqlCaller(transaction).reserve("key", 1, ttl=60)
    transaction.commit()
    assert (call.result(), figures(ledger)) == ("ok", (0, 3, 97))


def test_beside_a_transaction_that_heartbeats_and_then_settles(single, ledger, url, connect, background):
    hold, transaction = ledger.reserve("acme", 5, ttl=60), connect()
    SqlCaller(transaction).heartbeat(hold.id)
    call = background.submit(single.settle, hold.id, 2)
    # Python asks again and again for a hold that is locked, rather than wait in the server.
    asked = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid() AND "
    asked += "(wait_event_type = 'Lock' OR query ^@ 'CALL' AND query_start > %s)"
    [(since,)] = transaction.execute("SELECT now()")
    wait_until(lambda: sql(url, asked, since))
    SqlCaller(transaction).settle(hold.id, 2)
    transaction.commit()
    assert (call.result(), figures(ledger)) == ("replayed", (2, 0, 98))


def test_beside_a_hand_insert_with_the_same_reference(single, ledger, url, connect, background):
    gate = connect(autocommit=True)
    gate.execute("SELECT pg_advisory_lock(1)")
    # It stops after its row is in the index, and before its trigger locks the budget.
    insert = """INSERT INTO cost_ledger_hold (tenant_id, idempotency_key, estimated_usd)
                SELECT 'acme', 'same', 1 FROM generate_series(1, 2) n WHERE n = 1 OR pg_advisory_lock(1) IS NULL"""
    inserting = background.submit(sql, url, insert)
    wait_for_lock_waiters(url)
    call = background.submit(single.reserve, "acme", 1, "same")
    wait_for_lock_waiters(url, 2)
    gate.close()
    assert inserting.exception() is None
    assert call.result() in ("replayed", "conflict")
    assert figures(ledger) == (0, 1, 99)


@pytest.mark.parametrize("way", ["python", "using"])
def test_set_budget_beside_a_transaction_that_links_and_then_reserves(
    no_deadlock, ledger, url, connect, background, way
):
    for key in ("one", "two"):
        ledger.set_budget(key, cap=None)
    transaction = connect()
    ledger.using(transaction).set_budget("one", also=["acme"])
    caller = ledger if way == "python" else ledger.using(connect(autocommit=True))
    call = background.submit(caller.set_budget, "two", also=["acme"])
    wait_for_lock_waiters(url)
    ledger.using(transaction).reserve("two", 1, ttl=60)
    transaction.commit()
    call.result()
    assert list(ledger.reserve("two", 1, ttl=60).also) == ["acme"]


@pytest.mark.parametrize("seconds", [0.01, 0.15])
@pytest.mark.parametrize("way", WAYS)
def test_a_call_is_not_starved_by_two_budgets_that_are_each_kept_busy(ledger, url, connect, background, way, seconds):
    ledger.set_budget("other", cap=100)
    stop, turns = threading.Event(), []

    def keep_busy(tenant, connection):
        while not stop.is_set():
            connection.execute("SELECT FROM holdkeeper.budget WHERE tenant_id = %s FOR UPDATE", [tenant])
            turns.append(tenant)
            time.sleep(seconds)
            connection.commit()

    hogs = [background.submit(keep_busy, tenant, connect()) for tenant in ("acme", "other") * 2]
    wait_until(lambda: len(set(turns)) == 2)
    with calling(url, way) as caller:
        try:
            assert background.submit(caller.reserve, "acme", 1, "both", ["other"]).result(timeout=40) == "ok"
        finally:
            stop.set()
    assert [hog.exception() for hog in hogs] == [None] * 4


@pytest.mark.parametrize("taken", ["links", "new budget", "advisory lock"])
def test_two_transactions_that_wait_for_each_other_are_told_so(ledger, url, connect, background, taken):
    for key in ("one", "two"):
        ledger.set_budget(key, cap=None)
    first, second = connect(), connect()
    take = {
        "links": lambda on: ledger.using(on).set_budget("one" if on is first else "two", also=["acme"]),
        "new budget": lambda on: ledger.using(on).set_budget("new", cap=1),
        "advisory lock": lambda on: on.execute("SELECT pg_advisory_xact_lock(1)"),
    }[taken]

    def finish(connection, step):
        try:
            step(connection)
        finally:
            connection.rollback()

    def reserve(on):
        ledger.using(on).reserve("acme", 1, ttl=60)

    # So that it is always the first that finds the deadlock.
    first.execute("SET deadlock_timeout = '200 ms'")
    second.execute("SET deadlock_timeout = '1 min'")
    take(first)
    reserve(second)
    steps = [background.submit(finish, second, take)]
    wait_for_lock_waiters(url)
    steps.append(background.submit(finish, first, reserve))
    [error] = filter(None, [step.exception(timeout=30) for step in steps])
    assert isinstance(error, DeadlockDetected)


@pytest.mark.parametrize("lock", ["SELECT FROM holdkeeper.budget FOR UPDATE", "LOCK holdkeeper.installation"])
def test_a_call_keeps_to_its_callers_lock_timeout(ledger, connect, lock):
    connect().execute(lock)
    with pytest.raises(LockNotAvailable):
        InSql(connect(autocommit=True, options="-c lock_timeout=50"), "procedure").reserve("acme", 1, "r")


@pytest.mark.parametrize("level", ["repeatable\\ read", "serializable"])
def test_a_procedure_that_waited_succeeds_at_any_default_isolation(ledger, url, connect, background, level):
    first = connect(IsolationLevel.READ_COMMITTED)
    SqlCaller(first).reserve("acme", 1, ttl=60)
    caller = InSql(connect(autocommit=True, options=f"-c default_transaction_isolation={level}"), "procedure")
    call = background.submit(caller.reserve, "acme", 1, "r")
    wait_for_lock_waiters(url)
    first.commit()
    assert call.result() == "ok"


def test_a_procedure_in_a_transaction_fails_and_holds_nothing(ledger, connect):
    with pytest.raises(InvalidTransactionTermination):
        InSql(connect(), "procedure").reserve("acme", 1, "r")
    assert figures(ledger) == (0, 0, 100)


def test_each_procedure_makes_its_call(ledger, url):
    def call(text, *arguments):
        return sql(url, f"CALL holdkeeper.commit_{text}", *arguments)[0][0]

    one, two = (call("reserve('acme', 5, '1 min', %s, metadata => '{\"a\": 1}')", name) for name in "12")
    assert (one["amount"], one["metadata"], one["ttl_seconds"]) == ("5", {"a": 1}, 60)
    assert call("heartbeat(%s)", one["hold_id"])["expires_at"] > one["expires_at"]
    assert call("progress(%s, 1)", one["hold_id"])["charged"] == "1"
    assert call("resize(%s, 7)", one["hold_id"])["amount"] == "7"
    assert call("settle(%s, 2)", one["hold_id"])["state"] == "reconciled"
    assert call("release(%s, 'unused')", two["hold_id"])["state"] == "refunded"
    assert figures(ledger) == (2, 0, 98)
