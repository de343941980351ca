"""How batches queue for a budget, and when a lone call need not."""

import json

import pytest
from support import sql, wait_until
from support.books import SqlCaller, figures, spend
from support.ways import WAYS, calling

from holdkeeper import OverBudget


def apply_in_turn(connection, *references):
    """Reserves on acme as a client's batch does, but leaves the commit to the test."""
    calls = json.dumps([{"op": "reserve", "tenant": "acme", "amount": 1, "reference": name} for name in references])
    [(answers,)] = connection.execute("SELECT holdkeeper.apply(%s::json, 5, NULL, NULL, true)", [calls])
    return [answer["status"] for answer in answers]


def is_free_while_a_call_waits(url, table, tenant):
    waiting = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
    query = f"SELECT FROM holdkeeper.{table} WHERE tenant_id = %s AND EXISTS ({waiting}) FOR UPDATE SKIP LOCKED"
    return sql(url, query, tenant)


@pytest.fixture
def stop_queues(connect):
    """Stands at the front of every queue, until the connection that it returns commits."""

    def stop():
        connection = connect()
        connection.execute("SELECT FROM holdkeeper.turn FOR UPDATE")
        return connection

    return stop


def test_a_lone_call_skips_an_empty_queue(ledger, stop_queues):
    stop_queues()
    spend(ledger, 3)
    assert figures(ledger) == (3, 0, 97)


@pytest.mark.parametrize("first", ["a", "ab"], ids=["behind a lone call", "behind a batch"])
def test_a_lone_call_waits_in_the_queue_and_not_for_the_budget(ledger, url, connect, background, first):
    ahead = connect()
    assert set(apply_in_turn(ahead, *first)) == {"ok"}
    call = background.submit(ledger.reserve, "acme", 1, ttl=60)
    # Only those who queue ask for this lock. One that had been told `busy` would wait without it.
    queued = """SELECT FROM pg_locks JOIN pg_stat_activity USING (pid)
                WHERE datname = current_database() AND wait_event_type = 'Lock'
                  AND locktype = 'advisory' AND mode = 'ShareLock'"""
    wait_until(lambda: sql(url, queued))
    ahead.commit()
    assert call.result().state == "held"


def test_a_lone_call_that_has_its_budget_does_not_then_join_the_queue(ledger, connect, stop_queues):
    connection = connect(autocommit=True)
    assert apply_in_turn(connection, "same") == ["ok"]
    stop_queues()
    assert apply_in_turn(connection, "same") == ["replayed"]


@pytest.mark.parametrize(("mode", "amount"), [("observe", 20), ("enforce", 200)])
def test_a_reserve_over_its_keys_cap_queues_with_the_key_unlocked(ledger, url, background, stop_queues, mode, amount):
    """The key does not refuse it: it only observes, or its organisation has even less."""
    ledger.set_budget("key", cap=amount - 1, mode=mode, also=["acme"])
    ahead = stop_queues()
    call = background.submit(ledger.reserve, "key", amount, ttl=60)
    wait_until(lambda: is_free_while_a_call_waits(url, "budget", "key"))
    ahead.commit()
    assert isinstance(call.exception(), OverBudget) if mode == "enforce" else call.result().amount == amount


@pytest.mark.parametrize("way", WAYS)
def test_a_settle_that_waits_for_a_locked_budget_leaves_its_hold_free(ledger, url, connect, background, way):
    """Or its lease could not be renewed meanwhile."""
    hold, transaction = ledger.reserve("acme", 5, ttl=60), connect()
    SqlCaller(transaction).reserve("acme", 1, ttl=60)
    with calling(url, way) as caller:
        call = background.submit(caller.settle, hold.id, 2)
        wait_until(lambda: is_free_while_a_call_waits(url, "hold", "acme"))
        assert ledger.heartbeat(hold.id).expires_at > hold.expires_at
        transaction.commit()
        assert call.result() == "ok"
