"""Calls that meet the upgrade from 0.1. Its client is stood in for by the statements that it sends."""

import json
import threading

import psycopg
import pytest
from support import migrated, sql
from support.books import SqlCaller, problems, wait_for_lock_waiters
from support.clients import start
from support.releases import frozen_site
from support.sweeping import open_transaction

from holdkeeper import Unavailable

RESERVE = {"op": "reserve", "tenant": "org", "amount": "1", "reference": "by 0.1"}
BATCH = "SELECT * FROM holdkeeper.apply(%s::json, 0, NULL)", [json.dumps([RESERVE])]
IN_TRANSACTION = "SELECT * FROM holdkeeper.apply_one(%s::json)", [json.dumps(RESERVE)]
SET_BUDGET = """SELECT * FROM holdkeeper.set_budget('org', '{"cap": "1"}', 'token', NULL, 250, NULL)""", []

# Halts the upgrade at its last step, with all its locks.
HALT = """
    CREATE FUNCTION halt() RETURNS event_trigger LANGUAGE plpgsql SET lock_timeout = 0
        AS 'BEGIN PERFORM pg_advisory_xact_lock(1); END';
    CREATE EVENT TRIGGER halt ON ddl_command_end WHEN TAG IN ('REVOKE') EXECUTE FUNCTION halt()"""


@pytest.fixture
def site(postgres):
    with frozen_site(postgres, "0.1") as site:
        yield site


@pytest.fixture
def connect(site):
    """As the application, on a connection that has version 1's functions compiled and planned."""
    connections = []

    def connected():
        connections.append(psycopg.connect(site.app, autocommit=True))
        caller = SqlCaller(connections[-1])
        caller.settle(caller.reserve("org", 1, ttl=60).id, 0)
        return connections[-1]

    yield connected
    for connection in connections:
        connection.close()


def test_calls_that_wait_for_the_upgrade_go_on_with_its_logic_or_name_the_cure(site, connect):
    sql(site.admin, HALT)
    reserver, settler, old_client = SqlCaller(connect()), SqlCaller(connect()), connect()
    hold = settler.reserve("org", 5, ttl=60)
    with open_transaction(site.admin, "SELECT pg_advisory_xact_lock(1)"):
        upgrade = start(migrated, site.owner)
        wait_for_lock_waiters(site.admin)
        calls = start(reserver.reserve, "org", 2, ttl=60), start(settler.settle, hold.id, 3)
        batch = start(old_client.execute, *BATCH)
        first_batch = start(sql, site.app, BATCH[0], *BATCH[1])  # on a connection that has nothing cached
        wait_for_lock_waiters(site.admin, 5)
    upgrade.result()
    assert [call.result().state for call in calls] == ["held", "reconciled"]
    assert all("upgrade holdkeeper" in str(old.exception()) for old in (batch, first_batch))
    assert reserver.balance("org").spent == 3
    assert problems(site.app) == []


def test_readers_and_writers_that_never_pause_do_not_keep_it_from_its_locks(site, connect):
    def keep_running(connection, statement):
        while not upgraded.is_set():
            connection.execute(statement)

    upgraded = threading.Event()
    statements = [
        "SELECT holdkeeper.balance('org')",
        "SELECT count(*) FROM holdkeeper.charges",
        "SELECT count(*) FROM cost_ledger_hold",
        "SELECT holdkeeper.reserve('org', 0, NULL, gen_random_uuid()::text)",
    ]
    traffic = [start(keep_running, connect(), statement) for statement in statements]
    try:
        migrated(site.owner)
    finally:
        upgraded.set()
    assert [running.exception() for running in traffic] == [None] * len(statements)


def test_an_old_client_that_stays_connected_is_told_the_cure_and_changes_nothing(site, connect):
    connection = connect()
    migrated(site.owner)
    for statement in (BATCH, IN_TRANSACTION, SET_BUDGET):
        with pytest.raises(psycopg.Error, match="upgrade holdkeeper"):
            connection.execute(*statement)
    assert sql(site.app, "SELECT FROM cost_ledger_hold WHERE idempotency_key = 'by 0.1'") == []
    assert sql(site.app, "SELECT oldest_client > 1 FROM holdkeeper.installation") == [(True,)]


def test_a_snapshot_from_before_the_upgrade_cannot_reserve(site, connect):
    connection = connect()
    connection.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    migrated(site.owner)
    with pytest.raises(psycopg.errors.SerializationFailure):
        SqlCaller(connection).reserve("org", 1, ttl=60)


def test_an_upgrade_that_an_open_transaction_stops_leaves_the_old_release_working(site, connect):
    connection = connect()
    with open_transaction(site.app, "SELECT FROM cost_ledger_hold"), pytest.raises(Unavailable, match="nothing was"):
        migrated(site.owner)
    statuses = [connection.execute(*statement).fetchone()[0] for statement in (BATCH, IN_TRANSACTION, SET_BUDGET)]
    assert statuses == ["ok", "replayed", "ok"]
    assert problems(migrated(site.owner)) == []
