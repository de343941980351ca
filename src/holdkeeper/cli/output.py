"""Printing. Users' text is never markup, and never reaches a terminal unescaped."""

import json
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from datetime import datetime
from decimal import Decimal
from itertools import chain
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.text import Text

from holdkeeper.values import format_amount, format_time, json_default, printable

_GAP = "  "
_NARROWEST_WRAP = 16


def print_json(value: object) -> None:
    print(json.dumps(value, default=json_default, indent=2))


def print_json_pages(pages: Iterable[Iterable[object]]) -> None:
    """One array with an item on each line, printed a page at a time. After a failure it is left unclosed."""
    opening = "[\n"
    for item in chain.from_iterable(pages):
        print(opening, json.dumps(item, default=json_default), sep="  ", end="")
        opening = ",\n"
    print("[]" if opening == "[\n" else "\n]")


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
    print_pages([list(rows)], *columns)


def print_pages(pages: Iterable[Sequence[Mapping[str, Any]]], *columns: str) -> None:
    """One table, printed a page at a time. The headings are the keys' names, and a later page may widen a column.

    Only the last column wraps, between words: an id or an amount that is broken over two lines cannot be copied.
    A terminal that is too narrow gets each row as a list of fields instead.
    """
    headings = [key.replace("_", " ") for key in columns]
    widths = [len(heading) for heading in headings]
    for number, rows in enumerate(pages):
        lines = [[printable(cell(row.get(key))) for key in columns] for row in rows]
        widths = [max([width, *(cell_len(line[index]) for line in lines)]) for index, width in enumerate(widths)]
        indent = sum(width + len(_GAP) for width in widths[:-1])
        room = shutil.get_terminal_size().columns - indent if sys.stdout.isatty() else widths[-1]
        if rows and room < min(widths[-1], _NARROWEST_WRAP):
            for index, row in enumerate(rows):
                if number or index:
                    print()
                print_fields(row, *columns)
            continue
        widths[-1] = min(widths[-1], max(room, _NARROWEST_WRAP))
        if number == 0:
            lines[:0] = [headings, ["-" * width for width in widths]]
        are_numbers = [any(isinstance(row.get(key), Decimal | int) for row in rows) for key in columns]
        for line in lines:
            *first, last = map(_padded, line, widths, are_numbers)
            parts = textwrap.wrap(last, widths[-1], break_long_words=False) if len(last) > widths[-1] else [last]
            print(_GAP.join([*first, ("\n" + " " * indent).join(parts)]).rstrip())


def _padded(text: str, width: int, is_number: bool) -> str:
    padding = " " * (width - cell_len(text))
    return padding + text if is_number else text + padding


def note_if_cut(found: Sized, limit: int) -> None:
    """For a list that was read with a limit of one more than is shown."""
    if len(found) > limit:
        print(f"There are more than these {limit}; raise --limit to see them.", file=sys.stderr)


def print_fields(fields: Mapping[str, Any], *keys: str) -> None:
    for key in keys:
        print(f"{key.replace('_', ' '):{max(map(len, keys))}}{_GAP}{printable(cell(fields.get(key)))}")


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
