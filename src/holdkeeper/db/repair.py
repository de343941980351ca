"""Find what has been dropped from the schema, and put back whatever holds no data.

Only the migrations say what the tables should be. So they are run in a scratch schema, which is compared with the real
one and rolled back.
"""

import re
from dataclasses import dataclass, replace

from psycopg import sql

from holdkeeper.db.scripts import FOLDER, Scripts
from holdkeeper.db.session import Connection
from holdkeeper.errors import SchemaError

_PARTS = (FOLDER / "parts.sql").read_text("utf-8")
_SCRATCH = "holdkeeper_rehearsal"
# Their rows only coordinate what is running just now.
_TABLES_WITHOUT_DATA = ("budget_links", "daemon", "expiry_failure", "turn", "webhook")


@dataclass(frozen=True, slots=True)
class Part:
    kind: str  # such as "table", "column" or "index"
    relation: str
    name: str
    definition: str  # the statement that makes it

    @property
    def holds_data(self) -> bool:
        return self.kind in ("table", "column") and self.relation not in _TABLES_WITHOUT_DATA

    def __str__(self) -> str:
        table = f"the table holdkeeper.{self.relation}"
        return table if self.kind == "table" else f"the {self.kind} {self.name} of {table}"


def present_parts(connection: Connection, host: str) -> list[tuple[str, ...]]:
    """The kind, relation and name of each part. Reading them waits for no table."""
    query = f"SELECT kind, relation, name FROM ({_PARTS}) parts"
    return sorted(connection.execute(query, {"schema": "holdkeeper", "host": host, "definitions": False}))


def rehearse(connection: Connection, scripts: Scripts) -> list[Part]:
    """The parts that the migrations make, in an order in which they can be made again."""
    with connection.transaction(force_rollback=True):
        for script in replace(scripts, host=_SCRATCH).migrations(after=0):
            connection.execute(re.sub(r"\bholdkeeper\b", _SCRATCH, script))
        query = f"SELECT kind, relation, name, definition FROM ({_PARTS}) parts ORDER BY place"
        rows = connection.execute(query, {"schema": _SCRATCH, "host": _SCRATCH, "definitions": True}).fetchall()
    return [
        Part(kind, relation, name, definition.replace(_SCRATCH, "holdkeeper"))
        for kind, relation, name, definition in rows
        if definition
    ]


def missing_parts(connection: Connection, wanted: list[Part], host: str) -> list[Part]:
    present = set(present_parts(connection, host))
    return [part for part in wanted if (part.kind, part.relation, part.name) not in present]


def repair_tables(connection: Connection, wanted: list[Part], host: str) -> None:
    missing = missing_parts(connection, wanted, host)
    lost_tables = {part.relation for part in missing if part.kind == "table"}
    lost = [part for part in missing if part.holds_data and (part.kind == "table" or part.relation not in lost_tables)]
    if lost:
        raise data_gone([str(part) for part in lost])
    for part in missing:
        if part.kind == "index":  # an interrupted build leaves an invalid one
            connection.execute(sql.SQL("DROP INDEX IF EXISTS {}").format(sql.Identifier("holdkeeper", part.name)))
        connection.execute(part.definition)


def data_gone(names: list[str]) -> SchemaError:
    return SchemaError(
        f"This database has lost {', '.join(names)}, and migrate cannot bring data back; restore it from a backup."
    )
