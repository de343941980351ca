"""Budgets and their settings, as the commands print them."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from holdkeeper.cli.output import cell, print_json, print_table
from holdkeeper.model import Balance
from holdkeeper.reports.budgets import BudgetReport, figures
from holdkeeper.reports.settings import FIELDS, PERIODS, Settings
from holdkeeper.values import format_exact_duration, printable

FIGURES = ("tenant", "cap", "spent", "held", "available", "resets_at")

_PER = {"day": "a day", "week": "a week", "month": "a month", "lifetime": "in all"}
_USUAL: dict[str, object] = {"mode": "enforce", "label": None, "default": None}


def describe(field: str, value: Any) -> str:
    match field, value:
        case "caps", dict():
            caps = (f"{value[period] or 'unlimited'} {_PER[period]}" for period in PERIODS if period in value)
            return ", ".join(caps)
        case "cap", None:
            return "unlimited"
        case "delete_after", _:
            return "never" if value is None else format_exact_duration(value)
        case _, None | []:
            return "none"
        case _, bool():
            return "yes" if value else "no"
        case "label", _:
            return repr(value)
        case "warn_at", _:
            return ", ".join(f"{percent}%" for percent in value)
        case _, list() | tuple():
            return ", ".join(value)
    return str(value)


def differences(before: Settings, after: Settings) -> Iterator[tuple[str, str, str]]:
    """Each field that differs, with its old and its new value in words."""
    for field in FIELDS:
        old, new = (describe(field, side[field]) if field in side else "not set" for side in (before, after))
        if (field in before, before.get(field)) == (field in after, after.get(field)):
            continue
        if field == "caps" and len(before.get(field, ())) == len(after.get(field, ())) == 1:
            [(old_period, old_cap)], [(new_period, new_cap)] = before[field].items(), after[field].items()
            if old_period == new_period:
                field, old, new = "cap", describe("cap", old_cap), describe("cap", new_cap)
        yield field, old, new


def describe_change(what: str, changes: list[str]) -> str:
    if changes:
        return f"Changed the {what}: {'; '.join(changes)}."
    return f"The {what} had these settings already, so nothing changed."


def changes_between(before: Settings, after: Settings) -> list[str]:
    return [f"{field.replace('_', '-')} from {old} to {new}" for field, old, new in differences(before, after)]


def tell(sentence: str, as_json: bool) -> None:
    """What a command did. Beside JSON, it goes to stderr."""
    print(printable(sentence), file=sys.stderr if as_json else sys.stdout)


def as_row(budget: Mapping[str, Any]) -> dict[str, Any]:
    words = {name: "unlimited" for name in ("cap", "available") if budget[name] is None}
    return {**budget, **words, "default": None if budget.get("default") is None else repr(budget["default"])}


def columns_in_use(budgets: Iterable[Mapping[str, Any]], *columns: str) -> list[str]:
    """Those in which some budget has other than the usual value."""
    return [name for name in columns if any(budget.get(name) != _USUAL[name] for budget in budgets)]


def print_caps(budgets: list[BudgetReport], *more_columns: str) -> None:
    """A row for each cap of each budget."""
    rows = [
        as_row(budget | of_cap | {"period": period})
        for budget in budgets
        for period, of_cap in budget["by_period"].items()
    ]
    print_table(rows, *FIGURES, *more_columns)


def print_balance(
    tenant: str, balance: Balance, as_json: bool, *, if_replayed: str = "This reference was applied before"
) -> None:
    shown = {"tenant": tenant} | figures(balance) | {"replayed": balance.replayed}
    if as_json:
        print_json(shown)
        return
    if balance.replayed:
        tell(f"{if_replayed}, so nothing changed.", as_json)
    print_caps([shown], "period", *columns_in_use([shown], "mode"))


def outlook(budget: BudgetReport) -> Iterator[str]:
    """A sentence each for a budget's next expiry and its next renewal, if it has them."""
    tenant = budget["tenant"]
    if expiry := budget.get("next_expiry"):
        yield f"If {tenant} spends no more, {cell(expiry['amount'])} of its credit expires at {cell(expiry['at'])}."
    if terms := budget.get("allowance"):
        verb = "begins" if terms.start == budget["resets_at"] else "renews"
        rollover = f"a rollover of up to {cell(terms.rollover)}" if terms.rollover else "no rollover"
        rate = f"{cell(terms.amount)} a {terms.every}"
        yield f"The allowance of {tenant} {verb} at {cell(budget['resets_at'])}: {rate}, with {rollover}."
