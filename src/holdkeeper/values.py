"""Turn callers' values into what the database takes, and its values into JSON.

The limits are the database's rules. These checks catch only what could not be sent, and amounts, which
`note` and policies must judge without a connection.
"""

import json
import math
import os
import random
import re
import time
from collections.abc import Collection, Mapping
from dataclasses import asdict, is_dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import ROUND_DOWN, Context, Decimal, InvalidOperation
from reprlib import repr as brief
from typing import TypeVar
from uuid import UUID

from holdkeeper.errors import InvalidInput

Text = TypeVar("Text", str, str | None)

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}

# Control characters, line separators, overrides of the writing direction, and surrogates, which UTF-8 cannot hold.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SPACES = "".join(filter(str.isspace, map(chr, range(0x3001))))  # the last is U+3000
# Zero-width spaces, the byte-order mark, and marks of writing direction.
_INVISIBLE = "\u200b\u2060\ufeff\u200e\u200f\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069"

# The database has the real limits. Input that is this far over them is not sent, as it would slow its whole batch.
_FAR_TOO_LONG = 1 << 16
_FAR_TOO_MANY = 100

# The least number that rounds to 10^15 at 12 places.
_TOO_LARGE = Decimal("999999999999999.9999999999995")
# Cutting after the 13th place cannot change how the database rounds to 12.
_LAST_PLACE = Decimal("1e-13")

# For ids. Not os.urandom: it releases the GIL, which wakes the sending thread early and so makes batches small.
_random = random.Random()
os.register_at_fork(after_in_child=_random.seed)


def to_amount(value: object, name: str = "amount", *, signed: bool = False) -> Decimal:
    try:
        amount = value if type(value) is Decimal else _to_decimal(value)
        if not amount.is_finite():
            raise InvalidOperation
    except InvalidOperation:
        raise InvalidInput(f"{name} must be a finite decimal number, not {brief(value)}.") from None
    if amount.copy_abs() >= _TOO_LARGE:
        raise InvalidInput(f"{name} must be below 10^15.")
    if amount < 0 and not signed:
        raise InvalidInput(f"{name} must not be negative, and {amount} is.")
    # The first test is the quicker, and passes the usual amounts.
    if ("E" not in (text := str(amount).upper()) and len(text) <= 15) or -13 <= int(amount.as_tuple().exponent) <= 15:
        return amount
    return amount.quantize(_LAST_PLACE, ROUND_DOWN, Context(28, traps=[]))  # PostgreSQL cannot read 1e-20000


def _to_decimal(value: object) -> Decimal:
    if isinstance(value, bool) or not isinstance(value, (Decimal, int, str, float)):
        raise InvalidOperation
    return Decimal(float.__repr__(value) if isinstance(value, float) else value)


def to_text(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise InvalidInput(f"{name} must be text, not {brief(value)}.")
    if len(value) > _FAR_TOO_LONG:
        raise InvalidInput(f"{name} is far too long; a name has 1 to 255 characters, and other text at most 16 KiB.")
    if "\0" in value:
        raise InvalidInput(f"{name} must not contain a NUL character.")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InvalidInput(f"{name} must be valid Unicode, with no lone surrogate.") from None
    return value


def to_optional_text(value: object, name: str) -> str | None:
    return None if value is None else to_text(value, name)


def to_tenants(value: object, name: str = "also") -> list[str]:
    if isinstance(value, str):
        return [to_text(value, name)]
    if not isinstance(value, Collection):
        raise InvalidInput(f"{name} must be a list of tenant names, not {brief(value)}.")
    tenants = list(dict.fromkeys(to_text(tenant, f"a tenant in {name}") for tenant in value))
    if len(tenants) > _FAR_TOO_MANY:
        raise InvalidInput(f"{name} names {len(tenants)} tenants, and a hold can count against at most 8 budgets.")
    return tenants


def to_seconds(value: object, name: str) -> float:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, (int, float, Decimal)):
        raise InvalidInput(f"{name} must be seconds or a timedelta, not {brief(value)}.")
    try:
        seconds = float(value)
    except (OverflowError, ValueError):
        seconds = math.inf
    if not 0 <= seconds < math.inf:
        raise InvalidInput(f"{name} must be a finite duration that is not negative.")
    return seconds


def to_timeout(value: object, name: str = "timeout") -> float:
    seconds = to_seconds(value, name)
    if not 0 < seconds <= 86_400:
        raise InvalidInput(f"{name} must be more than 0 seconds and at most a day.")
    return seconds


def to_limit(value: object, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not 1 <= value <= most:
        raise InvalidInput(f"limit must be a whole number from 1 to {most:,}.")
    return value


def parse_duration(text: str, name: str) -> float:
    """Seconds, from what someone typed as the option or variable `name`."""
    found = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?)([smhd]?)", text.strip())
    if not found:
        raise InvalidInput(f"{name} is {text!r}, which is not a duration; write it as 90, 90s, 5m, 9h or 2d.")
    return float(found[1]) * _UNIT_SECONDS[found[2] or "s"]


def to_hold_id(value: object) -> UUID:
    if isinstance(value, UUID):
        return value
    try:
        return UUID(to_text(value, "a hold's id"))
    except ValueError:
        raise InvalidInput(f"a hold's id must be a UUID, not {brief(value)}.") from None


def to_metadata(value: object) -> object:
    """Return a copy, so that the caller's later edits cannot reach a call that is still queued."""
    try:
        text = json.dumps(dict(value) if isinstance(value, Mapping) else value, allow_nan=False, ensure_ascii=False)
        copy = json.loads(to_text(text, "metadata"))
    except RecursionError:
        raise InvalidInput("metadata must be at most 32 levels deep.") from None
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"metadata must be a JSON object: {error}.") from None
    if "\\u0000" in text.replace("\\\\", ""):
        raise InvalidInput("metadata must not contain a NUL character.")
    return copy


def new_id() -> str:
    """A version 7 UUID in hex. Ids that grow with time keep index inserts on pages already in memory."""
    milliseconds, nanoseconds = divmod(time.time_ns(), 1_000_000)
    return f"{milliseconds:012x}7{nanoseconds >> 8:03x}8{nanoseconds & 255:02x}{_random.getrandbits(52):013x}"


def format_amount(amount: Decimal) -> str:
    """No exponent and no trailing zeros."""
    text = f"{amount:f}"
    return text.rstrip("0").removesuffix(".") if "." in text else text


def format_time(moment: datetime) -> str:
    return moment.astimezone(UTC).isoformat().replace("+00:00", "Z")


def format_duration(seconds: float) -> str:
    """Rounded down, in the largest unit of which there are at least two."""
    for unit, size in reversed(_UNIT_SECONDS.items()):
        if seconds >= 2 * size:
            return f"{int(seconds // size)}{unit}"
    return f"{int(seconds)}s"


def format_exact_duration(seconds: float) -> str:
    """In the largest unit that leaves no remainder."""
    for unit, size in reversed(_UNIT_SECONDS.items()):
        if seconds % size == 0:
            return f"{int(seconds // size)}{unit}"
    return f"{seconds}s"


def printable(text: str) -> str:
    """Escape what a terminal or a page would act on. All else stays as it was typed."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def trim(text: Text) -> Text:
    """Without the spaces and invisible marks that pasting leaves at the ends."""
    return text if text is None else text.strip(_SPACES + _INVISIBLE)


def without_passwords(text: str) -> str:
    """For text that others wrote, such as a policy's traceback, which may quote a connection string."""
    text = re.sub(r"(://[^\s:/@]*:)[^\s\"]*@", r"\1***@", text)
    return re.sub(r"""(?i)(password['"]?\s*[=:]\s*)('[^']*'|"[^"]*"|[^\s&"\\]+)""", r"\1***", text)


def json_default(value: object) -> object:
    """The `default=` of `json.dumps` for every value that holdkeeper prints."""
    match value:
        case Decimal():
            return format_amount(value)
        case datetime():
            return format_time(value)
        case UUID() | date():
            return str(value)
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    raise TypeError(f"{type(value).__name__} has no JSON form")
