"""The support page's lists of budgets. Each ranks the stored rows, and works out figures for one page of them only."""

from decimal import Decimal
from typing import Any

from holdkeeper.db.connection import Database
from holdkeeper.reports.budgets import BudgetReport, read_budgets, with_links
from holdkeeper.reports.settings import list_defaults

# A follower is unknown once no default is left for it, unless it has caps or credit of its own.
_IS_KNOWN = """CASE WHEN follows IS NULL THEN defined
                    ELSE tenant_id ^@ ANY (ARRAY(SELECT prefix FROM holdkeeper.budget_default))
                         OR own ? 'caps' OR prepaid END"""

# A budget whose cap never resets was made for one job, so it is in use only while it has a hold open.
_IS_IN_USE = """held > 0 OR (used_at > (SELECT holdkeeper.clock() - interval '7 days')
                             AND (prepaid OR settings -> 'caps' ?| '{day, week, month}'))"""

_HAS_OWN_LINK = "own ? 'also' AND own -> 'also' ? %(parent)s"
# A follower of a deleted default has the links of the next one that matches it.
_HAS_DEFAULTS_LINK = """NOT own ? 'also' AND tenant_id ^@ ANY (%(linking)s::text[])
    AND CASE WHEN follows = ANY (%(prefixes)s::text[]) THEN follows = ANY (%(linking)s::text[])
             WHEN follows IS NOT NULL THEN %(parent)s = ANY (holdkeeper.links_of(tenant_id, NULL)) END"""

# The tests of `day` against UTC are for the index: no zone is more than a day behind it.
_REFUSED_TODAY = """
    SELECT tenant_id AS tenant, refused FROM holdkeeper.refusal_count JOIN holdkeeper.budget USING (tenant_id)
    WHERE tenant_id = ANY (%s) AND day >= (SELECT holdkeeper.utc_day(holdkeeper.clock()) - 1)
      AND day = holdkeeper.local_day(budget, (SELECT holdkeeper.clock())) AND refused > 0
"""
# OFFSET 0 makes the sorting come first, so that balances are worked out only until the page is full.
_REFUSING = """
    WITH since AS (
        SELECT holdkeeper.clock() - interval '1 hour' AS at
    ), latest AS (
        SELECT DISTINCT ON (tenant_id) tenant_id, refused, last_at, last_amount FROM holdkeeper.refusal_count
        WHERE day >= (SELECT holdkeeper.utc_day(at) - 1 FROM since) AND last_at > (SELECT at FROM since)
        ORDER BY tenant_id, last_at DESC
    )
    SELECT tenant_id AS tenant, refused, last_at, last_amount
    FROM (SELECT * FROM latest ORDER BY refused DESC, tenant_id OFFSET 0) ranked
    WHERE (SELECT budget.defined AND holdkeeper.is_refused_by(budget, last_amount)
           FROM holdkeeper.budget stored, holdkeeper.as_of(stored, holdkeeper.clock(), false) budget
           WHERE stored.tenant_id = ranked.tenant_id)
    ORDER BY refused DESC, tenant_id LIMIT %s OFFSET %s
"""


def all_budgets(database: Database, *, limit: int, offset: int) -> list[dict[str, Any]]:
    """Each `tenant`, and whether it `is_in_use`. Those in use come first, and then the last used."""
    return _ranked(database, _IS_KNOWN, {"limit": limit, "offset": offset})


def named_budgets(database: Database, names: list[str], *, limit: int, offset: int) -> list[dict[str, Any]]:
    """The same for these names."""
    condition = f"tenant_id IN (SELECT unnest(%(names)s::text[])) AND {_IS_KNOWN}"
    return _ranked(database, condition, {"names": names, "limit": limit, "offset": offset})


def members(database: Database, parent: str, *, limit: int, offset: int) -> list[dict[str, Any]]:
    """The same for the budgets that link to `parent`, by their own settings or by their default's."""
    defaults = list_defaults(database)
    linking = [prefix for prefix, settings in defaults.items() if parent in settings.get("also", ())]
    has_link = f"({_HAS_OWN_LINK}) OR ({_HAS_DEFAULTS_LINK})" if linking else _HAS_OWN_LINK
    params = {"parent": parent, "prefixes": list(defaults), "linking": linking, "limit": limit, "offset": offset}
    return _ranked(database, f"({has_link}) AND {_IS_KNOWN}", params)


def refusing_budgets(database: Database, *, limit: int, offset: int) -> list[dict[str, Any]]:
    """Each `tenant` that refused a call in the last hour, and would still refuse its `last_amount`.

    Those that `refused` the most calls on that day come first.
    """
    return database.rows(_REFUSING, [limit, offset], needs="ledger")


def refused_today(database: Database, names: list[str]) -> dict[str, int]:
    rows = database.rows(_REFUSED_TODAY, [names], needs="ledger")
    return {row["tenant"]: row["refused"] for row in rows}


def with_figures(database: Database, listed: list[dict[str, Any]]) -> list[BudgetReport]:
    """One page of a list above, as whole reports. Its budgets in use are put fullest first."""
    found = read_budgets(database, [row["tenant"] for row in listed])
    reports = with_links(database, [found[row["tenant"]] | row for row in listed if row["tenant"] in found])
    return sorted(reports, key=lambda budget: (0, -_fullness(budget)) if budget.get("is_in_use") else (1, 0))


def _fullness(budget: BudgetReport) -> Decimal:
    if budget["refused_by"]:
        return Decimal("Infinity")
    if budget["cap"] is None:
        return Decimal("-Infinity")
    share: Decimal = 1 - budget["available"] / budget["cap"] if budget["cap"] > 0 else Decimal(1)
    return share


def _ranked(database: Database, condition: str, params: dict[str, Any]) -> list[dict[str, Any]]:
    return database.rows(
        f"""SELECT tenant_id AS tenant, ({_IS_IN_USE}) IS TRUE AS is_in_use
            FROM holdkeeper.budget WHERE {condition}
            ORDER BY is_in_use DESC, used_at DESC NULLS LAST, tenant_id LIMIT %(limit)s OFFSET %(offset)s""",
        params,
        needs="ledger",
    )
