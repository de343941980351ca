"""The export file: one JSON record on each line."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from holdkeeper.audit.record import FIELDS, Record
from holdkeeper.audit.verify import Incomplete
from holdkeeper.errors import InvalidInput

# The longest real record, a tick's with 500 ids, is about 20 KB.
_LONGEST_LINE = 1 << 20


def export_line(record: Record) -> str:
    """ASCII only, so that no tenant's name can act on a terminal or be mangled by an editor."""
    return json.dumps(record) + "\n"


def write_export(records: Iterable[Record], file: TextIO) -> None:
    """Each line is ended only once the next is begun, so an export that stops for any reason never looks whole."""
    unwritten = ""
    for line in map(export_line, records):
        file.write(unwritten + line[:-2])
        unwritten = line[-2:]
    file.write(unwritten)
    file.flush()


def _without_repeats(pairs: list[tuple[str, Any]]) -> Record:
    # Parsers disagree on which of two equal keys counts, so the hash could cover one and a reader see the other.
    record = dict(pairs)
    if len(record) != len(pairs):
        raise ValueError("a key is repeated")
    return record


_decode = json.JSONDecoder(object_pairs_hook=_without_repeats).decode


def read_export(file: TextIO, name: str) -> Iterator[object]:
    """Yield each line's value. `verify` fails on the None of a line that is not JSON, and on an `Incomplete`."""
    is_first = True
    while line := file.readline(_LONGEST_LINE):
        if line.isspace():
            continue
        try:
            value = _decode(line)
        except (ValueError, RecursionError):
            value = None
        # A damaged first record is a break, so it is enough that it resembles one.
        if is_first and sum(f'"{field}"' in line for field in FIELDS) < len(FIELDS) - 1:
            raise InvalidInput(
                f"{name} is not an audit export, which is UTF-8 with one JSON record a line; "
                "make one with `holdkeeper audit export`."
            )
        is_first = False
        if value is None and not line.endswith("\n") and len(line) < _LONGEST_LINE:
            value = Incomplete(f"{name} ends in the middle of a record")
        yield value
    if is_first:
        yield Incomplete(f"{name} is empty")
