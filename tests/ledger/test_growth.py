"""A call's work does not grow with the ledger's past. Work is counted in rows and buffers, never in time."""

from uuid import uuid4

import pytest
from support import sql, wait_until
from support.books import SqlCaller, apply, figures, spend

from holdkeeper.testing import set_clock

ROWS_READ = """SELECT sum(pg_stat_get_xact_tuples_returned(oid) + pg_stat_get_xact_tuples_fetched(oid)) FROM pg_class
               WHERE relnamespace IN ('holdkeeper'::regnamespace, 'public'::regnamespace)"""
BUFFERS_READ = """SELECT sum(pg_stat_get_xact_blocks_fetched(oid)) FROM pg_class
                  WHERE relnamespace IN ('holdkeeper'::regnamespace, 'public'::regnamespace)"""


def read_by_a_reserve_and_a_settle(connection, counter):
    """The least of several, since the first after a pause also clears dead rows away."""
    caller, counts = SqlCaller(connection), []
    for _ in range(3):
        with connection.transaction():
            [(before,)] = connection.execute(counter)
            caller.settle(caller.reserve("acme", 1, ttl=60).id, 0.5)
            counts.append(int(connection.execute(counter).fetchone()[0] - before))
    return min(counts)


def open_and_close(connection, count, batch):
    for _ in range(count // batch):
        reserve = {"op": "reserve", "tenant": "acme", "amount": 1, "ttl_seconds": 600}
        ids = [uuid4() for _ in range(batch)]
        apply(connection, [reserve | {"hold_id": id, "reference": id} for id in ids])
        apply(connection, [{"op": "settle", "hold_id": id, "amount": "0.25"} for id in ids])


@pytest.mark.parametrize("holds_at_first", [0, 1, 20])
def test_reserve_and_settle_read_no_more_rows_as_closed_holds_and_budgets_pile_up(ledger, url, connect, holds_at_first):
    ledger.set_budget("acme", cap=None, period="lifetime")
    for _ in range(holds_at_first):
        spend(ledger, 1)
    sql(url, "VACUUM ANALYZE")  # so that the connection keeps plans made for tables known to be small
    connection = connect(autocommit=True)
    at_first = read_by_a_reserve_and_a_settle(connection, ROWS_READ)
    open_and_close(connection, 1000, 100)
    sql(url, "INSERT INTO holdkeeper.budget (tenant_id) SELECT generate_series(1, 200)")
    later = read_by_a_reserve_and_a_settle(connection, ROWS_READ)
    sql(url, "ANALYZE")
    analyzed = read_by_a_reserve_and_a_settle(connection, ROWS_READ)
    # The very first charge has no rows for its day and its quarter to find, which saves an index entry and a row each.
    assert 0 < max(later, analyzed) <= at_first + 4 < 40


def test_an_old_snapshot_slows_calls_until_a_vacuum_and_breaks_nothing(ledger, url, connect):
    ledger.set_budget("acme", cap=10**6, period="lifetime")
    connection, snapshot = connect(autocommit=True), connect()
    open_and_close(connection, 1000, 100)
    usual = read_by_a_reserve_and_a_settle(connection, BUFFERS_READ)
    spent = ledger.balance("acme").spent
    snapshot.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
    snapshot.execute("SELECT FROM holdkeeper.budget")

    open_and_close(connection, 60_000, 100)
    lapsing = [SqlCaller(connection).reserve("acme", 1, ttl=1) for _ in range(100)]
    assert figures(ledger)[:2] == (spent + 15_000, 100)
    set_clock(ledger, lapsing[-1].expires_at + (lapsing[-1].expires_at - lapsing[-1].held_at))
    expired = ledger.run_tick().expired_hold_ids + ledger.run_tick().expired_hold_ids
    assert sorted(expired) == sorted(hold.id for hold in lapsing)
    assert figures(ledger) == (spent + 15_000, 0, 10**6 - spent - 15_000)
    assert read_by_a_reserve_and_a_settle(connection, BUFFERS_READ) > 1.5 * usual

    snapshot.rollback()

    def is_back_to_usual():
        sql(url, "VACUUM holdkeeper.budget, holdkeeper.daily_total, holdkeeper.quarter_total")
        # The margin is for indexes that have grown a level.
        return read_by_a_reserve_and_a_settle(connection, BUFFERS_READ) < 1.5 * usual

    wait_until(is_back_to_usual)
