"""Read the ledger's answers, which are JSON objects with the fields of the SQL type `holdkeeper.result`."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache
from typing import Any, TypeAlias, get_args
from uuid import UUID

from holdkeeper.errors import (
    Blocked,
    Conflict,
    Forbidden,
    HoldClosed,
    HoldkeeperError,
    InvalidInput,
    OverBudget,
    SchemaError,
    UnknownHold,
    UnknownTenant,
)
from holdkeeper.model import Balance, Budget, Grant, Hold, Period
from holdkeeper.values import to_optional_text

Result: TypeAlias = Mapping[str, Any]

# The columns of the view holdkeeper.holds that `hold_from_view` reads.
HOLD_COLUMNS = (
    "hold_id, tenant, also, reference, amount, charged, state, held_at, expires_at, settled_at, refund_reason, "
    "metadata, at"
)
BUDGET_COLUMNS = "tenant, label, follows, settings, balance"  # and those that `budget_from_view` reads
GRANT_COLUMNS = ", ".join(Grant.__dataclass_fields__)
BALANCE_QUERY = "SELECT holdkeeper.balance_of(%s::text) AS answer"
DEFAULTS_QUERY = "SELECT prefix, settings FROM holdkeeper.defaults ORDER BY prefix"

_LAST_CHARACTER = chr(0x10FFFF)

SUCCESSES = ("ok", "replayed")
_REFUSAL_BY_STATUS = {
    "invalid_input": InvalidInput,
    "unknown_tenant": UnknownTenant,
    "unknown_hold": UnknownHold,
    "hold_closed": HoldClosed,
    "conflict": Conflict,
    "forbidden": Forbidden,
    "over_budget": OverBudget,
    "blocked": Blocked,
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
    if result["status"] in SUCCESSES:
        return None
    error = _error_for(result["status"], result["message"])
    if isinstance(error, OverBudget):
        balance = balance_from(result)
        vars(error).update(
            {name: getattr(balance, name) for name in ("cap", "spent", "held", "available", "resets_at", "period")}
        )
        error.tenant, error.requested = result["balance"]["tenant"], Decimal(result["balance"]["requested"])
    elif isinstance(error, UnknownTenant):
        error.tenant = result["tenant"]
    return error


def accepted(result: Result) -> Result:
    """Return the result, or raise the error that it stands for."""
    if error := error_in(result):
        raise error
    return result


def hold_from(result: Result, known_id: UUID | None = None) -> Hold:
    return _hold(result, known_id or UUID(result["hold_id"]), _moment, result["status"] == "replayed")


def hold_from_view(row: Mapping[str, Any]) -> Hold:
    return _hold(row, row["hold_id"], lambda moment: moment and moment.astimezone(UTC), False)


@lru_cache(16)  # the holds of a batch share their times
def _moment(text: str | None) -> datetime | None:
    return None if text is None else datetime.fromisoformat(text).astimezone(UTC)


def _hold(fields: Mapping[str, Any], id: UUID, read_time: Callable[[Any], Any], is_replay: bool) -> Hold:
    at, held_at, expires_at = read_time(fields["at"]), read_time(fields["held_at"]), read_time(fields["expires_at"])
    # Every call runs this, and a frozen class's own __init__ sets each field by a slow call.
    hold = object.__new__(Hold)
    object.__setattr__(
        hold,
        "__dict__",
        {
            "id": id,
            "tenant": fields["tenant"],
            "also": tuple(fields["also"]),
            "reference": fields["reference"],
            "amount": Decimal(fields["amount"]),
            "charged": Decimal(fields["charged"]),
            "state": fields["state"],
            "held_at": held_at,
            "age_seconds": (at - held_at).total_seconds(),
            "expires_at": expires_at,
            "lapsed": fields["state"] == "held" and expires_at is not None and expires_at < at,
            "settled_at": read_time(fields["settled_at"]),
            "refund_reason": fields["refund_reason"],
            "metadata": fields["metadata"] or {},
            "replayed": is_replay,
        },
    )
    return hold


def balance_from(result: Result) -> Balance:
    return _balance(result["balance"], result["status"] == "replayed")


def budgets_query(prefix: str | None, after: str | None, limit: int) -> tuple[str, list[object]]:
    """One page of the budgets whose names begin with `prefix`."""
    prefix, after = to_optional_text(prefix, "prefix") or "", to_optional_text(after, "after") or ""
    query = f"""SELECT {BUDGET_COLUMNS} FROM holdkeeper.budgets
                WHERE tenant > %s AND tenant BETWEEN %s AND %s ORDER BY tenant LIMIT %s"""
    return query, [after, prefix, prefix + _LAST_CHARACTER * 255, limit]


def budget_from_view(row: Mapping[str, Any]) -> Budget:
    settings = row["settings"]
    return Budget(
        tenant=row["tenant"],
        label=row["label"],
        default=row["follows"],
        prepaid=settings["prepaid"],
        timezone=settings["timezone"],
        also=tuple(settings["also"]),
        warn_at=tuple(map(Decimal, settings.get("warn_at", ()))),
        warn_below=Decimal(settings["warn_below"]) if "warn_below" in settings else None,
        balance=_balance(row["balance"], False),
    )


def grant_from_view(row: Mapping[str, Any]) -> Grant:
    times = {name: row[name] and row[name].astimezone(UTC) for name in ("granted_at", "expires_at")}
    return Grant(**{**row, **times})


def _balance(figures: Mapping[str, Any], is_replay: bool) -> Balance:
    caps = figures.get("by_period", {figures["period"]: figures})
    by_period = {period: _one_cap(caps[period]) for period in get_args(Period) if period in caps}
    return replace(by_period[figures["period"]], replayed=is_replay, by_period=by_period)


def _one_cap(figures: Mapping[str, Any]) -> Balance:
    return Balance(
        figures["cap"] and Decimal(figures["cap"]),
        Decimal(figures["spent"]),
        Decimal(figures["held"]),
        figures["available"] and Decimal(figures["available"]),
        figures["period_start"] and datetime.fromisoformat(figures["period_start"]),
        figures["resets_at"] and datetime.fromisoformat(figures["resets_at"]),
        period=figures["period"],
        mode=figures["mode"],
    )
