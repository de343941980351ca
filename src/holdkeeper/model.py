"""The values that calls return and policies give."""

from dataclasses import dataclass, field
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Any, Literal, TypeAlias
from uuid import UUID

Amount: TypeAlias = Decimal | int | str | float
Duration: TypeAlias = timedelta | int | float
Period: TypeAlias = Literal["day", "week", "month", "lifetime"]
Every: TypeAlias = Literal["day", "week", "month", "year"]
Mode: TypeAlias = Literal["enforce", "observe", "blocked"]
OutcomeName: TypeAlias = Literal["kept", "released", "settled", "already_closed", "failed"]


@dataclass(frozen=True)  # no slots, so that db/results.py can fill it quickly
class Hold:
    """Money reserved for one piece of work, as the database last saw it."""

    id: UUID
    tenant: str
    also: tuple[str, ...]
    reference: str
    amount: Decimal
    charged: Decimal
    state: Literal["held", "reconciled", "refunded", "expired"]
    held_at: datetime
    age_seconds: float
    expires_at: datetime | None
    lapsed: bool
    settled_at: datetime | None
    refund_reason: str | None
    metadata: dict[str, Any] = field(hash=False)
    replayed: bool = False

    def __setstate__(self, state: dict[str, Any] | list[Any]) -> None:
        # A hold that 0.1 pickled, as into a task queue, has only its values.
        vars(self).update(state if isinstance(state, dict) else zip(self.__dataclass_fields__, state, strict=True))


@dataclass(frozen=True, slots=True)
class Balance:
    """A budget now, by its cap with the least available. `cap` and `available` are None when it is unlimited."""

    cap: Decimal | None
    spent: Decimal
    held: Decimal
    available: Decimal | None
    period_start: datetime | None
    resets_at: datetime | None
    replayed: bool = field(default=False, compare=False)
    period: Period = field(default="month", compare=False)
    mode: Mode = field(default="enforce", compare=False)
    by_period: dict[Period, "Balance"] = field(default_factory=dict, compare=False, repr=False)


@dataclass(frozen=True, slots=True)
class Budget:
    """A budget with the settings that are in force. `default` is the prefix of the default that it follows."""

    tenant: str
    label: str | None
    default: str | None
    prepaid: bool
    timezone: str
    also: tuple[str, ...]
    warn_at: tuple[Decimal, ...]
    warn_below: Decimal | None
    balance: Balance


@dataclass(frozen=True, slots=True)
class Grant:
    """Credit of a prepaid budget. `amount` is always the sum of `used`, `expired`, `taken_back` and `remaining`."""

    reference: str
    category: str | None
    amount: Decimal
    used: Decimal
    expired: Decimal
    taken_back: Decimal
    remaining: Decimal
    granted_at: datetime
    expires_at: datetime | None
    priority: int


@dataclass(frozen=True, slots=True)
class Allowance:
    """The terms of a prepaid budget's next renewal, as `set_allowance` takes them."""

    amount: Decimal
    every: Every
    rollover: Decimal
    start: datetime
    category: str | None
    priority: int


@dataclass(frozen=True, slots=True)
class Spend:
    """The sum and the number of the charges under one key.

    The key is None for those that lack a metadata key, or whose tenant has been erased.
    """

    key: str | None
    spent: Decimal
    charges: int


@dataclass(frozen=True, slots=True)
class Entry:
    """A line of a statement. The `amount` of a grant or an expiry adds to credit, and that of the others to spend."""

    at: datetime
    day: date
    kind: Literal["charge", "refund", "adjustment", "grant", "expiry", "pruned"]
    amount: Decimal
    balance: Decimal | None  # credit less spend after it, if the budget is prepaid and no later charge is pruned
    tenant: str
    hold_id: UUID | None
    reference: str
    note: str | None
    category: str | None
    metadata: dict[str, Any] = field(hash=False)
    cursor: str = field(compare=False, repr=False)


@dataclass(frozen=True, slots=True)
class Credits:
    """One category of credit over some days. `closing` is `opening` and `granted`, less the other three."""

    category: str | None
    opening: Decimal
    granted: Decimal
    used: Decimal
    expired: Decimal
    taken_back: Decimal
    closing: Decimal


@dataclass(frozen=True, slots=True)
class TickReport:
    """What one sweep did. All of it is durable and sealed into the chain."""

    holds_processed: int
    holds_succeeded: int
    holds_failed: int
    duration_ms: int
    tick_id: str
    expired_hold_ids: list[UUID]


@dataclass(frozen=True, slots=True)
class Keep:
    """The work may still be running: leave the hold open."""


@dataclass(frozen=True, slots=True)
class Release:
    """The work is over and cost nothing more."""


@dataclass(frozen=True, slots=True)
class Settle:
    """The work is over and cost `amount` in all."""

    amount: Amount


Decision: TypeAlias = Keep | Release | Settle


@dataclass(frozen=True, slots=True)
class Outcome:
    """What became of one hold that a policy was asked about."""

    hold: Hold
    outcome: OutcomeName
    reason: str | None

    @property
    def is_failure(self) -> bool:
        """True if the hold stays open because the policy or the database failed."""
        return self.reason not in (None, "changed", "no_reconciler")


@dataclass(frozen=True, slots=True)
class ReconcileReport:
    """One page of a policy's work. Pass `cursor` as `after` for the next; it is None on the last."""

    examined: int
    kept: int
    released: int
    settled: int
    already_closed: int
    failed: int
    cursor: str | None
    outcomes: list[Outcome]
