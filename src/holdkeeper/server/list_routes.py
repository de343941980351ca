"""The routes of lists and reports. Each asks for one row more than its page, to learn whether another follows."""

from collections.abc import Callable
from operator import attrgetter, itemgetter
from typing import Annotated, Any
from uuid import UUID

from fastapi import Query

from holdkeeper.model import Budget, Credits, Entry, Grant, Hold, Spend
from holdkeeper.policy.selection import Selection, cursor_after
from holdkeeper.reports import finance, listing
from holdkeeper.server.access import Keyed
from holdkeeper.server.fields import Day, Duration, Limit, Name
from holdkeeper.server.problems import Problem
from holdkeeper.server.replies import Default, Event, Page
from holdkeeper.server.routing import Routes
from holdkeeper.server.scope import Scope

routes = Routes()

After = Annotated[str | None, Query(description="The `next` of the page before.")]
Prefix = Annotated[str, Query(description="Keeps the names that begin so.")]

_PAGE = 200


def _page(
    rows: list[Any], limit: int, cursor: Callable[[Any], str], show: Callable[[Any], Any] = lambda row: row
) -> Page[Any]:
    return Page([show(row) for row in rows[:limit]], cursor(rows[limit - 1]) if len(rows) > limit else None)


@routes.add("GET", "/v1/holds", "read", "unknown_tenant")
async def list_holds(
    access: Keyed,
    tenant: Name | None = None,
    reference: Name | None = None,
    reference_prefix: str | None = None,
    older_than: Duration = 0,
    after: After = None,
    limit: Limit = _PAGE,
) -> Page[Hold]:
    """Open holds, the oldest first. `tenant` matches any of a hold's budgets.

    With just `tenant` and `reference`, it finds that one hold, open or closed.
    """
    access.scope.require(tenant)
    if reference is None:
        selection = Selection(older_than, tenant, reference_prefix, limit, after, prefixes=access.scope.prefixes())
        holds = await access.readers.run(listing.open_holds, selection)
    elif tenant is None or reference_prefix or older_than or after:
        raise Problem("invalid_input", "To find a hold by its reference, give its tenant and no other filter.")
    else:
        holds = [found] if (found := await access.ledger.find(tenant, reference)) else []
    return _page(holds, limit, cursor_after, access.scope.shown)


@routes.add("GET", "/v1/budgets", "read")
async def list_budgets(access: Keyed, prefix: Prefix = "", after: After = None, limit: Limit = _PAGE) -> Page[Budget]:
    """Budgets by name, with the settings that are in force."""
    budgets = await access.readers.run(listing.budgets, access.scope.prefixes(prefix), after, limit + 1)
    return _page(budgets, limit, attrgetter("tenant"), access.scope.shown_budget)


@routes.add("GET", "/v1/defaults", "read")
async def list_defaults(access: Keyed, prefix: Prefix = "", after: After = None, limit: Limit = _PAGE) -> Page[Default]:
    """Defaults by prefix."""
    defaults = await access.readers.run(listing.defaults, access.scope.prefixes(prefix), after, limit + 1)
    for settings in map(itemgetter("settings"), defaults):
        if also := access.scope.only_inside(settings.pop("also", ())):
            settings["also"] = also
    return _page(defaults, limit, itemgetter("prefix"))


@routes.add("GET", "/v1/grants", "read", "unknown_tenant")
async def list_grants(access: Keyed, tenant: Name, after: After = None, limit: Limit = _PAGE) -> Page[Grant]:
    """All the credit that a budget has been granted, as it is now, the oldest first."""
    access.scope.require(tenant)
    numbered = await access.readers.run(listing.grants, tenant, after, limit + 1)
    return _page(numbered, limit, itemgetter(0), itemgetter(1))


@routes.add("GET", "/v1/events", "read", "unknown_tenant")
async def list_events(
    access: Keyed, tenant: Name | None = None, type: Name | None = None, after: After = None, limit: Limit = _PAGE
) -> Page[Event]:
    """Warnings and first refusals, the newest first."""
    access.scope.require(tenant)
    events = await access.readers.run(listing.events, access.scope.prefixes(), tenant, type, after, limit + 1)
    return _page(events, limit, lambda event: str(event["id"]))


@routes.add("GET", "/v1/statement", "read", "unknown_tenant")
async def statement(
    access: Keyed,
    tenant: Name,
    first: Day | None = None,
    last: Day | None = None,
    newest_first: bool = False,
    after: After = None,
    limit: Limit = _PAGE,
) -> Page[Entry]:
    """Each charge, refund, adjustment, grant and expiry that touched a budget.

    Of an entry whose tenant is outside the key's prefixes, only the time and the figures are shown.
    """
    access.scope.require(tenant)
    report = finance.statement(tenant, first, last, after=after, limit=limit + 1, newest_first=newest_first)
    entries = await access.readers.run(report.fetch)
    # An expiry is the budget's own entry, but the hold that had kept the credit may be an outside member's.
    keepers = [entry.hold_id for entry in entries if entry.kind == "expiry" and entry.hold_id]
    outside: set[UUID] = set()
    if keepers and access.scope.is_limited:
        outside = await access.readers.run(listing.holds_outside, keepers, access.scope.prefixes())
    return _page(entries, limit, attrgetter("cursor"), lambda entry: _shown_entry(entry, access.scope, outside))


def _shown_entry(entry: Entry, scope: Scope, outside_holds: set[UUID]) -> dict[str, Any]:
    """An outside member's charge moves this budget's own figures, so without it the statement would not add up."""
    shown = {name: getattr(entry, name) for name in finance.STATEMENT_COLUMNS}
    if entry.tenant not in scope:
        shown |= {"tenant": None, "hold_id": None, "reference": None, "note": None, "metadata": {}}
    elif entry.hold_id in outside_holds:
        shown["hold_id"] = None
    return shown


def _report_prefixes(scope: Scope, within: str) -> list[str] | None:
    """A report with no prefixes can answer more about pruned time."""
    prefixes = scope.prefixes(within)
    return None if prefixes == [""] else prefixes


@routes.add("GET", "/v1/spend", "read", "unknown_tenant")
async def spend(
    access: Keyed,
    first: Day,
    last: Day,
    by: Annotated[str, Query(description="`tenant`, `day`, `budget` or `metadata.KEY`.")] = "tenant",
    budget: Annotated[Name | None, Query(description="Keeps the charges that counted against it.")] = None,
    prefix: Prefix = "",
    after: After = None,
    limit: Limit = _PAGE,
) -> Page[Spend]:
    """What was charged from the day `first` to the day `last`."""
    access.scope.require(budget)
    report = finance.spend(first, last, by, budget, prefix=_report_prefixes(access.scope, prefix))
    rows = await access.readers.run(listing.part_of, report, "key", after, limit + 1)
    return _page(rows, limit, attrgetter("key"))


@routes.add("GET", "/v1/credits", "read", "unknown_tenant")
async def credits(
    access: Keyed,
    first: Day,
    last: Day,
    tenant: Name | None = None,
    prefix: Prefix = "",
    after: After = None,
    limit: Limit = _PAGE,
) -> Page[Credits]:
    """What became of prepaid credit from the day `first` to the day `last`, by category."""
    access.scope.require(tenant)
    report = finance.credits(first, last, tenant, prefix=_report_prefixes(access.scope, prefix))
    rows = await access.readers.run(listing.part_of, report, "category", after, limit + 1)
    return _page(rows, limit, attrgetter("category"))
