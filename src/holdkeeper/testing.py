"""Helpers for your own tests. For the fixtures, put `pytest_plugins = ["holdkeeper.testing"]` in conftest.py."""

from collections.abc import Iterator
from datetime import datetime
from uuid import UUID

import pytest
from psycopg import sql

from holdkeeper.client.ledger import AsyncLedger, Ledger
from holdkeeper.errors import InvalidInput
from holdkeeper.local import LocalPostgres
from holdkeeper.values import to_hold_id

__all__ = ["holdkeeper_postgres", "lapse", "ledger", "ledger_url", "set_clock"]


@pytest.fixture(scope="session")
def holdkeeper_postgres() -> Iterator[LocalPostgres]:
    """A throwaway server. Its own database is migrated, and is the template of each test's."""
    with LocalPostgres(settings={"fsync": "off"}) as server:
        with Ledger(server.url) as template:
            template.migrate()
        yield server


@pytest.fixture
def ledger_url(holdkeeper_postgres: LocalPostgres) -> Iterator[str]:
    """The URL of a new, migrated database, for an `AsyncLedger` or the application under test."""
    url = holdkeeper_postgres.create_database(holdkeeper_postgres.url)
    yield url
    holdkeeper_postgres.drop_database(url)


@pytest.fixture
def ledger(ledger_url: str) -> Iterator[Ledger]:
    """A `Ledger` on that database."""
    with Ledger(ledger_url) as opened:
        yield opened


def lapse(ledger: Ledger | AsyncLedger, hold_id: UUID | str) -> None:
    """End an open hold's lease now, so that the next `run_tick()` expires it."""
    ledger._gives_grace = False
    if not ledger._database.rows(
        """UPDATE holdkeeper.holds SET expires_at = holdkeeper.clock() - interval '1 ms'
           WHERE hold_id = %s AND state = 'held' AND expires_at IS NOT NULL RETURNING hold_id""",
        [to_hold_id(hold_id)],
        needs="ledger",
    ):
        raise InvalidInput(f"{hold_id} is not an open hold with a lease.")


def set_clock(ledger: Ledger | AsyncLedger, at: datetime | None) -> None:
    """Stop the database's clock at `at`, or with None let it run again. Only the schema's owner can."""
    if at is not None and at.utcoffset() is None:
        raise InvalidInput("The clock needs a datetime with a time zone.")
    ledger._gives_grace = False
    reading = "pg_catalog.clock_timestamp()" if at is None else f"'{at.isoformat()}'::timestamptz"
    statement = sql.SQL("CREATE OR REPLACE FUNCTION holdkeeper.clock() RETURNS timestamptz LANGUAGE sql VOLATILE AS {}")

    ledger._database.run(lambda connection: connection.execute(statement.format(f"SELECT {reading}")))
