"""`budget allowance set | show | stop`."""

from dataclasses import asdict
from enum import StrEnum
from typing import Annotated

import typer

from holdkeeper.cli.budget.credit_options import Category, Priority, prepaid_budget, to_start
from holdkeeper.cli.budget.wording import describe_change, outlook, print_balance, tell
from holdkeeper.cli.options import SIGNED_ARGUMENTS, Json, OperatorLedger, Url, command_group, open_database
from holdkeeper.cli.output import cell, print_fields, print_json, say
from holdkeeper.model import Allowance
from holdkeeper.reports import credit_outlook
from holdkeeper.reports.budgets import read_budget
from holdkeeper.values import trim

app = command_group("Credit that renews every day, week, month or year.")


class Every(StrEnum):
    DAY = "day"
    WEEK = "week"
    MONTH = "month"
    YEAR = "year"


@app.command("set", context_settings=SIGNED_ARGUMENTS)
def set_allowance(
    tenant: str,
    amount: str,
    every: Annotated[Every, typer.Option(help="How often it renews, by the budget's calendar.")] = Every.MONTH,
    rollover: Annotated[str, typer.Option(metavar="AMOUNT", help="The most that a renewal carries on.")] = "0",
    start: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="When it begins or began, as in 2030-01-31T00:00Z; now by default."),
    ] = None,
    priority: Priority = None,
    category: Category = None,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Start an allowance, or change it from its next renewal. Give all its terms each time."""
    starts_at = None if start is None else to_start(start)
    with OperatorLedger(url) as ledger:
        tenant = prepaid_budget(ledger.database, tenant)["tenant"]
        before = ledger.allowance(tenant)
        balance = ledger.set_allowance(
            tenant,
            trim(amount),
            every=every.value,
            rollover=trim(rollover),
            start=starts_at,
            priority=priority,
            category=trim(category),
        )
        after = credit_outlook.with_outlook(ledger.database, read_budget(ledger.database, tenant))
    if not balance.replayed:
        for sentence in (_describe_set(tenant, before, after["allowance"]), *outlook(after)):
            tell(sentence, as_json)
    print_balance(tenant, balance, as_json, if_replayed="The allowance had these terms already")


def _describe_set(tenant: str, before: Allowance | None, after: Allowance | None) -> str:
    if before is None or after is None:
        return f"Set the allowance of {tenant!r}."
    old, new = asdict(before), asdict(after)
    changes = [
        f"{term} from {_in_words(old[term])} to {_in_words(new[term])}" for term in new if old[term] != new[term]
    ]
    return describe_change(f"allowance of {tenant!r} from its next renewal", changes)


def _in_words(value: object) -> str:
    return "none" if value is None else cell(value)


@app.command()
def show(tenant: str, url: Url = None, as_json: Json = False) -> None:
    """When it next renews, and on what terms."""
    with open_database(url) as database:
        budget = prepaid_budget(database, tenant)
        terms = credit_outlook.allowance(database, budget["tenant"])
    shown = terms and {"tenant": budget["tenant"], **asdict(terms), "renews_at": budget["resets_at"]}
    if as_json:
        print_json(shown)
    elif shown:
        print_fields(shown, *shown)
    else:
        say(f"The budget {budget['tenant']!r} has no allowance that will renew.")


@app.command()
def stop(tenant: str, url: Url = None, as_json: Json = False) -> None:
    """Renew it no more. Its credit lasts until the renewal that was next, and none is carried on."""
    with OperatorLedger(url) as ledger:
        before = prepaid_budget(ledger.database, tenant)
        tenant = before["tenant"]
        balance = ledger.set_allowance(tenant, None)
    if not balance.replayed:
        tell(f"Stopped the allowance of {tenant!r} from {cell(before['resets_at'])} on.", as_json)
    print_balance(tenant, balance, as_json, if_replayed=f"The budget {tenant!r} had no allowance to stop")
