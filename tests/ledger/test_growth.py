"""A call's work does not grow with the ledger's past. Work is counted in rows and buffers, never in time."""

from uuid import uuid4

import pytest
from support import sql, wait_until
from support.books import SqlCaller, apply, figures, spend
from support.credit import add_grants

from holdkeeper import Conflict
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


def read_by_a_life_of_credit(ledger, connection):
    """Rows read by a grant, its end under an open hold, and that hold's settle and refund."""
    calls, counts = ledger.using(connection), []
    for _ in range(3):
        with connection.transaction():
            [(before,)] = connection.execute(ROWS_READ)
            reference = uuid4().hex
            calls.grant("acme", 10, reference=reference, priority=1)
            hold = calls.reserve("acme", 5, ttl=60)
            calls.end_grant("acme", reference)
            calls.refund(calls.settle(hold.id, 2).id)
            calls.grant("acme", 10, reference=reference, priority=1)
            counts.append(int(connection.execute(ROWS_READ).fetchone()[0] - before))
    return min(counts)


def test_credit_reads_no_spent_grants_or_others_holds_and_plain_calls_read_no_grants(ledger, url, connect):
    ledger.delete_budget("acme")
    ledger.set_budget("acme", prepaid=True)
    ledger.set_budget("other", prepaid=True)
    ledger.grant("acme", 10**6, priority=99)
    spend(ledger, 1)
    sql(url, "VACUUM ANALYZE")  # so that the connection keeps plans made for tables known to be small
    connection = connect(autocommit=True)
    plain, life = read_by_a_reserve_and_a_settle(connection, ROWS_READ), read_by_a_life_of_credit(ledger, connection)

    add_grants(url, "acme", 10_000, are_spent=True)
    sql(url, "INSERT INTO cost_ledger_hold (tenant_id, estimated_usd) SELECT 'other', 1 FROM generate_series(1, 500)")
    sql(url, "VACUUM holdkeeper.credit_grant")
    assert read_by_a_life_of_credit(ledger, connection) <= life + 100  # some index entries are dead by now
    add_grants(url, "acme", 100, are_spent=False)
    assert read_by_a_reserve_and_a_settle(connection, ROWS_READ) <= plain + 4


def test_a_budget_has_at_most_10_000_live_grants(ledger, url):
    ledger.set_budget("wallet", prepaid=True)
    add_grants(url, "wallet", 9_999, are_spent=False)
    ledger.grant("wallet", 1, reference="last")
    with pytest.raises(Conflict, match="10,000 grants"):
        ledger.grant("wallet", 1, reference="more")
    assert ledger.grant("wallet", 1, reference="last").replayed
    ledger.set_allowance("wallet", 5, priority=99)
    spend(ledger, 1, "wallet")
    assert ledger.grant("wallet", 1, reference="more").available == 10_005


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
