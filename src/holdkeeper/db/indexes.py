"""Build the missing indexes of large tables without blocking writes.

This comes ahead of the migration's transaction, in which calls wait. So that transaction builds only small indexes,
and its new logic never runs without the large ones.
"""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from psycopg import errors, sql

from holdkeeper.db.repair import Part, missing_parts, rehearse
from holdkeeper.db.scripts import Scripts
from holdkeeper.db.session import Connection, Session
from holdkeeper.errors import Unavailable

_LOCK_KEY = int.from_bytes(b"hk index")
_LARGE_TABLE_BYTES = 1 << 20
_LONGEST_WAIT = "1min"  # for the transactions that were open when a build began; nothing waits behind it
_POLL_SECONDS = 0.2

# A killed migrate loses the lock while the server goes on with its build, so this also looks for running builds.
_TAKE_TURN = f"""
    SELECT WHERE pg_try_advisory_xact_lock({_LOCK_KEY}) AND NOT EXISTS (
        SELECT FROM pg_stat_progress_create_index JOIN pg_locks USING (pid) JOIN pg_class ON pg_class.oid = relation
        WHERE datname = current_database() AND relnamespace = 'holdkeeper'::regnamespace)
"""


def slow_indexes(connection: Connection, scripts: Scripts) -> list[Part]:
    """Those that a large table lacks, or has only as the invalid remains of a build."""
    query = """SELECT relname FROM pg_class
               WHERE relnamespace = 'holdkeeper'::regnamespace AND relkind = 'r' AND pg_relation_size(oid) >= %s"""
    large = {name for (name,) in connection.execute(query, [_LARGE_TABLE_BYTES])}
    missing = missing_parts(connection, rehearse(connection, scripts), scripts.host) if large else []
    return [part for part in missing if part.kind == "index" and part.relation in large]


def build_indexes(session: Session, lock_holder: Connection, indexes: list[Part], owner: str | None) -> None:
    """A build cannot be in a transaction, so a second connection holds the lock by which nodes take turns."""
    connection, settings = session.connection, {"statement_timeout": "0", "lock_timeout": _LONGEST_WAIT}
    if owner and connection.execute("SELECT WHERE NOT pg_has_role(%s, 'USAGE')", [owner]).rowcount:
        settings["role"] = owner
    with _turn_to_build(lock_holder), _session_settings(session, settings):
        for index in indexes:
            try:
                _build(connection, index)
            except errors.LockNotAvailable:
                raise Unavailable(
                    f"An open transaction keeps {index} from being built, so nothing was migrated; "
                    "end it, then migrate again."
                ) from None


def _build(connection: Connection, index: Part) -> None:
    is_valid = """SELECT FROM pg_index JOIN pg_class ON oid = indexrelid
                  WHERE relnamespace = 'holdkeeper'::regnamespace AND relname = %s AND indisvalid"""
    if connection.execute(is_valid, [index.name]).rowcount:  # another node had its turn first
        return
    connection.execute(sql.SQL("DROP INDEX CONCURRENTLY IF EXISTS {}").format(sql.Identifier("holdkeeper", index.name)))
    with suppress(errors.UndefinedColumn):  # the migration adds that column, and then the index
        connection.execute(index.definition.replace(" INDEX ", " INDEX CONCURRENTLY ", 1))


@contextmanager
def _turn_to_build(connection: Connection) -> Iterator[None]:
    """Poll for the lock. A blocked statement would hold up another node's build, and take a pooler's connection."""
    while True:
        with connection.transaction():
            connection.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
            connection.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
            if connection.execute(_TAKE_TURN).rowcount:
                yield
                return
        time.sleep(_POLL_SECONDS)


@contextmanager
def _session_settings(session: Session, settings: Mapping[str, str]) -> Iterator[None]:
    connection = session.connection
    if not session.is_direct():  # a pooler would pass these settings on to its other clients
        yield
        return
    for name, value in settings.items():
        connection.execute("SELECT set_config(%s, %s, false)", [name, value])
    try:
        yield
    finally:
        if not connection.broken:
            connection.execute("; ".join(f"RESET {name}" for name in settings))
