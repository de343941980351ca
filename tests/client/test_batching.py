import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import psycopg
import pytest
from support import Daemon, PgBouncer, holdkeeper, sql, wait_until
from support.clients import finished, locked, program, start, totals, waiters

from holdkeeper import AsyncLedger, HoldkeeperError, InvalidInput, Ledger, OverBudget, Unavailable, UnknownTenant
from holdkeeper.client.locked_budgets import MOST_WAITED_FOR


def commits(url):
    return sql(url, "SELECT count(DISTINCT xmin::text) FROM holdkeeper.hold")[0][0]


def in_flight(ledger):
    return len(list(ledger._engine().batcher._open))


def together(ledger, proxy, calls):
    """Queue these behind calls that are held up, so that they make one batch. Return their futures."""
    batcher, pool = ledger._engine().batcher, ledger._database.pool
    proxy.silence()
    start(ledger.adjust, "acme", 0)  # with no connection at hand, even a lone call goes through the lane
    wait_until(lambda: pool._queue)
    futures = [start(call) for call in calls]
    wait_until(lambda: len(batcher._calls.tickets) == len(calls))
    proxy.heal()
    return futures


def test_calls_in_flight_together_share_a_commit_and_get_their_own_answers(connect, proxy, url):
    ledger = connect(proxy.url, timeout=60)
    calls = [lambda n=n: ledger.reserve("acme", 1, ttl=60, reference=f"job:{n}") for n in range(15)]
    assert [f.result().reference for f in together(ledger, proxy, calls)] == [f"job:{n}" for n in range(15)]
    assert commits(url) == 1


def test_a_burst_of_tasks_shares_commits_and_never_passes_the_cap(url):
    async def burst():
        async with AsyncLedger(url, timeout=60) as ledger:
            calls = (ledger.reserve("acme", "0.1", ttl=60) for _ in range(1200))
            return await asyncio.gather(*calls, return_exceptions=True)

    assert sum(isinstance(result, OverBudget) for result in asyncio.run(burst())) == 200
    assert totals(url) == (0, 100)
    assert commits(url) <= 100


def test_a_bad_call_fails_only_its_own_caller(connect, proxy, url):
    sql(url, "ALTER TABLE holdkeeper.hold ADD CHECK (estimated_usd <> 13)")
    ledger = connect(proxy.url, timeout=60)
    bad = [
        (HoldkeeperError, "acme", 13, 60),  # Fails the whole statement.
        (InvalidInput, "acme", 1, 0.5),
        (UnknownTenant, "nobody", 1, 60),
        (OverBudget, "acme", 101, 60),
    ]
    cases = [case for other in bad for case in (other, *[(type(None), "acme", 1, 60)] * 2)]
    calls = [lambda case=case: ledger.reserve(case[1], case[2], ttl=case[3]) for case in cases]
    assert [type(future.exception()) for future in together(ledger, proxy, calls)] == [case[0] for case in cases]
    assert totals(url) == (0, 8)


def keys_of_acme(ledger, count):
    keys = [f"key:{n}" for n in range(count)]
    for key in keys:
        ledger.set_budget(key, cap=100, also=["acme"])
    return keys


@pytest.mark.parametrize("count", [1, 2 * MOST_WAITED_FOR + 1])
def test_locked_budgets_delay_only_their_own_callers(connect, url, count):
    ledger = connect(timeout=120)
    free, *stuck = keys_of_acme(ledger, 1 + count)
    with locked(url, *stuck):
        blocked = [start(ledger.reserve, key, 1, ttl=60) for key in stuck]
        blocked.append(start(ledger.reserve, free, 1, ttl=60, also=[stuck[0]]))
        changing = [start(ledger.set_budget, key, cap=50) for key in stuck]
        wait_until(lambda: waiters(url) and in_flight(ledger) == len(blocked + changing))
        for tenant in [free, "acme"] * 3:
            ledger.settle(ledger.reserve(tenant, 1, ttl=60).id, 1)
        assert ledger.balance(stuck[0]).held == 0
        assert not any(future.done() for future in blocked + changing)
    assert {future.result().state for future in blocked} == {"held"}
    assert {future.result().cap for future in changing} == {50}
    assert totals(url) == (6, count + 1)


@contextmanager
def kept_busy(url, tenant):
    """Short transactions queue for the budget, so that it is never seen free."""
    stop = threading.Event()

    def work():
        with psycopg.connect(url, autocommit=True) as connection:
            while not stop.is_set():
                with connection.transaction():
                    connection.execute("SELECT FROM holdkeeper.budget WHERE tenant_id = %s FOR UPDATE", [tenant])
                    connection.execute("SELECT pg_sleep(0.03)")

    workers = [start(work) for _ in range(3)]
    try:
        wait_until(lambda: waiters(url) >= 2)
        yield
    finally:
        stop.set()
        for worker in workers:
            worker.result()


@pytest.mark.parametrize("stuck_count", [0, MOST_WAITED_FOR + 2])
def test_a_budget_that_is_merely_busy_is_served(url, stuck_count):
    with Ledger(url, timeout=40) as ledger:
        stuck = [f"stuck:{n}" for n in range(stuck_count)]
        for name in stuck:
            ledger.set_budget(name, cap=1)
        with kept_busy(url, "acme"), locked(url, *stuck):
            blocked = [start(ledger.reserve, name, 1, ttl=60) for name in stuck]
            wait_until(lambda: in_flight(ledger) == stuck_count)
            for _ in range(4):
                ledger.settle(ledger.reserve("acme", 1, ttl=60).id, 1)
            assert not any(future.done() for future in blocked)
    assert totals(url) == (4, 0)


def test_the_queue_is_bounded(url, proxy):
    async def flood():
        async with AsyncLedger(proxy.url, timeout=120) as ledger:
            proxy.silence()
            calls = [asyncio.ensure_future(ledger.reserve("nobody", 1, ttl=60)) for _ in range(10_500)]
            with pytest.raises(Unavailable, match="10000 calls are waiting") as raised:
                await calls[-1]
            assert raised.value.operation == "reserve"
            proxy.heal()
            return await asyncio.gather(*calls, return_exceptions=True)

    served = sum(isinstance(result, UnknownTenant) for result in asyncio.run(flood()))
    assert 10_000 <= served <= 10_256


def test_estimates_that_wait_for_a_locked_budget_are_bounded_and_crowd_out_no_other(connect, url, monkeypatch):
    monkeypatch.setattr("holdkeeper.client.batcher.MOST_QUEUED", 5)
    ledger = connect(timeout=120)
    ledger.set_budget("free", cap=1)
    with locked(url, "acme"):
        calls, tickets = [], ledger._engine().batcher._open
        while not any(call.done() for call in calls):
            assert len(calls) < 100
            calls.append(start(ledger.reserve, "acme", 1, ttl=60))
            wait_until(lambda: calls[-1].done() or sum(bool(t.waited_for) for t in tickets) == len(calls))
        assert "5 calls are waiting" in str(calls.pop().exception())
        assert ledger.reserve("free", 1, ttl=60).state == "held"
    assert {call.result().state for call in calls} == {"held"}


SPENDER = """
    async def spend(ledger, tenant, times):
        for _ in range(times):
            await ledger.settle((await ledger.reserve(tenant, 1, ttl=60)).id, 1)

    async def main(*tenants):
        async with AsyncLedger(timeout=30) as ledger:
            print("ready")
            input()
            await asyncio.gather(*(spend(ledger, tenant, 25) for tenant in tenants * 4))

    asyncio.run(main(*sys.argv[1:]))
"""


def set_default_isolation(url, level):
    [(name,)] = sql(url, "SELECT current_database()")
    sql(url, f"""ALTER DATABASE "{name}" SET default_transaction_isolation = '{level}'""")


@pytest.mark.parametrize("isolation", ["read committed", "serializable"])
def test_several_processes_share_a_hot_key_and_its_organisation(url, isolation):
    set_default_isolation(url, isolation)
    with Ledger(url) as ledger, ExitStack() as stack:
        hot, *own = keys_of_acme(ledger, 4)
        for tenant in ("acme", hot):
            ledger.set_budget(tenant, cap=None)
        processes = [stack.enter_context(program(url, SPENDER, hot, key)) for key in own]
        assert [process.stdout.readline() for process in processes] == ["ready\n"] * 3
        for process in processes:
            print(file=process.stdin, flush=True)
        for process in processes:
            finished(process)
    assert (totals(url), totals(url, hot)) == ((600, 0), (300, 0))


def test_a_call_that_waits_for_a_lock_wins_it_on_a_serializable_server(connect, url, postgres):
    set_default_isolation(url, "serializable")
    ledger, logged = connect(), len(postgres.log.read_text())
    with psycopg.connect(url) as other:
        other.execute("SELECT holdkeeper.reserve('acme', 8, NULL, 'other')")
        reserving = start(ledger.reserve, "acme", "0.5", ttl=60, reference="100% 'it' \\ %s", metadata={"é": [1]})
        changing = start(ledger.set_budget, "acme", cap=10)
        wait_until(lambda: waiters(url) and in_flight(ledger) == 2)
    assert changing.result().cap == 10
    taken, found = reserving.result(), ledger.find("acme", "100% 'it' \\ %s")
    assert (found.id, found.held_at, found.metadata) == (taken.id, taken.held_at, {"é": [1]})
    assert "could not serialize" not in postgres.log.read_text()[logged:]


def test_20_clients_and_2_sweepers_share_2_server_connections_through_pgbouncer(url, postgres):
    def blocking(url):
        with Ledger(url, timeout=60) as ledger, ThreadPoolExecutor(20) as threads:
            list(threads.map(lambda _: ledger.settle(ledger.reserve("acme", 1, ttl=600).id, 1), range(200)))

    async def awaiting(url):
        async with AsyncLedger(url, timeout=60) as ledger:

            async def job():
                async with ledger.hold("acme", 1, ttl=600) as hold:
                    await hold.settle(1)

            for _ in range(4):
                await asyncio.gather(*(job() for _ in range(50)))

    logged = len(postgres.log.read_text())
    with PgBouncer(url, pool_size=2) as pooler, Ledger(pooler.url, timeout=60) as ledger:
        ledger.set_budget("acme", cap=None)
        ledger.reserve("acme", 1, ttl=1)
        with Daemon(pooler.url) as first, Daemon(pooler.url) as second:
            for daemon in (first, second):
                daemon.wait_for("expiry_tick_complete")
            clients = [start(blocking, pooler.url) for _ in range(4)]
            clients += [start(asyncio.run, awaiting(pooler.url)) for _ in range(16)]
            for client in clients:
                client.result()
            wait_until(lambda: totals(url) == (4000, 0))
            assert "ERROR" not in postgres.log.read_text()[logged:]
            for daemon in (first, second):
                assert not daemon.events("expiry_tick_failed")
                daemon.stop()
        with psycopg.connect(pooler.url) as one, psycopg.connect(pooler.url) as two:
            for server in (one, two):  # Each open transaction has one of the two server connections.
                left = server.execute("SELECT name FROM pg_settings WHERE source = 'session' AND setting <> reset_val")
                settings = {name for (name,) in left}
                assert settings <= {"application_name", "client_encoding"}  # PgBouncer sets these itself.
                assert not server.execute("SELECT FROM pg_prepared_statements").fetchall()
        here = "SELECT oid FROM pg_database WHERE datname = current_database()"
        assert not sql(url, f"SELECT FROM pg_locks WHERE database = ({here}) AND locktype = 'advisory'")
    holdkeeper(url, "check")
