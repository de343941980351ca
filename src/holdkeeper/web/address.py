"""What an address asks for. Names travel in its query, where `/` and `..` mean nothing."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import date
from typing import Any, Self, TypeAlias
from urllib.parse import parse_qsl

from starlette.requests import Request

from holdkeeper.errors import InvalidInput

Rows: TypeAlias = list[dict[str, Any]]

_LAST_PAGE = 10_000_000


@dataclass(frozen=True, slots=True)
class Page:
    """Part of a list. The list's `name` is its heading's id, and the query's key for the page's number."""

    name: str
    rows: Rows
    number: int
    has_next: bool

    def mapped(self, change: Callable[[Rows], Rows]) -> Self:
        return replace(self, rows=change(self.rows) if self.rows else [])


def query(request: Request) -> dict[str, str]:
    # A browser rewrites the line ends in a form's fields, so forms pass names on still encoded, in `keep`.
    given = dict(request.query_params)
    return dict(parse_qsl(given.pop("keep", ""))) | given


def required(request: Request, name: str) -> str:
    if not (value := query(request).get(name)):
        raise InvalidInput(f"The address needs a value for {name}.")
    return value


def days(request: Request) -> tuple[date | None, date | None]:
    """The first and the last. None leaves that end open."""
    return _day(request, "from"), _day(request, "to")


def _day(request: Request, name: str) -> date | None:
    text = query(request).get(name)
    try:
        return date.fromisoformat(text) if text else None
    except ValueError:
        raise InvalidInput(f"“{name}” must be a day, such as 2026-05-15.") from None


def page(request: Request, name: str, fetch: Callable[..., Rows], size: int = 50) -> Page:
    """`fetch` takes a `limit` and an `offset`."""
    text = query(request).get(name, "1")
    if not re.fullmatch("[0-9]{1,9}", text) or not 1 <= (number := int(text)) <= _LAST_PAGE:
        raise InvalidInput(f"The page of {name} must be a whole number from 1 to {_LAST_PAGE}.")
    rows = fetch(limit=size + 1, offset=(number - 1) * size)
    return Page(name, rows[:size], number, len(rows) > size)
