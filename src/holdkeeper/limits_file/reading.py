"""Read a limits file. Its keys and types are checked here; the rules about limits are the database's."""

import re
import tomllib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from decimal import Decimal
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from holdkeeper.errors import InvalidInput
from holdkeeper.reports.settings import CAN_BE_UNSET, MODES, PERIODS, Settings
from holdkeeper.values import format_amount, parse_duration, to_amount, to_text

# Sets the mode as `mode` does, but leaves a block in place.
MODE_UNLESS_BLOCKED = "mode_unless_blocked"

_LONGEST_QUOTE = 80


@dataclass(frozen=True, slots=True)
class Limits:
    budgets: dict[str, Settings]
    defaults: dict[str, Settings]

    @property
    def is_empty(self) -> bool:
        return not self.budgets and not self.defaults


def read_limits(path: Path) -> Limits:
    try:
        document = _parse(path.read_text(encoding="utf-8-sig"))
        for name in document:
            _check_known(name, ("budgets", "defaults"), "table")
        return Limits(_tables(document, "budgets"), _tables(document, "defaults"))
    except OSError as error:
        raise InvalidInput(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InvalidInput(f"{path} is not UTF-8, as TOML must be; save it with that encoding.") from None
    except InvalidInput as error:
        raise InvalidInput(f"{path}: {error}") from None


def _parse(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text, parse_float=Decimal)
    except tomllib.TOMLDecodeError as error:
        # Before Python 3.14, only the message has the position.
        lines = text.split("\n")
        problem, _, position = str(error).rpartition(" (at ")
        found = re.match(r"line (\d+)", position)
        number = int(found[1]) if found else text.rstrip().count("\n") + 1
        line = lines[number - 1].strip()
        needs_quotes = line.startswith("[") and '"' not in line and problem.startswith(("Expected", "Invalid"))
        advice = '; a name goes in quotes, as in [budgets."user:17"]' if needs_quotes else ""
        raise InvalidInput(f"line {number}, {line[:_LONGEST_QUOTE]!r}, is not TOML: {problem}{advice}.") from None
    except (RecursionError, ValueError, ArithmeticError):
        raise InvalidInput("a value is far too long, or nested far too deeply.") from None


def _tables(document: dict[str, Any], kind: str) -> dict[str, Settings]:
    tables = document.get(kind, {})
    if not isinstance(tables, dict):
        raise InvalidInput(f'each of the {kind} is a table of its own, written [{kind}."NAME"].')
    found = {}
    for name, table in tables.items():
        if not isinstance(table, dict):
            raise InvalidInput(f'{name!r} is directly under [{kind}]; settings go under [{kind}."NAME"].')
        try:
            found[to_text(name, "its name")] = _settings(kind, name, table)
        except InvalidInput as error:
            raise InvalidInput(f'in [{kind}."{name}"], {error}') from None
    return found


def _settings(kind: str, name: str, table: dict[str, Any]) -> Settings:
    for key, value in table.items():
        if isinstance(value, dict) and key not in _READERS and not (value and value.keys() <= set(PERIODS)):
            whole = _dotted_name(f"{name}.{key}", value)
            raise InvalidInput(f'{key!r} is no setting; a name with a dot needs quotes: [{kind}."{whole}"].')
        _check_known(key, _READERS, "key")
    for first, second in (("cap", "caps"), ("period", "caps"), ("mode", MODE_UNLESS_BLOCKED)):
        if first in table and second in table:
            raise InvalidInput(f"{first} and {second} exclude each other; keep one of them.")
    if kind == "budgets" and "delete_after" in table:
        raise InvalidInput("delete_after is only for defaults.")
    settings = {key: _READERS[key](value, key) for key, value in table.items()}
    if "cap" in settings and "period" in settings:
        settings["caps"] = {settings.pop("period"): settings.pop("cap")}
    return settings


def _dotted_name(start: str, table: dict[str, Any]) -> str:
    """The name that someone meant, which TOML has read as tables within tables."""
    for key, value in table.items():
        if isinstance(value, dict) and key not in _READERS:
            return _dotted_name(f"{start}.{key}", value)
    return start


def _check_known(word: str, known: Collection[str], what: str) -> None:
    if word not in known:
        close = get_close_matches(word.lower(), known, n=1)
        advice = f"did you mean {close[0]!r}?" if close else f"use one of {', '.join(known)}."
        raise InvalidInput(f"{word!r} is an unknown {what}; {advice}")


def _require(value: object, wanted: Any, key: str, description: str) -> Any:
    if not isinstance(value, wanted) or (isinstance(value, bool) and wanted is not bool):
        given = {bool: str(value).lower(), str: repr(value), list: "a list", dict: "a table"}.get(type(value), value)
        raise InvalidInput(f"{key} must be {description}, not {str(given)[:_LONGEST_QUOTE]}.")
    return value


def _text(value: object, key: str) -> str:
    return to_text(_require(value, str, key, "text in quotes"), key)


def _choice(value: object, key: str, choices: Collection[str]) -> str:
    text = _text(value, key)
    _check_known(text, choices, f"value for {key}")
    return text


def _amount(value: object, key: str) -> str:
    return format_amount(to_amount(_require(value, int | Decimal | str, key, "a number"), key))


def _cap(value: object, key: str) -> str | None:
    if str(value).lower() == "unlimited":
        return None
    if (isinstance(value, str) and not any(map(str.isdigit, value))) or value == Decimal("inf"):
        raise InvalidInput(f'{key} must be a number or "unlimited", not {str(value)[:_LONGEST_QUOTE]!r}.')
    return _amount(value, key)


def _caps(value: object, key: str) -> dict[str, str | None]:
    caps = _require(value, dict, key, "a table such as { day = 5, month = 50 }")
    if not caps:
        raise InvalidInput(f'{key} is empty; give it a period, or write cap = "unlimited".')
    for period in caps:
        _check_known(period, PERIODS, "period")
    return {period: _cap(amount, f"{key}.{period}") for period, amount in caps.items()}


def _names(value: object, key: str) -> list[str]:
    names = _require(value, list, key, 'a list such as ["company"]')
    return sorted({_text(name, f"each name in {key}") for name in names})


def _percentages(value: object, key: str) -> list[str]:
    numbers = _require(value, list, key, "a list such as [80, 100]")
    return sorted({_amount(number, f"each percentage in {key}") for number in numbers}, key=Decimal)


def _duration(value: object, key: str) -> float | None:
    text = _require(value, str, key, 'a duration such as "7d"')
    if text.rstrip()[-1:].isdigit():  # a bare 7 would be seconds, and look like days
        raise InvalidInput(f'{key} needs a unit, as in "7d" or "90s", not {text[:_LONGEST_QUOTE]!r}.')
    return None if text == "never" else parse_duration(text, key)


def _fields(value: object, key: str) -> list[str]:
    return [_choice(field, key, CAN_BE_UNSET) for field in _require(value, list, key, 'a list such as ["caps"]')]


_READERS: dict[str, Callable[[object, str], object]] = {
    "cap": _cap,
    "period": lambda value, key: _choice(value, key, PERIODS),
    "caps": _caps,
    "timezone": _text,
    "prepaid": lambda value, key: _require(value, bool, key, "true or false"),
    "also": _names,
    "mode": lambda value, key: _choice(value, key, MODES),
    MODE_UNLESS_BLOCKED: lambda value, key: _choice(value, key, ("enforce", "observe")),
    "label": lambda value, key: _text(value, key) or None,
    "warn_at": _percentages,
    "warn_below": lambda value, key: None if value == "none" else _amount(value, key),
    "delete_after": _duration,
    "unset": _fields,
}
