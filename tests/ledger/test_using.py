"""Calls in the caller's own transaction."""

import asyncio

import psycopg
import pytest
from psycopg.rows import scalar_row
from psycopg.types.numeric import FloatLoader
from support import sql
from support.books import audit_kinds, decimals, figures, wait_for_lock_waiters

from holdkeeper import AsyncLedger, HoldkeeperError, InvalidInput, Ledger, OverBudget, SchemaError, Unavailable


def every_call(calls):
    calls.set_budget("wallet", prepaid=True, also=["acme"])
    calls.grant("wallet", 50, reference="r")
    calls.adjust("wallet", 1, reference="r")
    hold = calls.reserve("wallet", 10, ttl=60, reference="job", metadata={"é": "界"})
    calls.heartbeat(hold.id)
    calls.resize(hold.id, 20)
    calls.progress(hold.id, 2)
    calls.settle(hold.id, "7.1")
    calls.refund(hold.id, 3, reference="r")
    calls.release(calls.reserve("wallet", 10, ttl=60).id)
    assert calls.get(hold.id).metadata == calls.find("wallet", "job").metadata == {"é": "界"}
    assert figures(calls, "wallet") == decimals("5.1", "0", "44.9")


def test_calls_and_their_records_commit_or_roll_back_with_the_transaction(ledger, url, connect):
    connection = connect()
    every_call(ledger.using(connection))
    assert figures(ledger) == (0, 0, 100)
    connection.rollback()
    assert (figures(ledger), audit_kinds(url, "wallet")) == ((0, 0, 100), [])
    every_call(ledger.using(connection))
    connection.commit()
    assert (figures(ledger), len(audit_kinds(url, "wallet"))) == (decimals("5.1", "0", "94.9"), 10)


def test_the_hosts_factories_loaders_and_settings_change_nothing(ledger, connect):
    connection = connect(row_factory=scalar_row, cursor_factory=psycopg.ClientCursor)
    connection.adapters.register_loader("numeric", FloatLoader)
    connection.execute("SET search_path = ''; SET DateStyle = 'German'; SET TimeZone = 'Asia/Tokyo'")
    every_call(ledger.using(connection))


def test_a_call_makes_the_commit_durable_and_leaves_other_settings_alone(ledger, connect):
    connection = connect(options="-c synchronous_commit=off -c lock_timeout=7s")
    settings = "SELECT name, setting FROM pg_settings WHERE name !~ '^plpgsql'"
    usual = dict(connection.execute(settings).fetchall())
    every_call(ledger.using(connection))
    assert dict(connection.execute(settings).fetchall()) == usual | {"synchronous_commit": "on"}
    connection.commit()
    assert connection.execute("SHOW synchronous_commit").fetchone() == ("off",)


def test_a_refusal_leaves_the_transaction_usable(ledger, connect):
    connection = connect()
    calls = ledger.using(connection)
    hold = calls.settle(calls.reserve("acme", "1e-20000", ttl=60).id, 7)
    for refused in (
        lambda: calls.reserve("acme", 101, ttl=60),
        lambda: calls.reserve("nobody", 1, ttl=60),
        lambda: calls.reserve("acme", 1, ttl=1e300),
        lambda: calls.reserve("acme", 1, ttl=60, metadata={"a": "\0"}),
        lambda: calls.settle(hold.id, 8),
        lambda: calls.heartbeat(hold.id),
        lambda: calls.set_budget("acme", timezone="Mars/Olympus"),
        lambda: calls.set_budget("acme", also=["acme"]),
        lambda: calls.balance("nobody"),
    ):
        with pytest.raises(HoldkeeperError):
            refused()
    connection.commit()
    assert figures(ledger) == (7, 0, 93)


def test_a_deadlock_reaches_the_caller(ledger, url, connect, background):
    ledger.set_budget("other", cap=100)
    first, second = (ledger.using(connect()) for _ in range(2))
    first.reserve("acme", 1, ttl=60)
    second.reserve("other", 1, ttl=60)
    calls = [background.submit(first.reserve, "other", 1, ttl=60)]
    wait_for_lock_waiters(url)
    calls.append(background.submit(second.reserve, "acme", 1, ttl=60))
    assert {type(call.exception()) for call in calls} == {type(None), psycopg.errors.DeadlockDetected}


def test_an_async_connection_commits_and_rolls_back_alike(ledger, url):
    async def main():
        async with AsyncLedger(url) as own, await psycopg.AsyncConnection.connect(url) as connection:
            calls = own.using(connection)
            await calls.reserve("acme", 90, ttl=60)
            await connection.rollback()
            hold = await calls.reserve("acme", 60, ttl=60)
            with pytest.raises(OverBudget):
                await calls.reserve("acme", 60, ttl=60)
            await calls.progress(hold.id, 7)
            assert ((await calls.balance("acme")).spent, await own.get(hold.id)) == (7, None)
            with pytest.raises(InvalidInput, match="needs a psycopg Connection"):
                ledger.using(connection)

    asyncio.run(main())
    assert figures(ledger) == (7, 53, 40)


@pytest.mark.parametrize(
    ("database", "why"), [("gateway_url", "belong to a gateway"), ("empty_url", "holdkeeper migrate")]
)
def test_a_database_without_a_ledger_says_why_and_the_transaction_survives(request, database, why):
    url, id = request.getfixturevalue(database), "0" * 32
    with Ledger(url) as ledger, psycopg.connect(url) as connection:
        connection.execute("CREATE TABLE mine ()")
        for calls in (ledger, ledger.using(connection)):
            for call, arguments, options in [
                (calls.set_budget, ["acme"], {"cap": 1}),
                (calls.grant, ["acme", 1], {}),
                (calls.balance, ["acme"], {}),
                (calls.reserve, ["acme", 1], {"ttl": 60}),
                (calls.settle, [id, 1], {}),
                (calls.get, [id], {}),
            ]:
                with pytest.raises(SchemaError, match=why):
                    call(*arguments, **options)
        with pytest.raises(Unavailable, match="1 cost could not be sent"):
            ledger.close()
    assert sql(url, "SELECT * FROM mine") == []


def test_a_grant_locks_its_own_budget_alone(ledger, connect):
    ledger.set_budget("credit", prepaid=True, also=["acme"])
    ledger.using(connect()).grant("credit", 5)
    assert ledger.reserve("acme", 1, ttl=60).state == "held"
