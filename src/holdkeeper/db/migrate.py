"""Install or upgrade the schema, in one transaction.

Numbered migrations change tables. The other SQL files always show today's logic, and are run again when they change.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files

from psycopg import sql

from holdkeeper.db import schema
from holdkeeper.db.connection import Database
from holdkeeper.db.session import Connection
from holdkeeper.errors import InvalidInput, SchemaError
from holdkeeper.values import to_text

_SQL = files("holdkeeper.db") / "sql"
_LOCK_KEY = int.from_bytes(b"holdkeep")
_MOST_SECONDS = 3600

# What the sweeper uses of a gateway's table, with the type where it matters.
_GATEWAY_COLUMNS = {
    "id": "uuid",
    "tenant_id": None,
    "estimated_usd": "numeric",
    "state": None,
    "expires_at": "timestamp with time zone",
    "refunded_at": None,
    "refund_reason": None,
}


@dataclass(frozen=True, slots=True)
class MigrationReport:
    kind: schema.Kind
    version: int
    changed: bool


def migrate(database: Database, *, grant_app: Sequence[str] = (), grant_daemon: Sequence[str] = ()) -> MigrationReport:
    app_roles, daemon_roles = _role_names(grant_app), _role_names(grant_daemon)
    # An outage shows within the usual time; the migration itself may take long.
    database.rows("SELECT 1", needs="nothing")
    with database.connection(_MOST_SECONDS, "nothing") as connection, connection.transaction():
        connection.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
        # A migration whose client has vanished must not keep its locks.
        connection.execute("SET LOCAL idle_in_transaction_session_timeout = '30s'")
        connection.execute("SELECT pg_advisory_xact_lock(%s)", [_LOCK_KEY])
        # While it waits for a table, live traffic queues behind it.
        connection.execute("SET LOCAL lock_timeout = '5s'")
        return _migrate(connection, app_roles, daemon_roles)


def _migrate(connection: Connection, app_roles: list[str], daemon_roles: list[str]) -> MigrationReport:
    # Not to_regclass, which may answer from a cache that is older than the migration just waited for.
    owner = connection.execute(
        "SELECT tableowner FROM pg_tables WHERE (schemaname, tablename) = ('holdkeeper', 'installation')"
    ).fetchone()
    if owner is None:
        kind, host = _survey(connection)
        version, oldest_client, installed_sha256 = 0, 0, ""
    else:
        [(kind, host, version, oldest_client, installed_sha256)] = connection.execute(
            "SELECT kind, host_schema, version, oldest_client, functions_sha256 FROM holdkeeper.installation"
        ).fetchall()
    if version > schema.VERSION:
        schema.check_version(version, oldest_client)
        if app_roles or daemon_roles:
            raise SchemaError("A newer release has migrated this database; grant roles with that release.")
        return MigrationReport(kind, version, changed=False)
    if kind == "gateway":
        _check_gateway_columns(connection, host)

    def run(script: str) -> None:
        connection.execute(script.replace("@host@", sql.Identifier(host).as_string(connection)))

    connection.execute("SET LOCAL search_path = pg_catalog, pg_temp")
    if owner:  # or the new functions of a superuser's upgrade would run as a superuser
        connection.execute("SELECT set_config('role', %s, true) WHERE pg_has_role(%s, 'MEMBER')", owner * 2)
    # The files refer to each other in both directions.
    connection.execute("SET LOCAL check_function_bodies = off")
    for number in range(version + 1, schema.VERSION + 1):
        for part in ("common", kind):
            if (migration := _SQL / "migrations" / f"{number:03}.{part}.sql").is_file():
                run(migration.read_text("utf-8"))

    functions = [
        file.read_text("utf-8")
        for folder in ("common", kind)
        for file in sorted((_SQL / folder).iterdir(), key=lambda file: file.name)
    ]
    privileges = (_SQL / "privileges.sql").read_text("utf-8")
    sha256 = hashlib.sha256("".join([*functions, privileges]).encode()).hexdigest()
    changed = version < schema.VERSION or sha256 != installed_sha256
    if changed:
        for script in functions:
            run(script)
        connection.execute("DELETE FROM holdkeeper.installation")
        connection.execute(
            "INSERT INTO holdkeeper.installation VALUES (true, %s, %s, %s, %s, %s)",
            [kind, host, schema.VERSION, schema.OLDEST_CLIENT, sha256],
        )
    if changed or app_roles or daemon_roles:
        _check_roles_exist(connection, app_roles + daemon_roles)
        connection.execute(
            "SELECT holdkeeper.commit_durably(), set_config('holdkeeper.new_app_roles', %s::text[]::text, true),"
            " set_config('holdkeeper.new_daemon_roles', %s::text[]::text, true)",
            [app_roles, daemon_roles],
        )
        run(privileges)
    return MigrationReport(kind, schema.VERSION, changed)


def _survey(connection: Connection) -> tuple[schema.Kind, str]:
    """Tell a gateway's database from a fresh one, and name the schema that has, or will have, the holds."""
    [(gateway_schema, current_schema, has_cost_ledger, encoding)] = connection.execute(
        """SELECT (SELECT nspname FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
                   WHERE pg_class.oid = to_regclass('cost_ledger_hold')),
                  current_schema(), to_regclass('cost_ledger') IS NOT NULL, current_setting('server_encoding')"""
    ).fetchall()
    host = gateway_schema or current_schema
    if host is None:
        raise SchemaError("No schema on the search_path exists; create one, or correct the search_path.")
    if any(char in host for char in "$%\r\n"):  # it goes into quoted function bodies
        raise SchemaError("The schema's name has a $, a % or a line break in it; use a schema with a plainer name.")
    if gateway_schema:
        return "gateway", host
    if has_cost_ledger:
        raise SchemaError(
            "A table cost_ledger exists without cost_ledger_hold; finish the gateway's own migrations, "
            "or use another database."
        )
    if encoding != "UTF8":
        raise SchemaError(f"This database's encoding is {encoding}; create one with ENCODING 'UTF8' for the ledger.")
    return "ledger", host


def _check_gateway_columns(connection: Connection, host: str) -> None:
    types: dict[str, str] = dict(
        connection.execute(
            """SELECT attname, atttypid::regtype::text FROM pg_attribute
               WHERE attrelid = to_regclass(quote_ident(%s) || '.cost_ledger_hold') AND NOT attisdropped""",
            [host],
        ).fetchall()
    )
    missing = [
        f"{name} ({wanted})" if name in types else name
        for name, wanted in _GATEWAY_COLUMNS.items()
        if name not in types or wanted not in (None, types[name])
    ]
    if missing:
        raise SchemaError(
            f"The table cost_ledger_hold lacks {', '.join(missing)}, which the sweeper needs; "
            "apply the gateway's own migrations first."
        )


def _role_names(roles: Sequence[str]) -> list[str]:
    return [to_text(role, "a role") for role in ([roles] if isinstance(roles, str) else roles)]


def _check_roles_exist(connection: Connection, roles: list[str]) -> None:
    for role in roles:
        if not connection.execute("SELECT 1 FROM pg_roles WHERE rolname = %s::text", [role]).fetchone():
            raise InvalidInput(f"There is no role {role!r}; create it with CREATE ROLE, then migrate again.")
