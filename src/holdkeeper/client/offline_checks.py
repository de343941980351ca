"""The limits of sql/ledger/20_input.sql, for a block that runs while the database cannot judge its input.

Without them, the block would run and its cost be refused later. A test holds the two against each other.
"""

import json
from decimal import Decimal
from typing import Any

from holdkeeper.client.tickets import Call
from holdkeeper.errors import InvalidInput

_MOST_BYTES = 16_384
_TOO_LARGE_NUMBER = 10**4000


def check_reserve(call: Call) -> None:
    also = call.get("also", [])
    names = [("tenant", call["tenant"]), ("reference", call["reference"]), *(("a tenant in also", n) for n in also)]
    for field, name in names:
        if not 1 <= len(name) <= 255:
            raise InvalidInput(f"{field} must be 1 to 255 characters.")
    if not 1 <= call.get("ttl_seconds", 1) <= 30 * 86_400:
        raise InvalidInput("ttl must be from 1 second to 30 days.")
    if (count := len({call["tenant"], *also})) > 8:
        raise InvalidInput(
            "A hold can count against at most 8 budgets, its tenant and all that `also` reaches; "
            f"this would be {count}."
        )
    if "metadata" in call:
        _check_metadata(call["metadata"])


def check_reason(reason: str | None) -> None:
    if reason and len(reason.encode()) > _MOST_BYTES:
        raise InvalidInput("a note or a reason must be at most 16 KiB.")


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
    if size > _MOST_BYTES:
        raise InvalidInput("metadata must be at most 16 KiB as JSON.")
