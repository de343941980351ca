"""Printing. Users' text is never markup, and never reaches a terminal unescaped."""

import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from decimal import Decimal
from typing import Any, TypeVar

from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from holdkeeper.values import format_amount, format_time, json_default, printable

T = TypeVar("T")


def print_json(value: object) -> None:
    print(json.dumps(value, default=json_default, indent=2))


def say(text: str = "", style: str = "") -> None:
    Console().print(Text(printable(text), style), soft_wrap=True)


def cell(value: object) -> str:
    match value:
        case None:
            return "-"
        case Decimal():
            return format_amount(value)
        case datetime():
            return format_time(value.replace(microsecond=0))
        case list() | tuple():
            return ", ".join(map(cell, value)) or "-"
        case dict():
            return json.dumps(value, ensure_ascii=False)
    return str(value)


def print_table(rows: Iterable[Mapping[str, Any]], *columns: str) -> None:
    """The headings are the keys' names."""
    rows = list(rows)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for key in columns:
        is_number = any(isinstance(row.get(key), Decimal | int) for row in rows)
        # An id or an amount that is broken over two lines cannot be copied.
        is_whole = is_number or key == "id"
        table.add_column(
            key.replace("_", " "), justify="right" if is_number else "left", overflow="fold", no_wrap=is_whole
        )
    for row in rows:
        table.add_row(*(Text(printable(cell(row.get(key)))) for key in columns))
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)


def print_fields(fields: Mapping[str, Any], *keys: str) -> None:
    for key in keys:
        say(f"{key.replace('_', ' '):{max(map(len, keys))}}  {cell(fields[key])}")


@contextmanager
def progress_bar(*, hidden: bool = False) -> Iterator[Progress]:
    """On stderr, if that is a terminal."""
    with Progress(
        *Progress.get_default_columns()[:2],
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        disable=hidden or not sys.stderr.isatty(),
    ) as progress:
        yield progress
