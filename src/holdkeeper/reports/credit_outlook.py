"""What is coming for a prepaid budget: its next expiry, and the terms of its next renewal."""

from collections.abc import Mapping
from datetime import UTC
from typing import Any

from holdkeeper.db.connection import Database
from holdkeeper.model import Allowance

ALLOWANCE_QUERY = """
    SELECT amount, every, rollover, starts_at AS start, category, priority FROM holdkeeper.credit_account,
        jsonb_to_record(allowance) terms(amount numeric, every text, rollover numeric, category text, priority integer)
    WHERE tenant_id = %s AND allowance IS NOT NULL
"""

# A grant's own expiry would mislead, since a renewal may carry it on. So this asks the ledger what it would do.
# Each renewal on the way takes time to work out, so it looks only so many ahead.
_NEXT_EXPIRY = """
    SELECT trim_scale(sum(due.amount)) AS amount, due.at
    FROM (SELECT holdkeeper.clock() AS now) clock,
         holdkeeper.budget JOIN holdkeeper.credit_account account USING (tenant_id),
         holdkeeper.due_moves(
             budget, coalesce(greatest(now, account.renews_at) + %s * ('1 ' || (allowance ->> 'every'))::interval,
                              '9001-01-01Z')) due
    WHERE budget.tenant_id = %s AND due.kind IN ('expired', 'kept') AND due.at > now
    GROUP BY due.at ORDER BY due.at LIMIT 1
"""


def allowance_from(row: Mapping[str, Any]) -> Allowance:
    return Allowance(**{**row, "start": row["start"].astimezone(UTC)})


def allowance(database: Database, tenant: str) -> Allowance | None:
    """None if there is none, or it has been stopped."""
    return next(map(allowance_from, database.rows(ALLOWANCE_QUERY, [tenant], needs="ledger")), None)


def _next_expiry(database: Database, tenant: str) -> dict[str, Any] | None:
    """The `amount` that expires next if nothing more is spent, and `at` what time. It looks 366 renewals ahead."""
    for renewals in (3, 366):  # the short look usually finds it
        if rows := database.rows(_NEXT_EXPIRY, [renewals, tenant], needs="ledger"):
            return rows[0]
    return None


def with_outlook(database: Database, budget: dict[str, Any]) -> dict[str, Any]:
    """A budget's report, with its `allowance` and `next_expiry` if it is prepaid."""
    if not budget["prepaid"]:
        return budget
    tenant = budget["tenant"]
    return budget | {"allowance": allowance(database, tenant), "next_expiry": _next_expiry(database, tenant)}
