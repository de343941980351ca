"""Which page answers which path, and what every page has: a connection, the ledger's health, and a time."""

from collections.abc import Callable
from pathlib import Path

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from holdkeeper.db.connection import Database
from holdkeeper.errors import InvalidInput, SchemaError, UnknownHold, UnknownTenant
from holdkeeper.reports.status import status
from holdkeeper.web import budget_pages, pages
from holdkeeper.web.download import download_statement
from holdkeeper.web.rendering import render

_ERRORS: dict[type[Exception], tuple[int, str]] = {
    InvalidInput: (400, "Check the address"),
    UnknownTenant: (404, "No such budget"),
    UnknownHold: (404, "No such hold"),
    SchemaError: (503, "This database cannot answer that"),
}


def error_page(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = "There is no such page." if error.status_code == 404 else "These pages can only be read."
        response = render(request, "error", error.status_code, title=error.detail, message=message)
        response.headers.update(error.headers or {})
        return response
    code, title = _ERRORS.get(type(error), (503, "Cannot read the database"))
    return render(request, "error", code, title=title, message=str(error))


def _route(path: str, page: Callable[[Request, Database], Response]) -> Route:
    def endpoint(request: Request) -> Response:
        with request.app.state.open_database() as database:
            [reading] = database.rows("SELECT holdkeeper.clock() AS at, pg_is_in_recovery() AS is_standby")
            request.state.reading = reading | {"health": status(database)}
            return page(request, database)

    return Route(path, endpoint)


ROUTES = [
    _route("/", pages.overview),
    _route("/search", pages.search),
    _route("/hold", pages.hold),
    _route("/budget", budget_pages.summary),
    _route("/spend", budget_pages.spend),
    _route("/statement", budget_pages.statement),
    Route("/statement.csv", download_statement),
    Route("/style.css", lambda request: FileResponse(Path(__file__).with_name("style.css"))),
]
