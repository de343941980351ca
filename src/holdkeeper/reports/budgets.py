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

# Without a cap there is no fullness. A cap of 0 or less leaves nothing to divide by.
_FULLNESS = """CASE WHEN cap > 0 THEN (cap - available) / cap
                    WHEN available < 0 THEN 'Infinity' WHEN available = 0 THEN 1 WHEN available > 0 THEN 0 END"""


def list_budgets(database: Database) -> list[BudgetReport]:
    return database.rows("SELECT * FROM holdkeeper.budgets ORDER BY tenant", needs="ledger")


def fullest_budgets(database: Database, *, containing: str = "", limit: int, offset: int = 0) -> list[BudgetReport]:
    """By the share of the cap that is spent or held, and unlimited ones last. `containing` is part of the name."""
    return database.rows(
        f"""SELECT * FROM holdkeeper.budgets WHERE strpos(lower(tenant COLLATE "default"), lower(%s::text)) > 0
            ORDER BY {_FULLNESS} DESC NULLS LAST, tenant LIMIT %s OFFSET %s""",
        [to_text(containing, "a name"), limit, offset],
        needs="ledger",
    )


def settings(database: Database, tenant: str) -> dict[str, Any] | None:
    """What `set_budget` can change, or None if there is no such budget. A prepaid one's cap is not a setting."""
    rows = database.rows(
        """SELECT CASE WHEN NOT prepaid THEN cap END AS cap, period, timezone, "also"
           FROM holdkeeper.budgets WHERE tenant = %s""",
        [to_text(tenant, "tenant")],
        needs="ledger",
    )
    return rows[0] if rows else None


def find_budget(database: Database, tenant: str) -> BudgetReport:
    """`binds` is the budget with least available of this one and those that it `counts_against`."""
    [found] = database.rows("SELECT * FROM holdkeeper.balance(%s::text)", [to_text(tenant, "tenant")], needs="ledger")
    raise_refusal(found["status"], found["message"])
    own, *others = database.rows(
        """SELECT * FROM holdkeeper.budgets WHERE tenant = ANY ((SELECT holdkeeper.reach(ARRAY[%(tenant)s]))::text[])
           ORDER BY tenant <> %(tenant)s, tenant""",
        {"tenant": tenant},
    )
    limited = [budget for budget in (own, *others) if budget["available"] is not None]
    binds = min(limited, key=lambda budget: budget["available"])["tenant"] if limited else None
    return own | {"counts_against": others, "binds": binds}


def explain_budget(database: Database, tenant: str) -> BudgetReport:
    """Why is this tenant refused? The budget, and the `largest_holds` of the one that has least available."""
    found = find_budget(database, tenant)
    largest = list_holds(database, tenant=found["binds"] or tenant, largest_first=True, limit=_LARGEST_HOLDS)
    return found | {"largest_holds": largest}


def spend_by_day(database: Database, tenant: str, days: int) -> list[dict[str, Any]]:
    """The `day` and `spent` of each of a budget's latest days by its own calendar, oldest first."""
    # After a change of time zone, the last day with spend may lie ahead.
    return database.rows(
        """SELECT last_day - back AS day, coalesce(daily.spent, 0) AS spent
           FROM (SELECT greatest(holdkeeper.local_day(budget, holdkeeper.clock()),
                                 (SELECT max(day) FROM holdkeeper.daily_spend WHERE tenant = %(tenant)s)) AS last_day
                 FROM holdkeeper.budget WHERE tenant_id = %(tenant)s) latest
           CROSS JOIN generate_series(0, %(days)s::integer - 1) back
           LEFT JOIN holdkeeper.daily_spend daily ON tenant = %(tenant)s AND day = last_day - back
           ORDER BY 1""",
        {"tenant": to_text(tenant, "tenant"), "days": days},
        needs="ledger",
    )


def spend(database: Database, first_day: date, last_day: date) -> list[dict[str, Any]]:
    """Each charge once, under its own tenant, by that tenant's local days. Both days are included."""
    if first_day > last_day:
        raise InvalidInput("The first day is after the last; swap --from and --to.")
    # One attempt: `rows` would wait out an outage for as long as the query may take.
    with database.connection(_SPEND_SECONDS, "ledger") as connection:
        return connection.cursor(row_factory=dict_row).execute(_SPEND, [first_day, last_day]).fetchall()
