"""Rows as CSV, in which users' text stays text."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice

from holdkeeper.values import json_default

BYTE_ORDER_MARK = "\ufeff"  # without it, Excel does not read a file as UTF-8

_FORMULA_STARTS = "=+-@'＝＋－＠"  # noqa: RUF001


def as_rows(items: Iterable[object], columns: Sequence[str]) -> Iterator[Mapping[str, object]]:
    """For items that have the columns as attributes."""
    return ({name: getattr(item, name) for name in columns} for item in items)


def csv_lines(rows: Iterable[Mapping[str, object]], columns: Sequence[str]) -> Iterator[str]:
    """The heading, then a line for each row."""
    rows = iter(rows)
    first = list(islice(rows, 1))  # so that a report that fails at once gives no heading
    line = io.StringIO()
    writer = csv.writer(line)
    for values in chain([columns], ([row[name] for name in columns] for row in chain(first, rows))):
        writer.writerow(map(_cell, values))
        yield line.getvalue()
        line.seek(0)
        line.truncate()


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
