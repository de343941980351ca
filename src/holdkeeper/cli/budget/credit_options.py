"""What the commands on grants and allowances share."""

from contextlib import suppress
from datetime import datetime
from typing import Annotated

import typer

from holdkeeper.cli import pasted
from holdkeeper.db.connection import Database
from holdkeeper.errors import InvalidInput
from holdkeeper.reports.budgets import BudgetReport, read_budget
from holdkeeper.values import parse_duration, trim

Priority = Annotated[int | None, typer.Option(metavar="NUMBER", help="The lowest is spent first; 50 by default.")]
Category = Annotated[str | None, typer.Option(metavar="NAME", help="What kind of credit it is, such as trial or pack.")]

_A_TIME = "a time with a zone, such as 2030-01-31T00:00Z or 2030-01-31T09:00+09:00"


def prepaid_budget(database: Database, pasted_tenant: str) -> BudgetReport:
    budget = read_budget(database, pasted.tenant(database, pasted_tenant))
    if not budget["prepaid"]:
        raise InvalidInput(f"The budget {budget['tenant']!r} has caps, and this command is for one set with --prepaid.")
    return budget


def to_start(text: str) -> datetime:
    if start := _time_with_zone(text):
        return start
    raise InvalidInput(f"--start is {text!r}; write {_A_TIME}.")


def to_expiry(text: str) -> datetime | float | None:
    if trim(text) == "never":
        return None
    # Someone who types 30 or 12m means days or months, and the credit would be gone in seconds or minutes.
    if trim(text).endswith(("s", "h", "d")):
        with suppress(InvalidInput):
            return parse_duration(trim(text), "--expires")
    if expiry := _time_with_zone(text):
        return expiry
    raise InvalidInput(f"--expires is {text!r}; write days, hours or seconds, such as 14d, 36h or 90s, or {_A_TIME}.")


def _time_with_zone(text: str) -> datetime | None:
    try:
        time = datetime.fromisoformat(trim(text))
    except ValueError:
        return None
    return time if time.tzinfo else None
