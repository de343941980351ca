"""A policy that is one SQL query. It lives in a worker, like any other."""

import math
import re
from collections.abc import Mapping
from typing import Any
from uuid import UUID

from psycopg.conninfo import make_conninfo

from holdkeeper.db.connection import Connection, Database
from holdkeeper.errors import InvalidInput
from holdkeeper.model import Hold, Keep, Release, Settle

# In order: a string or a comment; what the driver reads; any other percent sign.
_PERCENT_SIGNS = re.compile(r"""('[^']*'|"[^"]*"|--[^\n]*|/\*.*?\*/)|(%%|%\(\w+\)s)|%""", re.DOTALL)


def _for_driver(query: str) -> str:
    """Let the file be plain SQL, with `LIKE 'job:%'` as it is anywhere else."""
    return _PERCENT_SIGNS.sub(lambda found: found[2] or re.sub("%%?", "%%", found[0]), query)


class SqlPolicy:
    def __init__(self, query: str, options: Mapping[str, str], timeout: float) -> None:
        self._query = _for_driver(query)
        self._timeout = timeout
        self._database = Database(make_conninfo("", **options), timeout=timeout + 5, retry=False)
        nobody = UUID(int=0)
        self._database.run(lambda connection: self._fetch(connection, None, None, nobody, most_rows=0))

    def decide(self, hold: Hold) -> object:
        rows = self._database.run(
            lambda connection: self._fetch(connection, hold.reference, hold.tenant, hold.id, most_rows=2)
        )
        match rows:
            case [] | [("keep", _)]:
                return Keep()
            case [("release", _)]:
                return Release()
            case [("settle", amount)]:
                return Settle(amount)
        return rows

    def _fetch(
        self, connection: Connection, reference: str | None, tenant: str | None, hold_id: UUID, most_rows: int
    ) -> list[tuple[Any, ...]]:
        # A cursor takes one query and nothing else, and declaring it checks the query without running it.
        with connection.transaction(force_rollback=True), connection.cursor("policy") as cursor:
            # Just past the worker's own limit, so that the query does not outlive the worker.
            limit_ms = math.ceil(self._timeout * 1000) + 200
            connection.execute(f"SET TRANSACTION READ ONLY; SET LOCAL statement_timeout = {limit_ms}")
            cursor.execute(self._query, {"reference": reference, "tenant": tenant, "hold_id": str(hold_id)})
            if len(cursor.description or ()) != 2:
                raise InvalidInput("the query must return two columns, decision and amount")
            return cursor.fetchmany(most_rows) if most_rows else []
