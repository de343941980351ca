"""Budgets as an operator sees them: their settings and figures, what limits each, and their refusals."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from datetime import date
from typing import Any, TypeAlias
from unicodedata import normalize

from holdkeeper.db.connection import Database
from holdkeeper.db.results import BUDGET_COLUMNS, accepted, budget_from_view
from holdkeeper.errors import InvalidInput, UnknownTenant
from holdkeeper.model import Balance
from holdkeeper.reports.holds import list_holds
from holdkeeper.reports.settings import inherited, list_defaults, longest_prefix
from holdkeeper.values import to_text

# A budget's `tenant`, its settings, the figures of the cap with least available, and those of each cap `by_period`.
BudgetReport: TypeAlias = dict[str, Any]

_PAGE_ROWS = 1000
_LARGEST_HOLDS = 10

_BUDGETS = f"SELECT {BUDGET_COLUMNS}, own FROM holdkeeper.budgets"
# Most of a whole report's cost is in writing and reading the JSON of its balance, which this leaves out.
_SUMMARIES = "SELECT tenant, cap, spent, held, available, resets_at, period, also, mode, label FROM holdkeeper.budgets"

_NAMES = """
    SELECT tenant_id AS tenant, coalesce(own ->> 'label', '') AS label FROM holdkeeper.budget
    WHERE tenant_id > %(after)s AND tenant_id >= %(prefix)s AND starts_with(tenant_id, %(prefix)s)
    ORDER BY tenant_id LIMIT %(limit)s
"""

_REFUSALS = """
    SELECT *, (SELECT label FROM holdkeeper.budgets WHERE tenant = page.tenant) AS label
    FROM (SELECT tenant, day, refused, observed FROM holdkeeper.refusals
          WHERE (tenant, day) > (%(tenant)s, %(day)s) AND starts_with(tenant, %(prefix)s)
            AND day BETWEEN %(first)s AND %(last)s
          ORDER BY tenant, day LIMIT %(limit)s) page
    ORDER BY tenant, day
"""


def budget_pages(
    database: Database, *, prefix: str = "", containing: str = "", mode: str | None = None, is_summary: bool = False
) -> Iterator[list[BudgetReport]]:
    """By name, in pages that are never empty. `containing` is part of the name or the label, in any case."""
    select = _SUMMARIES if is_summary else _BUDGETS
    query = f"{select} WHERE tenant = ANY (%s) AND coalesce(mode = %s::text, true) ORDER BY tenant"
    # Names are cheap to read and figures are not, so names are filtered first. That keeps each query short.
    for names in matching_names(database, containing, prefix):
        if rows := database.rows(query, [names, mode]):
            yield rows if is_summary else [_report(row) for row in rows]


def matching_names(database: Database, containing: str, prefix: str = "") -> Iterator[list[str]]:
    """The names of budgets, deleted ones too, that have this in their name or label. In pages that are never empty."""
    params = {"prefix": to_text(prefix, "a prefix"), "after": "", "limit": _PAGE_ROWS}
    wanted = _folded(containing)
    # Matched here, since a database in the C locale knows the case of ASCII letters only.
    while rows := database.rows(_NAMES, params, needs="ledger"):
        params["after"] = rows[-1]["tenant"]
        if names := [
            row["tenant"] for row in rows if wanted in _folded(row["tenant"]) or wanted in _folded(row["label"])
        ]:
            yield names


def _folded(text: str) -> str:
    """The same for texts that differ in case, in the kind of space, or in how an accent is encoded."""
    return normalize("NFKC", text).casefold()


def read_budgets(database: Database, names: Collection[str]) -> dict[str, BudgetReport]:
    """Those of these names that have a budget."""
    rows = database.rows(f"{_BUDGETS} WHERE tenant = ANY (%s)", [list(names)], needs="ledger")
    return {row["tenant"]: _report(row) | {"exists": True} for row in rows}


def read_budget(database: Database, tenant: str) -> BudgetReport:
    """An unused name under a default is shown as its first use would make it, and `exists` is false."""
    params = [to_text(tenant, "tenant")]
    if found := read_budgets(database, params):
        return found[tenant]
    # A follower keeps the fields that were set on it while no default matches it.
    [row] = database.rows(
        """SELECT holdkeeper.balance_of(name) AS answer,
                  coalesce((SELECT own FROM holdkeeper.budget WHERE tenant_id = name), '{}') AS own
           FROM (SELECT %s::text) given(name)""",
        params,
    )
    balance = accepted(row["answer"])["balance"]
    defaults = list_defaults(database)
    follows = longest_prefix(defaults, tenant)
    settings = {name: value for name, value in (inherited(defaults, follows) | row["own"]).items() if value is not None}
    unused = {"tenant": tenant, "follows": follows, "own": row["own"], "settings": settings, "balance": balance}
    return _report(unused | {"label": settings.get("label")}) | {"exists": False}


def find_budget(database: Database, tenant: str) -> BudgetReport:
    return with_links(database, [read_budget(database, tenant)])[0]


def with_links(database: Database, budgets: list[BudgetReport]) -> list[BudgetReport]:
    """Each budget, with all that it `counts_against`.

    Among it and those, `binds` names the one that limits it: a blocked one, or the enforcing one with least available.
    If no reserve fits, `refused_by` names the budget in the way, and `refused_because` says why.
    """
    found = {budget["tenant"]: budget for budget in budgets}
    asked = set(found)
    while wanted := {name for budget in found.values() for name in budget["also"]} - asked:
        asked |= wanted
        found |= read_budgets(database, wanted)
        for unused in wanted - found.keys():
            with suppress(UnknownTenant):
                found[unused] = read_budget(database, unused)
    return [_with_limiting_budget(budget, found) for budget in budgets]


def _with_limiting_budget(own: BudgetReport, found: dict[str, BudgetReport]) -> BudgetReport:
    names = list(own["also"])
    for name in names:  # it grows as links are followed
        names += [linked for linked in found.get(name, {}).get("also", ()) if linked not in names]
    others = [found[name] for name in sorted(names) if name in found]
    missing = sorted(set(names) - found.keys())  # deleted while the follower that links to it had no default

    limiting = [budget for budget in (own, *others) if budget["available"] is not None and budget["mode"] != "observe"]
    tightest = min(limiting, key=lambda budget: (budget["mode"] != "blocked", budget["available"]), default=None)
    binds = tightest["tenant"] if tightest else None
    refused_by, because = None, None
    if missing:
        refused_by, because = missing[0], "does not exist"
    elif tightest and tightest["available"] <= 0:
        refused_by, because = binds, "is blocked" if tightest["mode"] == "blocked" else "has nothing available"
    return own | {"counts_against": others, "binds": binds, "refused_by": refused_by, "refused_because": because}


def explain_budget(database: Database, tenant: str) -> BudgetReport:
    """Why is this tenant refused? The budget, and the `largest_holds` of the one that has least available."""
    found = find_budget(database, tenant)
    largest = list_holds(database, tenant=found["binds"] or tenant, largest_first=True, limit=_LARGEST_HOLDS)
    return found | {"largest_holds": largest}


def figures(balance: Balance) -> dict[str, Any]:
    def of_cap(cap: Balance) -> dict[str, Any]:
        return {name: getattr(cap, name) for name in ("cap", "spent", "held", "available", "period_start", "resets_at")}

    by_period = {period: of_cap(cap) for period, cap in balance.by_period.items()}
    return of_cap(balance) | {"period": balance.period, "mode": balance.mode, "by_period": by_period}


def _report(row: dict[str, Any]) -> BudgetReport:
    budget = budget_from_view(row)
    names = ("timezone", "prepaid", "also", "label", "warn_at", "warn_below", "default")
    settings = {name: getattr(budget, name) for name in names}
    return {"tenant": budget.tenant} | figures(budget.balance) | settings | {"own": sorted(row["own"])}


def refusal_pages(database: Database, first_day: date, last_day: date, prefix: str) -> Iterator[list[dict[str, Any]]]:
    """How many calls each budget `refused` on each of its local days, and how many more it only `observed`."""
    if first_day > last_day:
        raise InvalidInput("The first day is after the last; swap --from and --to.")
    params = {"first": first_day, "last": last_day, "prefix": to_text(prefix, "a prefix"), "limit": _PAGE_ROWS}
    after = {"tenant": prefix, "day": date.min}
    while rows := database.rows(_REFUSALS, params | after, needs="ledger"):
        yield rows
        after = {name: rows[-1][name] for name in after}


def today(database: Database) -> date:
    """By the database's clock, in UTC."""
    day: date = database.rows("SELECT holdkeeper.utc_day(holdkeeper.clock()) AS day")[0]["day"]
    return day
