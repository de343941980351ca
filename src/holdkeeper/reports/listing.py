"""Lists for the HTTP API: up to `limit` rows that follow a cursor, of the names that begin with one of `prefixes`."""

import re
from collections.abc import Sequence
from typing import Any
from uuid import UUID

from holdkeeper.db.connection import Database
from holdkeeper.db.results import (
    BALANCE_QUERY,
    GRANT_COLUMNS,
    accepted,
    budget_from_view,
    budgets_query,
    grant_from_view,
    hold_from_view,
)
from holdkeeper.errors import InvalidInput
from holdkeeper.events.message import Event
from holdkeeper.model import Budget, Grant, Hold
from holdkeeper.policy.selection import Selection
from holdkeeper.reports.finance import Report, Row
from holdkeeper.values import to_optional_text, to_text

_BAD_CURSOR = "after must be the cursor that the page before gave."


def open_holds(database: Database, selection: Selection) -> list[Hold]:
    """One more than the selection's limit, if there is one."""
    return [hold_from_view(row) for row in database.rows(*selection.query(), needs="ledger")]


def holds_outside(database: Database, ids: Sequence[UUID], prefixes: Sequence[str]) -> set[UUID]:
    """Those of the ids that no hold inside the prefixes has."""
    query = "SELECT hold_id FROM holdkeeper.holds WHERE hold_id = ANY (%s) AND tenant ^@ ANY (%s::text[])"
    return set(ids) - {row["hold_id"] for row in database.rows(query, [list(ids), list(prefixes)], needs="ledger")}


def budgets(database: Database, prefixes: Sequence[str], after: str | None, limit: int) -> list[Budget]:
    """`prefixes` must be sorted, and not overlap. A query for each reads just its own part of the index."""
    rows: list[dict[str, Any]] = []
    for prefix in prefixes:
        if len(rows) < limit:
            rows += database.rows(*budgets_query(prefix, after, limit - len(rows)), needs="ledger")
    return [budget_from_view(row) for row in rows]


def defaults(database: Database, prefixes: Sequence[str], after: str | None, limit: int) -> list[dict[str, Any]]:
    return database.rows(
        """SELECT prefix, settings FROM holdkeeper.defaults
           WHERE prefix ^@ ANY (%s::text[]) AND (prefix COLLATE "C" <= %s::text) IS NOT TRUE
           ORDER BY prefix COLLATE "C" LIMIT %s""",
        [[to_text(prefix, "prefix") for prefix in prefixes], to_optional_text(after, "after"), limit],
        needs="ledger",
    )


def grants(database: Database, tenant: str, after: str | None, limit: int) -> list[tuple[str, Grant]]:
    """Each with its cursor."""
    if after is not None and not re.fullmatch("[0-9]{1,9}", after):
        raise InvalidInput(_BAD_CURSOR)
    rows = database.rows(
        f"SELECT number, {GRANT_COLUMNS} FROM holdkeeper.grants WHERE tenant = %s AND number > %s ORDER BY 1 LIMIT %s",
        [to_text(tenant, "tenant"), int(after or 0), limit],
        needs="ledger",
    )
    if not rows:  # this raises for an unknown tenant
        accepted(database.rows(BALANCE_QUERY, [tenant])[0]["answer"])
    return [(str(row.pop("number")), grant_from_view(row)) for row in rows]


def events(
    database: Database, prefixes: Sequence[str], tenant: str | None, type: str | None, after: str | None, limit: int
) -> list[dict[str, Any]]:
    """The newest first. The cursor is an event's id, since its `seq` would tell how many events others have had."""
    filters = {"tenant = %s": tenant, "type = %s": type}
    tests: dict[str, object] = {test: to_text(value, "a filter") for test, value in filters.items() if value}
    tests["tenant ^@ ANY (%s::text[])"] = list(prefixes)

    def newest(columns: str, chosen: dict[str, object], most: int) -> list[dict[str, Any]]:
        query = f"SELECT {columns} FROM holdkeeper.events WHERE {' AND '.join(chosen)} ORDER BY seq DESC LIMIT %s"
        return database.rows(query, [*chosen.values(), most], needs="ledger")

    if after is not None:
        if not (passed := newest("seq", tests | {"id::text = %s": to_text(after, "after")}, 1)):
            raise InvalidInput(_BAD_CURSOR)
        tests["seq < %s"] = passed[0]["seq"]
    rows = newest("id, at, type, tenant, data, delivery", tests, limit)
    return [row | {"text": Event(row["id"], row["at"], row["type"], row["data"]).sentence()} for row in rows]


def part_of(database: Database, report: Report[Row], column: str, after: str | None, limit: int) -> list[Row]:
    """For a report that is sorted by `column`, with its null last."""
    rows = database.rows(
        f"""SELECT * FROM ({report.sql}) report WHERE ({column} COLLATE "C" <= %(after)s::text) IS NOT TRUE
            ORDER BY ordinality LIMIT %(limit)s""",
        report.params | {"after": to_optional_text(after, "after"), "limit": limit},
        needs="ledger",
    )
    return list(report.read(rows))
