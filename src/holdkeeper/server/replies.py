"""The bodies of replies, beside the ledger's own values, and how they all become JSON."""

import json
from dataclasses import dataclass, fields, is_dataclass
from datetime import datetime
from decimal import Decimal
from typing import Annotated, Any, Generic, Literal, NotRequired, TypeVar
from uuid import UUID

from pydantic import Field
from pydantic_core import to_json
from typing_extensions import TypedDict

from holdkeeper.model import Hold, Mode, Period
from holdkeeper.server.problems import Code
from holdkeeper.values import format_amount, json_default

Item = TypeVar("Item")


@dataclass(frozen=True, slots=True)
class Page(Generic[Item]):
    items: list[Item]
    next: Annotated[str | None, Field(description="Pass it as `after` for the next page. It is null on the last.")]


class Deletion(TypedDict):
    deleted: Annotated[bool, Field(description="False if there was nothing to delete.")]


class Health(TypedDict):
    healthy: Literal[True]


class Settings(TypedDict, total=False):
    """The fields that are set on a default."""

    caps: dict[Period, Decimal | None]
    timezone: str
    prepaid: bool
    also: list[str]
    mode: Mode
    label: str
    warn_at: list[Decimal]
    warn_below: Decimal | None
    delete_after: int


class Default(TypedDict):
    prefix: str
    settings: Settings


class Event(TypedDict):
    id: UUID
    at: datetime
    type: str
    tenant: str
    text: str
    data: dict[str, Any]
    delivery: Literal["pending", "delivered", "failed", "unsent"]


class Problem(TypedDict):
    """An RFC 9457 problem. A refusal has its budget's figures, unless that is outside the key's prefixes."""

    type: str
    title: str
    status: int
    code: Code
    detail: str
    tenant: NotRequired[str]
    requested: NotRequired[Decimal]
    period: NotRequired[Period]
    cap: NotRequired[Decimal | None]
    spent: NotRequired[Decimal]
    held: NotRequired[Decimal]
    available: NotRequired[Decimal]
    resets_at: NotRequired[datetime | None]


def _plain(value: Any) -> object:
    """Unlike `asdict`, this copies no metadata."""
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return json_default(value)


_encode = json.JSONEncoder(default=_plain, ensure_ascii=False, separators=(",", ":")).encode


def encode(reply: object) -> bytes:
    if type(reply) is Hold:  # most replies are holds, and this gives the same several times as fast
        return to_json(vars(reply) | {"amount": format_amount(reply.amount), "charged": format_amount(reply.charged)})
    return _encode(reply).encode()
