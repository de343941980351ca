"""Many followers and large syncs. Work is counted in rows, statements and locks; `bench limits` has the times."""

from uuid import uuid4

import pytest
from support import sql
from support.books import SqlCaller, apply, problems, spend
from support.limits import add_followers, events, refusals, sync

from holdkeeper import OverBudget
from holdkeeper.db.session import Session

ROWS = """SELECT sum(pg_stat_get_xact_tuples_returned(oid) + pg_stat_get_xact_tuples_fetched(oid)
                     + pg_stat_get_xact_tuples_updated(oid))
          FROM pg_class WHERE relnamespace = 'holdkeeper'::regnamespace"""


def test_no_call_touches_more_rows_beside_100_000_followers_than_beside_10(ledger, url, connect):
    ledger.set_default("user:", caps={"day": 50, "month": 500}, also=["acme"], warn_at=[80])
    spend(ledger, 1, "user:0")
    connection = connect(autocommit=True)
    caller = ledger.using(connection)

    def rows_touched(call):
        counts = []
        for attempt in range(8):  # enough for PostgreSQL to keep its plans
            with connection.transaction():
                [(before,)] = connection.execute(ROWS)
                call(attempt)
                counts.append(connection.execute(ROWS).fetchone()[0] - before)
        return min(counts[-3:])

    def work(name):
        return [
            rows_touched(lambda _: caller.reserve("user:1", 0, ttl=60)),
            rows_touched(lambda attempt: caller.reserve(f"user:{name}{attempt}", 0, ttl=60)),
            rows_touched(lambda attempt: caller.set_default("user:", caps={"day": 60 + attempt})),
            rows_touched(lambda attempt: caller.reserve(f"user:{attempt + 2}", 0, ttl=60)),
            rows_touched(lambda _: caller.budgets("user:", after="user:2", limit=5)),
        ]

    add_followers(url, 1, 9)
    sql(url, "VACUUM ANALYZE")
    beside_few = work("a")
    add_followers(url, 10, 100_000)
    beside_many = work("b")
    sql(url, "ANALYZE")
    for counts in (beside_many, work("c")):
        assert all(0 < many <= few for many, few in zip(counts, beside_few, strict=True)), (counts, beside_few)


def test_a_first_use_is_one_call(ledger, monkeypatch):
    ledger.set_default("user:", cap=5, also=["acme"])
    submit, sent = Session.submit, []
    monkeypatch.setattr(Session, "submit", lambda *args, **options: sent.append(args) or submit(*args, **options))
    ledger.reserve("user:1", 1, ttl=60, also=["user:2"])
    assert len(sent) == 1


def test_changing_a_default_locks_no_follower(ledger, connect):
    ledger.set_default("user:", cap=5)
    spend(ledger, 1, "user:1")
    with connect() as connection:
        ledger.using(connection).set_default("user:", cap=1)
        ledger.reserve("user:1", 2, ttl=60)
        ledger.reserve("user:2", 2, ttl=60)
    with pytest.raises(OverBudget):
        ledger.reserve("user:2", 0, ttl=60)


def test_a_sync_of_5_000_budgets_locks_only_those_that_differ(ledger, url, connect):
    budgets = {f"key:{n}": {"cap": 5, "also": [f"team:{n % 50}"]} for n in range(4950)}
    budgets |= {f"team:{n}": {"cap": 100, "also": ["acme"]} for n in range(50)}
    assert len(sync(url, budgets=budgets)["changes"]) == 5000
    with connect() as connection:
        SqlCaller(connection).reserve("key:1", 1, ttl=60)
        assert len(sync(url, budgets=budgets | {"key:2": {"cap": 6}})["changes"]) == 1
    assert (ledger.balance("key:2").cap, problems(url)) == (6, [])


def test_a_client_that_is_refused_again_and_again_needs_no_lock_of_its_team_and_makes_one_event(ledger, url, connect):
    ledger.set_default("user:", cap=1, also=["acme"], warn_at=[200])
    spend(ledger, 1, "user:1")
    with connect() as connection:
        SqlCaller(connection).reserve("acme", 1, ttl=60)
        for _ in range(200):
            with pytest.raises(OverBudget):
                ledger.reserve("user:1", 1, ttl=60)
    assert events(url) == [("budget.refused", "user:1")]
    assert sum(refused for refused, _ in refusals(url).values()) == 200


def test_a_batch_of_refused_reserves_needs_no_lock_of_their_team_either(ledger, url, connect):
    ledger.set_default("user:", cap=1, also=["acme"])
    spend(ledger, "0.5", "user:1")

    def statuses(*amounts):
        calls = [{"op": "reserve", "tenant": "user:1", "reference": str(uuid4()), "amount": one} for one in amounts]
        return [answer["status"] for answer in apply(connect(autocommit=True), calls)]

    with connect() as connection:
        SqlCaller(connection).reserve("acme", 1, ttl=60)
        assert statuses(1, 2, 3) == ["over_budget"] * 3
        assert statuses(1, "0.5") == ["busy"] * 2
    assert statuses(1, "0.5") == ["over_budget", "ok"]
    assert sum(refused for refused, _ in refusals(url).values()) == 4


def test_an_amount_that_fits_once_it_is_rounded_is_not_taken_for_a_refusal(ledger):
    ledger.set_budget("user:1", cap=1, also=["acme"])
    hold = ledger.reserve("user:1", "1.0000000000001", ttl=60)
    assert ledger.get(hold.id).amount == ledger.balance("acme").held == 1
