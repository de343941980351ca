"""The bodies of requests. Their fields are the arguments of the Python calls."""

from typing import Annotated, Literal, NotRequired

from pydantic import ConfigDict, Field, with_config
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from holdkeeper.model import Every, Mode, Period
from holdkeeper.server.fields import Amount, Duration, Expiry, Metadata, Name, Reference, Time

_exact = with_config(ConfigDict(extra="forbid", strict=True))


@_exact
class Nothing(TypedDict):
    pass


@_exact
class Reserve(TypedDict):
    tenant: Name
    amount: Amount
    ttl: NotRequired[
        Annotated[
            Duration | None, Field(description="The lease; 60 s unless given. With null, no clock closes the hold.")
        ]
    ]
    reference: Reference
    also: NotRequired[list[Name]]
    metadata: NotRequired[Metadata | None]


@_exact
class Progress(TypedDict):
    total: Amount


@_exact
class Resize(TypedDict):
    amount: Amount


@_exact
class Settle(TypedDict):
    actual: Amount


@_exact
class Release(TypedDict):
    reason: NotRequired[str | None]


@_exact
class Refund(TypedDict):
    amount: NotRequired[Amount | None]
    reference: Reference
    note: NotRequired[str | None]


@_exact
class Adjust(TypedDict):
    tenant: Name
    amount: Amount
    reference: Reference
    note: NotRequired[str | None]
    also: NotRequired[list[Name]]
    metadata: NotRequired[Metadata | None]


@_exact
class NewGrant(TypedDict):
    tenant: Name
    amount: Amount
    reference: Reference
    expires: NotRequired[Expiry | None]
    priority: NotRequired[int | None]
    category: NotRequired[str | None]


@_exact
class EndGrant(TypedDict):
    tenant: Name
    reference: Annotated[Name, Field(description="The grant's.")]


@_exact
class SetAllowance(TypedDict):
    amount: Amount | None
    every: NotRequired[Every]
    rollover: NotRequired[Amount]
    start: NotRequired[Time | None]
    category: NotRequired[str | None]
    priority: NotRequired[int | None]


@_exact
class BudgetSettings(TypedDict, total=False):
    """A field that is left out stays as it is. A cap of null is unlimited."""

    cap: Amount | None
    period: Period
    caps: dict[Period, Amount | None]
    timezone: str
    prepaid: bool
    also: list[Name]
    mode: Mode
    label: str | None
    warn_at: list[Amount]
    warn_below: Amount | None
    unset: list[Literal["caps", "timezone", "also", "mode", "label", "warn_at", "warn_below", "delete_after"]]


@_exact
class DefaultSettings(BudgetSettings, total=False):
    delete_after: Duration | None
