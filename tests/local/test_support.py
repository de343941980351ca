"""The faults that other tests rely on really happen."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from support import GATEWAY_SQL, PgBouncer, Proxy, Standby, crash, frozen, require_program, sql, wait_until
from support.faults import stop_background_flushing

from holdkeeper.local import LocalPostgres


@pytest.fixture
def proxy(empty_url):
    with Proxy(empty_url) as proxy:
        yield proxy


@pytest.fixture
def threads():
    with ThreadPoolExecutor() as threads:
        yield threads


def test_wait_until_returns_the_value_or_says_what_it_missed():
    assert wait_until(iter([0, None, 7]).__next__) == 7
    with pytest.raises(AssertionError, match="the tide"):
        wait_until(lambda: False, timeout=0.05, what="the tide")


@pytest.mark.parametrize(("ci", "outcome"), [("true", pytest.fail.Exception), ("", pytest.skip.Exception)])
def test_a_missing_program_skips_except_in_ci(monkeypatch, ci, outcome):
    monkeypatch.setenv("CI", ci)
    monkeypatch.setenv("PATH", "")
    with pytest.raises((pytest.fail.Exception, pytest.skip.Exception), match="install prometheus") as caught:
        require_program("promtool")
    assert caught.type is outcome


def test_the_gateways_tables_load(empty_url):
    sql(empty_url, GATEWAY_SQL)
    assert sql(empty_url, "SELECT count(*) FROM cost_ledger, cost_ledger_hold") == [(0,)]


def test_a_crash_keeps_flushed_commits_and_loses_the_rest():
    with LocalPostgres(settings={"dynamic_shared_memory_type": "mmap"}) as server:
        sql(server.url, "CREATE TABLE t AS SELECT 'flushed' AS v")
        stop_background_flushing(server, server.url)
        with psycopg.connect(server.url, autocommit=True) as connection:
            connection.execute("SET synchronous_commit = off")
            connection.execute("INSERT INTO t VALUES ('buffered')")
            crash(server)
        server.start()
        assert sql(server.url, "SELECT v FROM t") == [("flushed",)]


def test_a_frozen_server_answers_only_when_thawed(own_postgres, threads):
    with psycopg.connect(own_postgres.url) as connection:
        with frozen(own_postgres):
            answer = threads.submit(connection.execute, "SELECT 1")
            with pytest.raises(TimeoutError):
                answer.result(0.2)
        assert answer.result().fetchall() == [(1,)]


def test_the_proxy_drops_open_connections(proxy):
    with psycopg.connect(proxy.url) as connection:
        proxy.drop_connections()
        with pytest.raises(psycopg.OperationalError):
            connection.execute("SELECT 1")
    assert sql(proxy.url, "SELECT 1") == [(1,)]


def test_the_proxy_refuses_new_connections(proxy):
    with psycopg.connect(proxy.url) as connection:
        proxy.refuse()
        with pytest.raises(psycopg.OperationalError):
            sql(proxy.url, "SELECT 1")
        assert connection.execute("SELECT 1").fetchall() == [(1,)]
    proxy.refuse(False)
    assert sql(proxy.url, "SELECT 1") == [(1,)]


def test_the_proxy_goes_silent(proxy, threads):
    with psycopg.connect(proxy.url) as connection:
        proxy.silence()
        answer = threads.submit(connection.execute, "SELECT 1")
        with pytest.raises(TimeoutError):
            answer.result(0.2)
        proxy.heal()
        assert answer.result().fetchall() == [(1,)]


def test_the_proxy_loses_one_reply_after_the_commit(proxy):
    sql(proxy.url, "CREATE TABLE t (v text)")
    lost = proxy.lose_reply(b"needle")
    assert sql(proxy.url, "SELECT count(*) FROM t") == [(0,)]
    with pytest.raises(psycopg.OperationalError):
        sql(
            proxy.url,
            "DO $$ BEGIN RAISE NOTICE 'hi'; PERFORM pg_sleep(0.1); INSERT INTO t VALUES ('needle'); END $$",
        )
    assert lost.is_set()
    assert sql(proxy.url, "SELECT count(*) FROM t WHERE v = %s", "needle") == [(1,)]


def test_pgbouncer_shares_one_backend_between_clients(empty_url):
    with (
        PgBouncer(empty_url, pool_size=1) as bouncer,
        psycopg.connect(bouncer.url, autocommit=True) as first,
        psycopg.connect(bouncer.url, autocommit=True) as second,
    ):
        backend = "SELECT pg_backend_pid()"
        assert first.execute(backend).fetchall() == second.execute(backend).fetchall()
    with pytest.raises(psycopg.OperationalError):
        sql(bouncer.url, "SELECT 1")


def test_commits_wait_for_the_standby_and_survive_a_failover(own_postgres, threads):
    with Standby(own_postgres) as standby:
        url = standby.two_host_url()
        with frozen(standby):
            commit = threads.submit(sql, url, "CREATE TABLE t AS SELECT 1 AS v")
            waiting = "SELECT FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
            wait_until(lambda: sql(url, waiting), what="the commit to wait")
        commit.result()
        crash(own_postgres)
        standby.promote()
        sql(url, "INSERT INTO t VALUES (2)")
        assert sql(url, "SELECT v FROM t ORDER BY v") == [(1,), (2,)]


def test_each_kind_of_database_comes_migrated_and_empty(any_url):
    assert sql(any_url, "SELECT count(*) FROM cost_ledger_hold") == [(0,)]
