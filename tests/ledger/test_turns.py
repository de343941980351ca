"""How batches queue for a budget, and when a lone call need not."""

import json

import pytest
from support import sql, wait_until
from support.books import figures, spend, wait_for_lock_waiters

from holdkeeper import OverBudget


def apply_in_turn(connection, *references):
    """Reserves on acme as a client's batch does, but leaves the commit to the test."""
    calls = json.dumps([{"op": "reserve", "tenant": "acme", "amount": 1, "reference": name} for name in references])
    [(answers,)] = connection.execute("SELECT holdkeeper.apply(%s::json, 5, NULL, NULL, true)", [calls])
    return [answer["status"] for answer in answers]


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
    wait_for_lock_waiters(url)
    free_while_it_waits = """
        SELECT FROM holdkeeper.budget WHERE tenant_id = 'key' AND EXISTS (
            SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock')
        FOR UPDATE SKIP LOCKED"""
    wait_until(lambda: sql(url, free_while_it_waits), timeout=10)
    ahead.commit()
    assert isinstance(call.exception(), OverBudget) if mode == "enforce" else call.result().amount == amount
