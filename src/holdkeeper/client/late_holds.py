"""Work that ran unreserved gets its hold afterwards, so that its reference guards its cost like any other's.

The first call is the late reserve: one of nothing, which needs no room. If the reference has a hold already, it finds
that one. Ordinary calls then report the cost. If they meet `HoldClosed`, that hold was withdrawn meanwhile, and it all
begins again.
"""

import json
from decimal import Decimal
from typing import Any
from uuid import UUID

from holdkeeper.client.tickets import Call
from holdkeeper.db.results import Result
from holdkeeper.errors import InvalidInput

RELEASE_REASON = "unreserved"
_TTL_SECONDS = 60  # in case the process dies before it has closed the hold
_MOST_METADATA_BYTES = 16_384
_TOO_LARGE_NUMBER = 10**4000


def late_reserve(reserve: Call) -> Call:
    same = ("op", "hold_id", "tenant", "reference", "also", "metadata", "actor")
    call = {name: reserve[name] for name in same if name in reserve}
    return call | {"amount": "0", "ttl_seconds": _TTL_SECONDS, "after_work": True}


def found_id(answer: Result) -> str:
    return UUID(answer["hold_id"]).hex


def on_found_hold(call: Call, hold_id: str) -> Call:
    return call | {"hold_id": hold_id, "after_work": True}


def is_anothers_release(call: Call, hold_id: str | None) -> bool:
    """A hold that another caller took is theirs to release."""
    return bool(call["op"] == "release" and call["hold_id"] != hold_id)


def check_late_reserve(reserve: Call) -> None:
    """Refuse before the work what the database would refuse after it, when its cost would be lost.

    These are limits of sql/ledger/20_input.sql, and a test holds the two against each other.
    """
    also = reserve.get("also", [])
    names = [(field, reserve[field]) for field in ("tenant", "reference")] + [("a tenant in also", n) for n in also]
    for field, name in names:
        if not 1 <= len(name) <= 255:
            raise InvalidInput(f"{field} must be 1 to 255 characters.")
    if (count := len({reserve["tenant"], *also})) > 8:
        raise InvalidInput(
            "A hold can count against at most 8 budgets, its tenant and all that `also` reaches; "
            f"this would be {count}."
        )
    _check_metadata(reserve.get("metadata", {}))


def _check_metadata(metadata: object) -> None:
    if not isinstance(metadata, dict):
        raise InvalidInput("metadata must be a JSON object.")
    size = len(json.dumps(metadata, ensure_ascii=False).encode())
    values: list[tuple[Any, int]] = [(metadata, 1)]
    for value, depth in values:  # which grows as containers are met
        if isinstance(value, dict | list):
            if depth > 32:
                raise InvalidInput("metadata must be at most 32 levels deep.")
            values += [(inner, depth + 1) for inner in (value.values() if isinstance(value, dict) else value)]
        elif isinstance(value, int) and abs(value) >= _TOO_LARGE_NUMBER:
            raise InvalidInput("metadata must have no number of over 4,000 digits.")
        elif isinstance(value, float):  # PostgreSQL writes it without an exponent
            size += len(f"{Decimal(repr(value)):f}") - len(repr(value))
    if size > _MOST_METADATA_BYTES:
        raise InvalidInput("metadata must be at most 16 KiB as JSON.")
