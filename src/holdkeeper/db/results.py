"""Read the rows of the SQL type `holdkeeper.result`."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, TypeAlias

from holdkeeper.errors import (
    Conflict,
    HoldClosed,
    HoldkeeperError,
    InvalidInput,
    OverBudget,
    SchemaError,
    UnknownHold,
    UnknownTenant,
)
from holdkeeper.model import Balance, Hold

Result: TypeAlias = Sequence[Any]

# Positions in a result. Rows are tuples because this is every call's hot path.
STATUS, HOLD_ID, TTL_SECONDS, MESSAGE, BALANCE = 0, 1, 13, 15, 16

# The columns of the view holdkeeper.holds that make a row for `hold_from`.
HOLD_COLUMNS = (
    "'ok' AS status, hold_id, tenant, also, reference, amount, charged, state, held_at, expires_at, settled_at, "
    "refund_reason, metadata, ttl_seconds, at"
)

SUCCESSES = ("ok", "replayed")
_REFUSAL_BY_STATUS = {
    "invalid_input": InvalidInput,
    "unknown_tenant": UnknownTenant,
    "unknown_hold": UnknownHold,
    "hold_closed": HoldClosed,
    "conflict": Conflict,
    "over_budget": OverBudget,
}
# The ledger's own answers to a call. Any other error says nothing about the call, which may succeed later.
REFUSALS = tuple(_REFUSAL_BY_STATUS.values())


def _error_for(status: str, message: str | None) -> HoldkeeperError:
    if refusal := _REFUSAL_BY_STATUS.get(status):
        return refusal(message)
    unknown = f"The database answered {status!r}, which this release does not know; upgrade holdkeeper."
    return SchemaError(f"{unknown} It said: {message}" if message else unknown)


def raise_refusal(status: str, message: str | None) -> None:
    """Return only for a status that is known to be a success."""
    if status not in SUCCESSES:
        raise _error_for(status, message)


def error_in(result: Result) -> HoldkeeperError | None:
    """None only for a status that is known to be a success."""
    if result[STATUS] in SUCCESSES:
        return None
    error = _error_for(result[STATUS], result[MESSAGE])
    if isinstance(error, OverBudget):
        balance = balance_from(result)
        vars(error).update(
            {name: getattr(balance, name) for name in ("cap", "spent", "held", "available", "resets_at")}
        )
        error.tenant, error.requested = result[BALANCE]["tenant"], Decimal(result[BALANCE]["requested"])
    return error


def accepted(result: Result) -> Result:
    """Return the result, or raise the error that it stands for."""
    if error := error_in(result):
        raise error
    return result


def hold_from(result: Result) -> Hold:
    status, id, tenant, also, reference, amount, charged, state = result[:8]
    held_at, expires_at, settled_at, refund_reason, metadata, _, at = result[8:15]
    held_at, expires_at = held_at.astimezone(UTC), expires_at and expires_at.astimezone(UTC)
    return Hold(
        id,
        tenant,
        tuple(also),
        reference,
        amount,
        charged,
        state,
        held_at,
        (at - held_at).total_seconds(),
        expires_at,
        state == "held" and expires_at is not None and expires_at < at,
        settled_at and settled_at.astimezone(UTC),
        refund_reason,
        metadata or {},
        status == "replayed",
    )


def hold_from_view(row: Mapping[str, Any]) -> Hold:
    """For a row that starts with HOLD_COLUMNS."""
    return hold_from(list(row.values()))


def balance_from(result: Result) -> Balance:
    figures = result[BALANCE]
    return Balance(
        figures["cap"] and Decimal(figures["cap"]),
        Decimal(figures["spent"]),
        Decimal(figures["held"]),
        figures["available"] and Decimal(figures["available"]),
        figures["period_start"] and datetime.fromisoformat(figures["period_start"]),
        figures["resets_at"] and datetime.fromisoformat(figures["resets_at"]),
        replayed=result[STATUS] == "replayed",
    )
