"""Write a limits file that changes nothing on this database, and gives an empty one the same limits."""

from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import tomli_w
from psycopg.rows import dict_row

from holdkeeper.db.connection import Database
from holdkeeper.db.results import DEFAULTS_QUERY
from holdkeeper.limits_file.blocked_names import BLOCKED_NAMES, settings_for_block
from holdkeeper.limits_file.reading import MODE_UNLESS_BLOCKED
from holdkeeper.reports.settings import FIELDS, PERIODS, Settings, in_force, inherited, longest_prefix
from holdkeeper.values import format_exact_duration

_EXPORT_SECONDS = 3600

_BUDGETS = "SELECT tenant, own, settings, is_synced FROM holdkeeper.budgets ORDER BY tenant"


def export(database: Database) -> Iterator[str]:
    """The file, a table at a time, from one snapshot."""
    with database.connection(_EXPORT_SECONDS, "ledger") as connection, connection.transaction():
        connection.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
        defaults: dict[str, Settings] = dict(connection.execute(DEFAULTS_QUERY).fetchall())
        for prefix, settings in defaults.items():
            yield _table("defaults", prefix, _without_usual_mode(settings))
        with connection.cursor("budgets", row_factory=dict_row) as cursor:
            for budget in cursor.execute(_BUDGETS):
                settings = _to_write(budget, defaults)
                # A follower with nothing set is made again by its first use, so it can be left out.
                # One that a sync made is written anyway, or `sync --prune` of this file would delete it.
                if settings or budget["is_synced"]:
                    yield _table("budgets", budget["tenant"], settings)
        for (name,) in connection.execute(BLOCKED_NAMES):
            yield _table("budgets", name, settings_for_block(name, defaults))


def _to_write(budget: dict[str, Any], defaults: dict[str, Settings]) -> Settings:
    """The fields set on it, and any others that it would not inherit as they are if it were made today."""
    prefix = longest_prefix(defaults, budget["tenant"])
    has, would_inherit = in_force(budget), inherited(defaults, prefix)
    # A budget has either caps or credit, so the fields of the other kind are left out.
    other_kind = ("caps",) if has["prepaid"] else ("prepaid", "warn_below")
    settings = {
        field: value
        for field, value in has.items()
        if field not in other_kind and (field in budget["own"] or value != would_inherit.get(field))
    }
    return _without_usual_mode(settings) if prefix is None else settings


def _without_usual_mode(settings: Settings) -> Settings:
    return {field: value for field, value in settings.items() if (field, value) != ("mode", "enforce")}


def _table(kind: str, name: str, settings: Settings) -> str:
    lines = [f"[{kind}.{_toml(name)}]"]
    lines += [_line(field, settings[field]) for field in FIELDS if field in settings]
    return "\n".join(lines) + "\n\n"


def _line(field: str, value: Any) -> str:
    match field:
        case "caps" if len(value) == 1:
            [(period, cap)] = value.items()
            return f"cap = {_amount(cap, 'unlimited')}\nperiod = {_toml(period)}"
        case "caps":
            caps = (f"{period} = {_amount(value[period], 'unlimited')}" for period in PERIODS if period in value)
            return f"caps = {{ {', '.join(caps)} }}"
        case "also":
            return f"also = [{', '.join(map(_toml, value))}]"
        case "warn_at":
            return f"warn_at = [{', '.join(value)}]"
        case "warn_below":
            return f"warn_below = {_amount(value, 'none')}"
        case "delete_after":
            return f"delete_after = {_toml('never' if value is None else format_exact_duration(value))}"
        case "mode" if value != "blocked":  # under the key `mode`, a sync would lift any later block
            return f"{MODE_UNLESS_BLOCKED} = {_toml(value)}"
    return f"{field} = {_toml('' if value is None else value)}"


def _amount(amount: str | None, word_for_none: str) -> str:
    return _toml(word_for_none) if amount is None else f"{Decimal(amount):f}"


def _toml(value: str | bool) -> str:
    """tomli_w leaves characters as they are that a terminal would act on, or that would mislead a reviewer."""
    text = tomli_w.dumps({"value": value}).removeprefix("value = ").removesuffix("\n")
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in text)
