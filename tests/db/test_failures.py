"""Which of the server's errors are worth another try."""

import psycopg
import pytest
from support import sql

from holdkeeper import HoldkeeperError, Unavailable
from holdkeeper.db.connection import Database
from holdkeeper.db.failures import connect_failure


def fail_once_with(url, condition):
    """Return a query that meets this error the first time. A sequence counts, since no rollback undoes it."""
    sql(
        url,
        f"""CREATE SEQUENCE attempts;
            CREATE FUNCTION attempt() RETURNS bigint LANGUAGE plpgsql AS $$
            BEGIN
                IF nextval('attempts') = 1 THEN RAISE {condition}; END IF;
                RETURN currval('attempts');
            END $$""",
    )
    return "SELECT attempt()"


@pytest.mark.parametrize("condition", ["disk_full", "out_of_memory", "too_many_connections", "io_error"])
def test_a_server_that_is_short_of_resources_is_unavailable_and_is_tried_again(url, condition):
    query = fail_once_with(url, condition)
    with Database(url, retry=False) as database, pytest.raises(Unavailable, match=condition):
        database.rows(query)
    sql(url, "ALTER SEQUENCE attempts RESTART")
    with Database(url, timeout=60) as database:
        assert database.rows(query) == [{"attempt": 2}]


def test_an_error_of_the_call_itself_is_final(url):
    with Database(url, timeout=60) as database, pytest.raises(HoldkeeperError, match="check_violation") as failed:
        database.rows(fail_once_with(url, "check_violation"))
    assert not isinstance(failed.value, Unavailable)


def test_migrate_is_not_named_as_the_cure_for_a_missing_table_of_the_hosts(url):
    with Database(url, timeout=60) as database, pytest.raises(HoldkeeperError, match="jobs") as failed:
        database.rows("SELECT FROM jobs")
    assert "migrate" not in str(failed.value)


@pytest.mark.parametrize("message", ["no such database: ledger", "no such user"])
def test_a_name_that_a_pooler_does_not_know_is_no_outage(message):
    failure = connect_failure(psycopg.OperationalError(f"connection failed: FATAL:  {message}"), "DATABASE_URL")
    assert not isinstance(failure, Unavailable) and "correct DATABASE_URL" in str(failure)
