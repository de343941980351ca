"""`spend`."""

import csv
import sys
from typing import Annotated

import typer

from holdkeeper.cli.options import Json, Url, day, open_database
from holdkeeper.cli.output import print_json, print_table
from holdkeeper.errors import InvalidInput
from holdkeeper.reports import budgets
from holdkeeper.values import format_amount, printable


def spend(
    first: Annotated[str, typer.Option("--from", metavar="DAY", help="The first day, such as 2026-05-01.")],
    last: Annotated[str, typer.Option("--to", metavar="DAY", help="The last day; it is included.")],
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """What each tenant was charged, by its own calendar. Each charge counts once."""
    if as_csv and as_json:
        raise InvalidInput("--csv and --json exclude each other; give one of them.")
    days = day(first, "--from"), day(last, "--to")
    with open_database(url) as database:
        found = budgets.spend(database, *days)
    if as_json:
        print_json(found)
    elif as_csv:
        writer = csv.writer(sys.stdout)
        writer.writerow(["tenant", "spent", "charges"])
        writer.writerows([_csv_text(row["tenant"]), format_amount(row["spent"]), row["charges"]] for row in found)
    else:
        print_table(found, "tenant", "spent", "charges")


def _csv_text(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    text = printable(text) if sys.stdout.isatty() else text
    return f"'{text}" if text[0] in "=+-@'＝＋－＠" or text[0].isspace() else text  # noqa: RUF001
