"""What `migrate` finds in a database, before it changes anything."""

from dataclasses import dataclass

from holdkeeper.db.repair import data_gone
from holdkeeper.db.schema import Kind
from holdkeeper.db.session import Connection
from holdkeeper.errors import SchemaError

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
class Installation:
    kind: Kind
    host_schema: str
    version: int = 0  # nothing is installed
    oldest_client: int = 0
    fingerprint: str = ""
    owner: str | None = None


def survey(connection: Connection) -> Installation:
    # Not to_regclass: its cache may not show yet what another migration did while this one waited.
    owners: dict[str, str] = dict(
        connection.execute("SELECT tablename, tableowner FROM pg_tables WHERE schemaname = 'holdkeeper'").fetchall()
    )
    if not owners:
        return _uninstalled(connection)
    query = "SELECT kind, host_schema, version, oldest_client, functions_sha256 FROM holdkeeper.installation"
    if "installation" not in owners or not (row := connection.execute(query).fetchone()):
        raise data_gone(["the row of the table holdkeeper.installation"])
    kind, host_schema, version, oldest_client, fingerprint = row
    return Installation(kind, host_schema, version, oldest_client, fingerprint, owners["installation"])


def _uninstalled(connection: Connection) -> Installation:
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
        return Installation("gateway", host)
    if has_cost_ledger:
        raise SchemaError(
            "A table cost_ledger exists without cost_ledger_hold; finish the gateway's own migrations, "
            "or use another database."
        )
    if encoding != "UTF8":
        raise SchemaError(f"This database's encoding is {encoding}; create one with ENCODING 'UTF8' for the ledger.")
    return Installation("ledger", host)


def check_gateway_columns(connection: Connection, host: str) -> None:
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
