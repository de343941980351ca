"""What the support page shows of one budget, besides its balance and the reports that commands share."""

from datetime import date
from decimal import Decimal
from typing import Any

from holdkeeper.db.connection import Database
from holdkeeper.values import to_text

_GRANT_PARTS = ("amount", "used", "expired", "taken_back", "remaining")


def calendar(database: Database, tenant: str, timezone: str | None = None) -> dict[str, Any] | None:
    """A `timezone`, and the day that is `today` there.

    If no zone is given, it takes the budget's stored one, which a deleted budget keeps. None if there is neither.
    """
    rows = database.rows(
        """SELECT timezone, (holdkeeper.clock() AT TIME ZONE timezone)::date AS today
           FROM coalesce(%s, (SELECT timezone FROM holdkeeper.budget WHERE tenant_id = %s)) timezone
           WHERE timezone IS NOT NULL""",
        [timezone, to_text(tenant, "tenant")],
        needs="ledger",
    )
    return rows[0] if rows else None


def daily_spend(database: Database, tenant: str, first: date, last: date) -> dict[date, Decimal]:
    """Oldest first, and without the days that add up to 0."""
    query = "SELECT day, spent FROM holdkeeper.daily_spend_report(%s, %s, %s)"
    return {row["day"]: row["spent"] for row in database.rows(query, [tenant, first, last], needs="ledger")}


def has_more_charges(database: Database, tenant: str, first: date, last: date, *, than: int) -> bool:
    query = "SELECT holdkeeper.count_charges(%s, %s, %s, %s::integer) AS charges"
    [row] = database.rows(query, [tenant, first, last, than + 1], needs="ledger")
    return bool(row["charges"] > than)


def daily_refusals(database: Database, tenant: str, *, limit: int, offset: int) -> list[dict[str, Any]]:
    """Newest first."""
    query = """SELECT day, refused, observed FROM holdkeeper.refusals WHERE tenant = %s
               ORDER BY day DESC LIMIT %s OFFSET %s"""
    return database.rows(query, [tenant, limit, offset], needs="ledger")


def grants(database: Database, tenant: str, *, limit: int, offset: int) -> list[dict[str, Any]]:
    """Those with credit left come first, the soonest to expire at the top. Then the rest, newest first.

    Each row also has the totals of all the grants, such as `total_used`.
    """
    totals = ", ".join(f"sum({part}) OVER () AS total_{part}" for part in _GRANT_PARTS)
    return database.rows(
        f"""SELECT *, {totals} FROM holdkeeper.grants WHERE tenant = %s
            ORDER BY remaining > 0 DESC, CASE WHEN remaining > 0 THEN expires_at END, number DESC
            LIMIT %s OFFSET %s""",
        [tenant, limit, offset],
        needs="ledger",
    )
