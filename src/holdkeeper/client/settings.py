"""Turn the settings that a caller names into the JSON that the database takes. Their limits are its rules."""

import enum
from collections.abc import Callable, Collection, Mapping
from reprlib import repr as brief

from holdkeeper.errors import InvalidInput
from holdkeeper.values import parse_duration, to_amount, to_seconds, to_tenants, to_text


class Unchanged(enum.Enum):
    """The default of an argument for which None has a meaning of its own."""

    VALUE = enum.auto()


def _amount(value: object, name: str) -> str | None:
    return None if value is None else str(to_amount(value, name))


def _caps(value: object, name: str) -> dict[str, str | None]:
    if not isinstance(value, Mapping) or not value:
        raise InvalidInput(f"{name} must give an amount for each period, as in {{'day': 5}}, not {brief(value)}.")
    return {to_text(period, f"a period in {name}"): _amount(cap, "cap") for period, cap in value.items()}


def _flag(value: object, name: str) -> bool:
    if not isinstance(value, bool):
        raise InvalidInput(f"{name} must be True or False.")
    return value


def _listed(value: object, name: str) -> Collection[object]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Collection):
        raise InvalidInput(f"{name} must be a list, not {brief(value)}.")
    return value


def _duration(value: object, name: str) -> float:
    return parse_duration(value, name) if isinstance(value, str) else to_seconds(value, name)


_CONVERTERS: dict[str, Callable[[object, str], object]] = {
    "cap": _amount,
    "period": to_text,
    "caps": _caps,
    "timezone": to_text,
    "prepaid": _flag,
    "also": to_tenants,
    "mode": to_text,
    "label": to_text,
    "warn_at": lambda value, name: [
        str(to_amount(percent, f"a percentage in {name}")) for percent in _listed(value, name)
    ],
    "warn_below": _amount,
    "delete_after": _duration,
    "unset": lambda value, name: [to_text(field, f"a field in {name}") for field in _listed(value, name)],
}
# For the other fields, None is the same as leaving them out.
_CAN_BE_NONE = ("cap", "label", "warn_below", "delete_after")


def to_settings(**named: object) -> dict[str, object]:
    return {
        name: None if value is None else _CONVERTERS[name](value, name)
        for name, value in named.items()
        if value is not Unchanged.VALUE and (value is not None or name in _CAN_BE_NONE)
    }
