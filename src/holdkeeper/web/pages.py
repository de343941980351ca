"""Each page: read the query, ask the reports, render. Names travel in the query, where `/` and `..` mean nothing."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, RedirectResponse, Response
from starlette.routing import Route

from holdkeeper.db.connection import Database
from holdkeeper.errors import InvalidInput, SchemaError, UnknownHold, UnknownTenant
from holdkeeper.reports import budgets, holds
from holdkeeper.reports.status import status
from holdkeeper.values import to_hold_id
from holdkeeper.web.rendering import render

_PAGE_ROWS = 50
_LAST_PAGE = 10_000_000
_QUERY_SECONDS = 30

_ERRORS: dict[type[Exception], tuple[int, str]] = {
    InvalidInput: (400, "Check the address"),
    UnknownTenant: (404, "No such budget"),
    UnknownHold: (404, "No such hold"),
    SchemaError: (503, "This database cannot answer that"),
}


@dataclass(frozen=True, slots=True)
class Page:
    rows: list[dict[str, Any]]
    number: int
    has_next: bool


def overview(request: Request, database: Database) -> Response:
    name = request.query_params.get("name", "")
    page = None
    if database.kind() == "ledger":
        page = _page(request, lambda **window: budgets.fullest_budgets(database, containing=name, **window))
    # Judging health reads every open hold, which someone who is looking for a budget need not wait for.
    is_browsing = page and (name or page.number > 1)
    return render(request, "overview", health=None if is_browsing else status(database), page=page, name=name)


def budget(request: Request, database: Database) -> Response:
    tenant = _required(request, "tenant")
    try:
        found = budgets.find_budget(database, tenant)
        timezone = found["timezone"]
    except UnknownTenant:
        # The holds of a deleted budget still link here.
        found, timezone = None, budgets.last_timezone(database, tenant)
        if timezone is None:
            raise
    return render(
        request,
        "budget",
        tenant=tenant,
        budget=found,
        timezone=timezone,
        days=budgets.spend_by_day(database, tenant, timezone, _number(request, "days", default=30, most=366)),
        page=_page(request, lambda **window: holds.list_holds(database, tenant=tenant, largest_first=True, **window)),
    )


def search(request: Request, database: Database) -> Response:
    text = _required(request, "q")
    if database.kind() == "gateway":
        try:
            return RedirectResponse(f"hold?id={to_hold_id(text.strip())}")
        except InvalidInput:
            raise UnknownHold("The chain has no references, so on a gateway's database search by id.") from None
    # Pasted text often has a space at an end, but a reference may have one too.
    if not holds.search_holds(database, text, limit=1):
        text = text.strip()
    page = _page(request, lambda **window: holds.search_holds(database, text, **window))
    if page.number == 1 and not page.rows:
        raise UnknownHold(f"No hold has the id or reference “{text}”. It must match in full.")
    if page.number == 1 and len(page.rows) == 1:
        return RedirectResponse(f"hold?id={page.rows[0]['id']}")
    return render(request, "search", text=text, page=page)


def hold(request: Request, database: Database) -> Response:
    hold_id = to_hold_id(_required(request, "id"))
    has_ledger = database.kind() == "ledger"
    matches = holds.search_holds(database, str(hold_id)) if has_ledger else []
    found = next((match for match in matches if match["id"] == hold_id), None)
    events = holds.history(database, hold_id)
    if not found and not events:
        raise UnknownHold(
            f"No hold has the id {hold_id}."
            if has_ledger
            else f"The chain has nothing on {hold_id}. On a gateway's database it records only the holds that expired."
        )
    page = _page(request, lambda limit, offset: events[offset : offset + limit])
    unsealed = sum(event["seq"] is None for event in events)
    return render(request, "hold", id=hold_id, hold=found, page=page, unsealed=unsealed, has_ledger=has_ledger)


def error_page(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = "There is no such page." if error.status_code == 404 else "These pages can only be read."
        response = render(request, "error", error.status_code, title=error.detail, message=message)
        response.headers.update(error.headers or {})
        return response
    code, title = _ERRORS.get(type(error), (503, "Cannot read the database"))
    return render(request, "error", code, title=title, message=str(error))


def _required(request: Request, name: str) -> str:
    if not (value := request.query_params.get(name)):
        raise InvalidInput(f"The address needs a value for {name}.")
    return value


def _number(request: Request, name: str, *, default: int, most: int) -> int:
    text = request.query_params.get(name, str(default))
    if not re.fullmatch("[0-9]{1,9}", text) or not 1 <= int(text) <= most:
        raise InvalidInput(f"{name} must be a whole number from 1 to {most}.")
    return int(text)


def _page(request: Request, fetch: Callable[..., list[dict[str, Any]]]) -> Page:
    number = _number(request, "page", default=1, most=_LAST_PAGE)
    rows = fetch(limit=_PAGE_ROWS + 1, offset=(number - 1) * _PAGE_ROWS)
    return Page(rows[:_PAGE_ROWS], number, len(rows) > _PAGE_ROWS)


def _route(path: str, page: Callable[[Request, Database], Response]) -> Route:
    def endpoint(request: Request) -> Response:
        # A connection for each page and no retry: an outage shows at once, and so does its end.
        with Database(request.app.state.database_url, timeout=_QUERY_SECONDS, retry=False) as database:
            return page(request, database)

    return Route(path, endpoint)


ROUTES = [
    _route("/", overview),
    _route("/budget", budget),
    _route("/search", search),
    _route("/hold", hold),
    Route("/style.css", lambda request: FileResponse(Path(__file__).with_name("style.css"))),
]
