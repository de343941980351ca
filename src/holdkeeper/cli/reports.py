"""`spend`, `statement` and `credits`."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, Any

import typer

from holdkeeper.cli import pasted
from holdkeeper.cli.files import write_whole
from holdkeeper.cli.options import Json, Url, day, open_database
from holdkeeper.cli.output import print_json_pages, print_pages
from holdkeeper.errors import InvalidInput
from holdkeeper.model import Credits
from holdkeeper.reports import finance
from holdkeeper.reports.spreadsheet import BYTE_ORDER_MARK, as_rows, csv_lines
from holdkeeper.values import printable

_FIRST = typer.Option("--from", metavar="DAY", help="The first day, such as 2026-05-01.")
_LAST = typer.Option("--to", metavar="DAY", help="The last day; it is included.")
Csv = Annotated[bool, typer.Option("--csv", help="Print CSV.")]
Output = Annotated[
    Path | None, typer.Option(metavar="FILE", readable=False, help="Write CSV for a spreadsheet to this file.")
]
Prefixes = Annotated[
    list[str] | None, typer.Option("--prefix", metavar="PREFIX", help="Only names that begin so. Repeatable.")
]

_TABLE_PAGE_ROWS = 1000


def spend(
    first: Annotated[str, _FIRST],
    last: Annotated[str, _LAST],
    by: Annotated[str, typer.Option(metavar="KEY", help="tenant, day, budget or metadata.KEY.")] = "tenant",
    budget: Annotated[str | None, typer.Option(metavar="NAME", help="Only what counted against this budget.")] = None,
    prefixes: Prefixes = None,
    as_csv: Csv = False,
    output: Output = None,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """What was charged, by tenant, day, budget or metadata. A charge is dated by its tenant's calendar."""
    form = _Form(as_json, as_csv, output)
    days = day(first, "--from"), day(last, "--to")
    key = "tenant" if by == "tenant" else "key"
    with open_database(url) as database:
        report = finance.spend(*days, by, pasted.tenant(database, budget), prefix=prefixes or None)
        rows = ({key: row.key, "spent": row.spent, "charges": row.charges} for row in report.stream(database))
        form.show(rows, (key, "spent", "charges"))


def statement(
    tenant: Annotated[str, typer.Argument(metavar="TENANT")],
    first: Annotated[str | None, _FIRST] = None,
    last: Annotated[str | None, _LAST] = None,
    newest_first: Annotated[bool, typer.Option("--newest-first", help="Begin with the latest entry.")] = False,
    as_csv: Csv = False,
    output: Output = None,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Each charge, refund, adjustment, grant and expiry that touched a budget, with a prepaid one's balance."""
    form = _Form(as_json, as_csv, output)
    days = [None if text is None else day(text, name) for text, name in ((first, "--from"), (last, "--to"))]
    with open_database(url) as database:
        entries = finance.whole_statement(database, pasted.tenant(database, tenant), *days, newest_first=newest_first)
        in_table = ("at", "kind", "amount", "balance", "tenant", "reference", "note")
        form.show(as_rows(entries, finance.STATEMENT_COLUMNS), finance.STATEMENT_COLUMNS, in_table)


def credits(
    first: Annotated[str, _FIRST],
    last: Annotated[str, _LAST],
    tenant: Annotated[str | None, typer.Option(metavar="NAME", help="Only this budget's credit.")] = None,
    prefixes: Prefixes = None,
    as_csv: Csv = False,
    output: Output = None,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Prepaid credit by category: opening, granted, used, expired, taken back and closing."""
    form = _Form(as_json, as_csv, output)
    days = day(first, "--from"), day(last, "--to")
    columns = tuple(Credits.__dataclass_fields__)
    with open_database(url) as database:
        report = finance.credits(*days, pasted.tenant(database, tenant), prefix=prefixes or None)
        form.show(as_rows(report.stream(database), columns), columns)


@dataclass(frozen=True, slots=True)
class _Form:
    """How a report is shown. None of the ways keeps more than a page of it in memory."""

    as_json: bool
    as_csv: bool
    output: Path | None

    def __post_init__(self) -> None:
        if self.as_json and (self.as_csv or self.output):
            other = "--csv" if self.as_csv else "--output, which writes CSV,"
            raise InvalidInput(f"{other} and --json exclude each other; give one of them.")

    def show(self, rows: Iterator[Mapping[str, Any]], columns: Sequence[str], in_table: Sequence[str] = ()) -> None:
        if self.output:
            write_whole(self.output, chain([BYTE_ORDER_MARK], csv_lines(rows, columns)))
        elif self.as_csv and sys.stdout.isatty():
            for line in csv_lines(rows, columns):
                print(printable(line.removesuffix("\r\n")))
        elif self.as_csv:
            sys.stdout.writelines(csv_lines(rows, columns))
        elif self.as_json:
            print_json_pages([rows])
        else:
            print_pages(_pages(rows), *(in_table or columns))


def _pages(rows: Iterator[Mapping[str, Any]]) -> Iterator[list[Mapping[str, Any]]]:
    """At least one, so that an empty report still has its headings."""
    yield list(islice(rows, _TABLE_PAGE_ROWS))
    while page := list(islice(rows, _TABLE_PAGE_ROWS)):
        yield page
