"""A budget's pages: its summary, its spend, and its statement."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from datetime import date
from decimal import Decimal, localcontext
from functools import partial
from heapq import nlargest
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from holdkeeper.db.connection import Database
from holdkeeper.errors import InvalidInput, UnknownTenant
from holdkeeper.events.store import list_events
from holdkeeper.model import Spend
from holdkeeper.reports import browsing, budget_details, budgets, finance, holds
from holdkeeper.reports.credit_outlook import with_outlook
from holdkeeper.reports.pruned import last_pruned_day
from holdkeeper.reports.settings import stored_budget
from holdkeeper.web import address
from holdkeeper.web.rendering import DIGITS, render

_USUAL_DAYS = 30
_LATEST_ENTRIES = 5
_SHORT_LIST = 10
_LIST = 20
_STATEMENT_ROWS = 50
_ENTRIES_SAMPLED = 200
_KEYS_OFFERED = 6
_MOST_CHARGES_SPLIT_UNASKED = 10_000  # a split reads each charge


def summary(request: Request, database: Database) -> Response:
    common = _common_values(request, database)
    tenant, budget = common["tenant"], common["budget"]
    stored = stored_budget(database, tenant)
    outlook = with_outlook(database, budget) if budget else {}
    linked = [other["tenant"] for other in budget["counts_against"]] if budget else []
    members = address.page(request, "members", partial(browsing.members, database, tenant), _LIST)
    open_holds = partial(holds.list_holds, database, tenant=tenant, largest_first=True)
    return render(
        request,
        "summary",
        **common,
        caps_as_set=stored["settings"]["caps"] if stored else {},
        refused_today=browsing.refused_today(database, [tenant, *linked]),
        allowance=outlook.get("allowance"),
        next_expiry=outlook.get("next_expiry"),
        grants=address.page(request, "grants", partial(budget_details.grants, database, tenant), _LIST),
        members=members.mapped(partial(browsing.with_figures, database)),
        holds=address.page(request, "holds", open_holds, _LIST),
        refusals=address.page(
            request, "refusals", partial(budget_details.daily_refusals, database, tenant), _SHORT_LIST
        ),
        events=address.page(request, "events", partial(_events, database, tenant), _SHORT_LIST),
        entries=finance.statement(tenant, limit=_LATEST_ENTRIES, newest_first=True).fetch(database),
    )


def spend(request: Request, database: Database) -> Response:
    common = _common_values(request, database)
    tenant, query = common["tenant"], address.query(request)
    first, last = address.days(request)
    if "from" not in query:  # an empty one means all time
        first = date.fromordinal(max((last or common["today"]).toordinal() - _USUAL_DAYS + 1, 1))
    days = first or date.min, last or date.max

    has_members, splits = _ways_to_split(database, tenant, first, last)
    by = f"metadata.{query['key']}" if query.get("key") else query.get("by")
    if by and by != "tenant" and not by.startswith("metadata."):
        raise InvalidInput("“by” must be tenant or metadata.KEY.")
    pruned_day = last_pruned_day(database, tenant, *days)
    if pruned_day:
        by = None
    elif not by and not budget_details.has_more_charges(database, tenant, *days, than=_MOST_CHARGES_SPLIT_UNASKED):
        by = "tenant" if has_members or not splits else splits[0]
    split, totals = None, None
    if by:
        split, totals = _largest_first(request, finance.spend(*days, by, tenant).stream(database), tenant)
    found = {
        "has_members": has_members,
        "splits": splits,
        "by": by,
        "split": split,
        "totals": totals,
        "pruned_day": pruned_day,
    }
    by_day = budget_details.daily_spend(database, tenant, *days)
    return render(request, "spend", first=first, last=last, days=by_day, **common, **found)


def _ways_to_split(database: Database, tenant: str, first: date | None, last: date | None) -> tuple[bool, list[str]]:
    """Whether it has members, and the commonest metadata keys of its latest charges."""
    latest = finance.statement(tenant, first, last, limit=_ENTRIES_SAMPLED, newest_first=True).fetch(database)
    has_members = any(entry.tenant != tenant for entry in latest)
    keys = Counter(key for entry in latest for key in entry.metadata if key)
    return (
        has_members or bool(browsing.members(database, tenant, limit=1, offset=0)),
        [f"metadata.{key}" for key, _ in keys.most_common(_KEYS_OFFERED)],
    )


@dataclass(slots=True)
class _Totals:
    spent: Decimal = Decimal(0)
    own: Decimal = Decimal(0)
    charges: int = 0


def _largest_first(request: Request, rows: Iterator[Spend], own_key: str) -> tuple[address.Page, _Totals]:
    """A page of the rows, and the totals of them all. There may be millions, so they are read once and not kept."""
    totals = _Totals()

    def counted() -> Iterator[Spend]:
        for row in rows:
            totals.spent += row.spent
            totals.charges += row.charges
            if row.key == own_key:
                totals.own = row.spent
            yield row

    def fetch(limit: int, offset: int) -> address.Rows:
        return [asdict(row) for row in nlargest(offset + limit, counted(), key=lambda row: row.spent)[offset:]]

    with localcontext(prec=DIGITS):
        return address.page(request, "split", fetch, _LIST), totals


def statement(request: Request, database: Database) -> Response:
    common = _common_values(request, database)
    tenant, after = common["tenant"], address.query(request).get("after") or None
    first, last = address.days(request)
    report = finance.statement(tenant, first, last, after=after, limit=_STATEMENT_ROWS + 1, newest_first=True)
    entries = report.fetch(database)
    return render(
        request,
        "statement",
        **common,
        first=first,
        last=last,
        entries=entries[:_STATEMENT_ROWS],
        has_next=len(entries) > _STATEMENT_ROWS,
        credits=[] if after else finance.credits(first or date.min, last or date.max, tenant).fetch(database),
    )


def _common_values(request: Request, database: Database) -> dict[str, Any]:
    """What all of a budget's pages have. `budget` is None for a deleted one, since its holds still link here."""
    tenant = address.required(request, "tenant")
    try:
        budget = budgets.find_budget(database, tenant)
        calendar = budget_details.calendar(database, tenant, budget["timezone"])
    except UnknownTenant:
        budget, calendar = None, budget_details.calendar(database, tenant)
    if not calendar:
        raise UnknownTenant(f"There is no budget named “{tenant}”. The search finds one by any part of its name.")
    return calendar | {"tenant": tenant, "budget": budget}


def _events(database: Database, tenant: str, limit: int, offset: int) -> address.Rows:
    return list_events(database, tenant=tenant, limit=offset + limit)[offset:]
