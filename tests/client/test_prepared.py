"""The one statement that a client prepares."""

from contextlib import ExitStack

import pytest
from support import PgBouncer, sql
from support.books import figures, spend

from holdkeeper import Ledger, SchemaError
from holdkeeper.db.connection import Database

HEARTBEAT = '[{"op": "heartbeat", "hold_id": "00000000-0000-0000-0000-000000000000"}]'


def submit(database):
    assert database.submit("money", HEARTBEAT, None)[0]["status"] == "unknown_hold"


def uses(database):
    """How often each prepared statement of its connection has run."""
    return [row["n"] for row in database.rows("SELECT generic_plans + custom_plans AS n FROM pg_prepared_statements")]


@pytest.mark.parametrize("is_direct", [True, False])
def test_it_is_prepared_only_on_a_direct_connection(url, is_direct):
    with ExitStack() as stack:
        url = url if is_direct else stack.enter_context(PgBouncer(url, pool_size=1)).url
        database = stack.enter_context(Database(url, size=1, may_grow=False))
        submit(database)
        submit(database)
        assert uses(database) == ([2] if is_direct else [])


def test_calls_go_on_without_it_if_the_server_has_lost_it(url):
    """As behind a proxy that shows the server's own process id, and yet resets or swaps its connections."""
    with Database(url, size=1, may_grow=False) as database:
        submit(database)
        database.run(lambda connection: connection.execute("DISCARD ALL"))
        submit(database)
        submit(database)
        assert uses(database) == []


def test_an_open_ledger_works_again_once_a_dropped_procedure_is_repaired(url):
    with Ledger(url) as ledger:
        spend(ledger, 1)
        sql(url, "DROP PROCEDURE holdkeeper.submit")
        with pytest.raises(SchemaError, match="migrate"):
            ledger.reserve("acme", 1, ttl=60)
        ledger.migrate()
        spend(ledger, 1)
        assert figures(ledger) == (2, 0, 98)
