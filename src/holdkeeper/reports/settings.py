"""Settings in the form that the database keeps them, and the defaults that budgets take them from."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias, get_args

from holdkeeper.db.connection import Database
from holdkeeper.db.results import DEFAULTS_QUERY
from holdkeeper.model import Mode, Period
from holdkeeper.values import to_text

# By field, with amounts as strings: {"caps": {"day": "5"}, "also": ["company"]}.
Settings: TypeAlias = dict[str, Any]

PERIODS = get_args(Period)
MODES = get_args(Mode)
FIELDS = ("label", "prepaid", "caps", "timezone", "also", "mode", "warn_at", "warn_below", "delete_after")
CAN_BE_UNSET = tuple(field for field in FIELDS if field != "prepaid")

# What a budget has where neither it nor its default sets a field.
BUILT_IN: Settings = {
    "label": None,
    "prepaid": False,
    "timezone": "UTC",
    "also": [],
    "mode": "enforce",
    "warn_at": [],
    "warn_below": None,
}


def list_defaults(database: Database) -> dict[str, Settings]:
    return {row["prefix"]: row["settings"] for row in database.rows(DEFAULTS_QUERY, needs="ledger")}


def longest_prefix(prefixes: Iterable[str], tenant: str) -> str | None:
    """The default that a new budget of this name would follow."""
    return max(filter(tenant.startswith, prefixes), key=len, default=None)


def inherited(defaults: Mapping[str, Settings], prefix: str | None) -> Settings:
    """What a budget with nothing set on it has, if it follows this default or none."""
    default = {} if prefix is None else defaults[prefix]
    return BUILT_IN | {field: value for field, value in default.items() if field not in ("label", "delete_after")}


def in_force(budget: Mapping[str, Any]) -> Settings:
    """Every field of a row of the view holdkeeper.budgets, whose `settings` leave out the label and empty fields."""
    settings: Settings = BUILT_IN | budget["settings"] | {"label": budget["own"].get("label")}
    return settings


def stored_budget(database: Database, tenant: str) -> dict[str, Any] | None:
    """The default that it `follows`, its `own` fields and all `settings` in force. None if there is no such budget."""
    query = "SELECT follows, own, settings FROM holdkeeper.budgets WHERE tenant = %s"
    rows = database.rows(query, [to_text(tenant, "tenant")], needs="ledger")
    return rows[0] | {"settings": in_force(rows[0])} if rows else None


def mode_before_block(database: Database, tenant: str) -> Mode | None:
    """None if it had none of its own."""
    query = "SELECT earlier_mode FROM holdkeeper.budget WHERE tenant_id = %s AND own ->> 'mode' = 'blocked'"
    return next((row["earlier_mode"] for row in database.rows(query, [tenant])), None)
