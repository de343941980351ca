"""What is coming for a prepaid budget: its next expiry, and the terms of its next renewal."""

from decimal import Decimal
from typing import Any

from holdkeeper.db.connection import Database

_ALLOWANCE = """
    SELECT allowance AS terms, starts_at AS start FROM holdkeeper.credit_account
    WHERE tenant_id = %s AND allowance IS NOT NULL
"""

# A grant's own expiry would mislead, since a renewal may carry it on. So this asks the ledger what it would do.
# That costs a little for each renewal, so it looks only a year ahead.
_NEXT_EXPIRY = """
    SELECT trim_scale(sum(due.amount)) AS amount, due.at
    FROM (SELECT holdkeeper.clock() AS now) clock, holdkeeper.budget,
         holdkeeper.due_moves(budget, now + interval '366 days') due
    WHERE budget.tenant_id = %s AND due.kind IN ('expired', 'kept') AND due.at > now
    GROUP BY due.at ORDER BY due.at LIMIT 1
"""


def allowance(database: Database, tenant: str) -> dict[str, Any] | None:
    """As `set_allowance` takes it. None if there is none, or it has been stopped."""
    for row in database.rows(_ALLOWANCE, [tenant], needs="ledger"):
        terms = row["terms"]
        return {
            "amount": Decimal(terms["amount"]),
            "every": terms["every"],
            "rollover": Decimal(terms["rollover"]),
            "start": row["start"],
            "category": terms.get("category"),
            "priority": terms["priority"],
        }
    return None


def next_expiry(database: Database, tenant: str) -> dict[str, Any] | None:
    """The `amount` that expires next if nothing more is spent, and `at` what time. None if none does within a year."""
    return next(iter(database.rows(_NEXT_EXPIRY, [tenant], needs="ledger")), None)


def with_outlook(database: Database, budget: dict[str, Any]) -> dict[str, Any]:
    """A budget's report, with its `allowance` and `next_expiry` if it is prepaid."""
    if not budget["prepaid"]:
        return budget
    tenant = budget["tenant"]
    return budget | {"allowance": allowance(database, tenant), "next_expiry": next_expiry(database, tenant)}
