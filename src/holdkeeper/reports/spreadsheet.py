"""Rows as CSV, in which users' text stays text."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice

from holdkeeper.values import json_default

BYTE_ORDER_MARK = "\ufeff"  # without it, Excel does not read a file as UTF-8

_FORMULA_STARTS = "=+-@'＝＋－＠"  # noqa: RUF001


def csv_lines(rows: Iterable[object], columns: Sequence[str]) -> Iterator[str]:
    """The heading, then a line for each row, which is a mapping or has the columns as attributes."""
    rows = iter(rows)
    first = list(islice(rows, 1))  # so that a report that fails at once gives no heading
    line = io.StringIO()
    writer = csv.writer(line)
    for values in chain([columns], (_values(row, columns) for row in chain(first, rows))):
        writer.writerow(map(_cell, values))
        yield line.getvalue()
        line.seek(0)
        line.truncate()


def _values(row: object, columns: Sequence[str]) -> list[object]:
    return [row[name] if isinstance(row, Mapping) else getattr(row, name) for name in columns]


def _cell(value: object) -> object:
    match value:
        case None | int() | "":
            return value
        case str():
            # A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first.
            return f"'{value}" if value[0] in _FORMULA_STARTS or value[0].isspace() else value
        case dict():
            return json.dumps(value, ensure_ascii=False) if value else None
    return json_default(value)
