"""Everything that holdkeeper raises."""

from collections.abc import Mapping
from datetime import datetime
from decimal import Decimal
from typing import Any
from uuid import UUID


class HoldkeeperError(Exception):
    """The base of every error here, and any database error that has no class of its own.

    Unless it is a refusal, it has what repeats the call: `getattr(ledger, error.operation)(**error.arguments)`.
    """

    operation: str | None = None
    arguments: Mapping[str, Any] = {}
    reference: str | None = None
    hold_id: UUID | None = None


class InvalidInput(HoldkeeperError):
    """An argument or a setting is not acceptable. Nothing was changed."""


class UnknownTenant(HoldkeeperError):
    """No budget has the name `tenant`, and no default matches it."""

    tenant: str


class UnknownHold(HoldkeeperError):
    """No hold has this id."""


class HoldClosed(HoldkeeperError):
    """The call needs an open hold."""


class Conflict(HoldkeeperError):
    """The call contradicts an earlier one."""


class Forbidden(HoldkeeperError):
    """The caller's role or key may not make this call. Nothing was changed."""


class SchemaError(HoldkeeperError):
    """The database lacks the schema that the call needs."""


# The attributes of `OverBudget` that a refusal shows over HTTP.
REFUSAL_FIGURES = ("tenant", "requested", "period", "cap", "spent", "held", "available", "resets_at")


class OverBudget(HoldkeeperError):
    """The budget `tenant` has too little available."""

    # Set by the ledger after construction, so that the error pickles like any other.
    tenant: str
    requested: Decimal
    period: str
    cap: Decimal | None  # None only for an unlimited budget that is blocked
    spent: Decimal
    held: Decimal
    available: Decimal
    resets_at: datetime | None


class Blocked(OverBudget):
    """The budget `tenant` is blocked, so it refuses every new hold and every raise."""


class Unavailable(HoldkeeperError):
    """The database did not answer in time, so the outcome is unknown. Repeating the call is safe."""
