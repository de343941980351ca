"""Install, upgrade or repair the schema, in one transaction. Only the indexes of large tables are built ahead of it.

Numbered migrations change tables. The other SQL files always show today's logic. They are run again whenever they
have changed, or the schema has lost a part.
"""

import hashlib
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from psycopg import errors

from holdkeeper.db import schema
from holdkeeper.db.connection import Database
from holdkeeper.db.indexes import build_indexes, slow_indexes
from holdkeeper.db.repair import data_gone, present_parts, rehearse, repair_tables
from holdkeeper.db.roles import RoleChanges
from holdkeeper.db.scripts import Scripts
from holdkeeper.db.session import Connection, Session
from holdkeeper.db.survey import Installation, check_gateway_columns, survey
from holdkeeper.errors import SchemaError, Unavailable

_LOCK_KEY = int.from_bytes(b"holdkeep")
_MOST_SECONDS = 24 * 3600
# Live traffic queues behind a migration that waits for a table, so it waits briefly, and tries several times.
_LOCK_WAIT = "500ms"
_ATTEMPTS = 6
_PAUSE_SECONDS = 0.5


@dataclass(frozen=True, slots=True)
class MigrationReport:
    kind: schema.Kind
    version: int
    changed: bool
    previous_version: int  # 0 if nothing was installed


def migrate(
    database: Database,
    *,
    grant_app: Sequence[str] = (),
    grant_daemon: Sequence[str] = (),
    grant_spender: Sequence[str] = (),
    grant_reader: Sequence[str] = (),
    revoke: Sequence[str] = (),
) -> MigrationReport:
    roles = RoleChanges(revoke, app=grant_app, daemon=grant_daemon, spender=grant_spender, reader=grant_reader)
    # An outage shows within the usual time; the migration itself may take long.
    database.rows("SELECT 1", needs="nothing")
    with database.session(time.monotonic() + _MOST_SECONDS, "nothing", is_extra=True) as session:
        connection, has_built_indexes = session.connection, False
        for _ in range(_ATTEMPTS):
            try:
                has_built_indexes |= _prepare(database, session)
                with _transaction(connection) as found:
                    report = _migrate(connection, found, roles)
                return replace(report, changed=True) if has_built_indexes else report
            except (errors.LockNotAvailable, errors.DeadlockDetected):
                time.sleep(_PAUSE_SECONDS)
            except errors.DependentObjectsStillExist as error:
                dependents = "; ".join((error.diag.message_detail or str(error)).splitlines())
                raise SchemaError(
                    f"Nothing was migrated, since an object of yours uses a part that must be replaced ({dependents}); "
                    "drop that object, migrate, and create it again."
                ) from error
    raise Unavailable("An open transaction is using the ledger, so nothing was migrated; end it, then migrate again.")


@contextmanager
def _transaction(connection: Connection) -> Iterator[Installation]:
    """One migration at a time, acting as the schema's owner."""
    with connection.transaction():
        connection.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
        # A migration whose client has vanished must not keep its locks.
        connection.execute("SET LOCAL idle_in_transaction_session_timeout = '30s'")
        # The role's own limits are meant for its ordinary queries.
        connection.execute("SET LOCAL statement_timeout = 0; SET LOCAL lock_timeout = 0")
        connection.execute("SELECT pg_advisory_xact_lock(%s)", [_LOCK_KEY])
        connection.execute(f"SET LOCAL lock_timeout = '{_LOCK_WAIT}'")
        found = survey(connection)
        connection.execute("SET LOCAL search_path = pg_catalog, pg_temp")
        if found.owner:  # or the new functions of a superuser's upgrade would run as a superuser
            connection.execute("SELECT set_config('role', %s, true) WHERE pg_has_role(%s, 'MEMBER')", [found.owner] * 2)
        # The files refer to each other in both directions.
        connection.execute("SET LOCAL check_function_bodies = off")
        yield found


def _prepare(database: Database, session: Session) -> bool:
    """Make what changes no behaviour, and so can stay if the migration then fails. True if that included indexes."""
    connection = session.connection
    with _transaction(connection) as found:
        scripts = Scripts(found.kind, found.host_schema)
        if not 0 < found.version <= schema.VERSION or _is_up_to_date(connection, found, scripts):
            return False
        _run(connection, scripts.migrations(found.version, stage=".before"))
        indexes = slow_indexes(connection, scripts)
    if indexes:
        with database.connection(_MOST_SECONDS, "nothing") as lock_holder:
            build_indexes(session, lock_holder, indexes, found.owner)
    return bool(indexes)


def _is_up_to_date(connection: Connection, found: Installation, scripts: Scripts) -> bool:
    return found.version == schema.VERSION and found.fingerprint == _fingerprint(connection, scripts)


def _migrate(connection: Connection, found: Installation, roles: RoleChanges) -> MigrationReport:
    if found.version > schema.VERSION:
        schema.check_version(found.version, found.oldest_client)
        if roles.names:
            raise SchemaError("A newer release has migrated this database; grant roles with that release.")
        return MigrationReport(found.kind, found.version, False, found.version)
    if found.kind == "gateway":
        check_gateway_columns(connection, found.host_schema)
    roles.check(connection, found.kind)

    scripts = Scripts(found.kind, found.host_schema)
    changed = not _is_up_to_date(connection, found, scripts)
    if changed:
        _update_tables(connection, scripts, found.version)
        _run(connection, scripts.logic())
        connection.execute("DELETE FROM holdkeeper.installation")
        connection.execute(
            """INSERT INTO holdkeeper.installation (kind, host_schema, version, oldest_client, functions_sha256)
               VALUES (%s, %s, %s, %s, %s)""",
            [found.kind, found.host_schema, schema.VERSION, schema.OLDEST_CLIENT, _fingerprint(connection, scripts)],
        )
    if changed or roles.names:
        roles.apply(connection, scripts)
        connection.execute("SELECT holdkeeper.commit_durably()")
    return MigrationReport(found.kind, schema.VERSION, changed, found.version)


def _update_tables(connection: Connection, scripts: Scripts, version: int) -> None:
    if not version:
        _run(connection, scripts.migrations(version))
        return
    wanted = rehearse(connection, scripts)
    _stop_traffic(connection, scripts.host)
    try:
        _run(connection, scripts.migrations(version))
    except (errors.UndefinedTable, errors.UndefinedColumn) as error:
        raise data_gone([f"a table or a column ({error.diag.message_primary})"]) from error
    repair_tables(connection, wanted, scripts.host)


def _stop_traffic(connection: Connection, host: str) -> None:
    """Take the locks that calls and reads begin with, so that they wait without holding one that we need."""
    connection.execute("LOCK TABLE holdkeeper.installation")
    views = """SELECT format('%%I.%%I', schemaname, viewname) FROM pg_views
               WHERE (schemaname = 'holdkeeper' OR schemaname = %s AND viewname IN ('cost_ledger', 'cost_ledger_hold'))
                 AND viewowner = current_user"""
    for (view,) in connection.execute(views, [host]).fetchall():
        # This only locks the view. LOCK would lock its tables too, and deadlock with readers of the other views.
        connection.execute(f"ALTER VIEW {view} OWNER TO CURRENT_USER")


def _fingerprint(connection: Connection, scripts: Scripts) -> str:
    """A hash of this release's SQL and of the names of the schema's parts. It changes when either does."""
    contents = scripts.logic(), scripts.privileges(), present_parts(connection, scripts.host)
    return hashlib.sha256(ascii(contents).encode()).hexdigest()


def _run(connection: Connection, scripts: list[str]) -> None:
    for script in scripts:
        connection.execute(script)
