"""Budgets and their spend."""

from datetime import date
from typing import Any, TypeAlias

from psycopg.rows import dict_row

from holdkeeper.db.connection import Database
from holdkeeper.db.results import raise_refusal
from holdkeeper.errors import InvalidInput
from holdkeeper.reports.holds import list_holds
from holdkeeper.values import to_text

# A row of the view holdkeeper.budgets: a Balance, with `tenant` and the budget's settings.
BudgetReport: TypeAlias = dict[str, Any]

_LARGEST_HOLDS = 10
_SPEND_SECONDS = 3600

_SPEND = """
    SELECT tenant_id AS tenant, trim_scale(sum(amount)) AS spent, count(*) AS charges FROM holdkeeper.charge
    WHERE day BETWEEN %s AND %s GROUP BY tenant_id ORDER BY tenant_id COLLATE "C"
"""


def list_budgets(database: Database) -> list[BudgetReport]:
    return database.rows("SELECT * FROM holdkeeper.budgets ORDER BY tenant", needs="ledger")


def explain_budget(database: Database, tenant: str) -> BudgetReport:
    """Why is this tenant refused? `binds` is the budget with least available of those that its holds count against."""
    [found] = database.rows("SELECT * FROM holdkeeper.balance(%s::text)", [to_text(tenant, "tenant")], needs="ledger")
    raise_refusal(found["status"], found["message"])
    own, *others = database.rows(
        """SELECT * FROM holdkeeper.budgets WHERE tenant = ANY ((SELECT holdkeeper.reach(ARRAY[%(tenant)s]))::text[])
           ORDER BY tenant <> %(tenant)s, tenant""",
        {"tenant": tenant},
    )
    limited = [budget for budget in (own, *others) if budget["available"] is not None]
    binds = min(limited, key=lambda budget: budget["available"])["tenant"] if limited else None
    largest = list_holds(database, tenant=binds or tenant, largest_first=True, limit=_LARGEST_HOLDS)
    return own | {"counts_against": others, "binds": binds, "largest_holds": largest}


def spend(database: Database, first_day: date, last_day: date) -> list[dict[str, Any]]:
    """Each charge once, under its own tenant, by that tenant's local days. Both days are included."""
    if first_day > last_day:
        raise InvalidInput("The first day is after the last; swap --from and --to.")
    # One attempt: `rows` would wait out an outage for as long as the query may take.
    with database.connection(_SPEND_SECONDS, "ledger") as connection:
        return connection.cursor(row_factory=dict_row).execute(_SPEND, [first_day, last_day]).fetchall()
