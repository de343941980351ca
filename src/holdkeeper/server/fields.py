"""The kinds of value that requests carry. These check a value's form; its limits are the ledger's rules."""

import re
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from typing import Annotated, Any

from pydantic import Field, PlainValidator, WithJsonSchema

from holdkeeper.errors import InvalidInput
from holdkeeper.values import parse_duration

_NUMBER = r"-?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]{1,4})?"
_is_number = re.compile(_NUMBER).fullmatch

_DURATION_SCHEMAS: list[Any] = [
    {"type": "number", "minimum": 0, "description": "Seconds."},
    {"type": "string", "pattern": r"^[0-9]+(\.[0-9]+)?[smhd]?$", "examples": ["90s", "7d"]},
]
_TIME_SCHEMA = {"type": "string", "format": "date-time"}


def _amount(value: Any) -> Decimal:
    if _is_number(value) if type(value) is str else type(value) in (int, Decimal):
        return Decimal(value)
    raise ValueError('Give a decimal number, as 0.5 or "0.5"')


def _duration(value: Any) -> float:
    if type(value) in (int, Decimal) or (type(value) is str and _is_number(value)):
        return float(Decimal(value))  # a huge int would overflow
    with suppress(InvalidInput):
        return parse_duration(str(value), "it")
    raise ValueError('Give a number of seconds, or a duration such as "90s", "5m", "9h" or "2d"')


def _time(value: Any) -> datetime:
    with suppress(ValueError):
        if isinstance(value, str) and (moment := datetime.fromisoformat(value.upper())).tzinfo:
            return moment
    raise ValueError('Give a time with its offset, as "2026-05-15T09:00:00Z"')


def _expiry(value: Any) -> float | datetime:
    for read in (_duration, _time):
        with suppress(ValueError):
            return read(value)
    raise ValueError('Give seconds, a duration such as "14d", or a time with its offset, as "2026-05-15T09:00:00Z"')


def _metadata(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("Give a JSON object")
    unread: list[Any] = [value]
    while unread:
        parent = unread.pop()
        for place, child in parent.items() if isinstance(parent, dict) else enumerate(parent):
            if isinstance(child, Decimal):
                parent[place] = _same_float(child)
            elif isinstance(child, dict | list):
                unread.append(child)
    return value


def _same_float(number: Decimal) -> float:
    """The ledger carries fractions in metadata as floats, so one that a float would change is refused."""
    if Decimal(repr(float(number))) != number:
        raise ValueError("It has a number that a 64-bit float would change; send that as a string")
    return float(number)


Amount = Annotated[
    Decimal,
    PlainValidator(_amount),
    WithJsonSchema({"anyOf": [{"type": "string", "pattern": f"^{_NUMBER}$"}, {"type": "number"}]}, "validation"),
    WithJsonSchema({"type": "string"}, "serialization"),
]
Time = Annotated[datetime, PlainValidator(_time), WithJsonSchema(_TIME_SCHEMA)]
Expiry = Annotated[
    float | datetime, PlainValidator(_expiry), WithJsonSchema({"anyOf": [*_DURATION_SCHEMAS, _TIME_SCHEMA]})
]
Duration = Annotated[float, PlainValidator(_duration), WithJsonSchema({"anyOf": _DURATION_SCHEMAS})]
Metadata = Annotated[
    dict[str, Any], PlainValidator(_metadata), WithJsonSchema({"type": "object", "additionalProperties": True})
]
Name = Annotated[str, Field(min_length=1, max_length=255)]
Reference = Annotated[Name, Field(description="Your name for this call, which makes it safe to repeat.")]

# In addresses. The ledger reads ids and days from their text.
HoldId = Annotated[str, WithJsonSchema({"type": "string", "format": "uuid"})]
Day = Annotated[str, WithJsonSchema({"type": "string", "format": "date"})]
Limit = Annotated[int, Field(ge=1, le=1000)]
