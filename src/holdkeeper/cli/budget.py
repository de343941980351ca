"""`budget set | show | list | grant | adjust`, and `spend`."""

import csv
import sys
from dataclasses import asdict
from typing import Annotated, Any, cast

import typer

from holdkeeper.cli import pasted
from holdkeeper.cli.holds import print_holds
from holdkeeper.cli.options import (
    SIGNED_ARGUMENTS,
    Json,
    Note,
    OperatorLedger,
    Reference,
    Url,
    command_group,
    day,
    open_database,
)
from holdkeeper.cli.output import cell, print_json, print_table, say
from holdkeeper.cli.pasted import trim
from holdkeeper.client.settings import Unchanged
from holdkeeper.errors import InvalidInput
from holdkeeper.model import Balance, Period
from holdkeeper.reports import budgets
from holdkeeper.values import format_amount, printable

app = command_group("Create, change and inspect budgets.")

_FIGURES = ("tenant", "cap", "spent", "held", "available", "resets_at")


@app.command("set")
def set_budget(
    tenant: str,
    cap: Annotated[str | None, typer.Option(metavar="AMOUNT", help="The most for one period, or unlimited.")] = None,
    period: Annotated[str | None, typer.Option(help="day, week, month (the default) or lifetime.")] = None,
    timezone: Annotated[str | None, typer.Option(help="Whose calendar, such as Europe/Berlin; UTC by default.")] = None,
    prepaid: Annotated[bool, typer.Option("--prepaid", help="The cap is the sum of its grants.")] = False,
    also: Annotated[
        list[str] | None,
        typer.Option(metavar="TENANT", help="A budget that its holds count against too. Repeatable; '' for none."),
    ] = None,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Create a budget, or change the named fields only."""
    cap = trim(cap)
    with OperatorLedger(url) as ledger:
        tenant = pasted.tenant(ledger.database, tenant)
        before = budgets.settings(ledger.database, tenant)
        if before is None and cap is None and not prepaid:
            raise InvalidInput(
                f"There is no budget {tenant!r}, and a new one needs a cap; "
                "add --cap AMOUNT, --cap unlimited or --prepaid."
            )
        linked = [pasted.tenant(ledger.database, name) for name in also or () if name]
        balance = ledger.set_budget(
            tenant,
            cap=Unchanged.VALUE if cap is None else None if cap.lower() in ("unlimited", "none") else cap,
            period=cast(Period | None, trim(period)),
            timezone=trim(timezone),
            prepaid=prepaid or None,
            also=linked if also else None,
        )
        change = _describe_change(tenant, before, budgets.settings(ledger.database, tenant) or {})
    print(printable(change), file=sys.stderr if as_json else sys.stdout)
    _print_balance(tenant, balance, as_json)


def _describe_change(tenant: str, before: dict[str, Any] | None, after: dict[str, Any]) -> str:
    def shown(value: object) -> str:
        return "unlimited" if value is None else "none" if value == [] else cell(value)

    if before is None:
        return f"Created the budget {tenant!r}."
    changes = [
        f"{name} from {shown(before[name])} to {shown(new)}" for name, new in after.items() if new != before[name]
    ]
    if changes:
        return f"Changed the budget {tenant!r}: {'; '.join(changes)}."
    return f"The budget {tenant!r} had these settings already, so nothing changed."


@app.command()
def show(tenant: str, url: Url = None, as_json: Json = False) -> None:
    """Why is this tenant refused? What its budgets have available, and the largest open holds in the way."""
    with open_database(url) as database:
        found = budgets.explain_budget(database, pasted.tenant(database, tenant))
    if as_json:
        print_json(found)
        return
    shown = [found, *found["counts_against"]]
    _print_budgets(shown, "period", "timezone")
    say()
    limiting = next((budget for budget in shown if budget["tenant"] == found["binds"]), None)
    if limiting is None:
        say("No cap applies.")
    elif limiting["available"] <= 0:
        say(f"Reserves are refused, since {limiting['tenant']} has nothing available.")
    else:
        say(f"A reserve of up to {cell(limiting['available'])} fits, which is what {limiting['tenant']} has available.")
    if found["largest_holds"]:
        say("Its largest open holds:")
        print_holds(found["largest_holds"])


@app.command("list")
def list_budgets(url: Url = None, as_json: Json = False) -> None:
    """Every budget, in its current period."""
    with open_database(url) as database:
        found = budgets.list_budgets(database)
    if as_json:
        print_json(found)
    elif found:
        _print_budgets(found, "period", "also")
    else:
        say("There are no budgets yet; create one with `holdkeeper budget set acme --cap 100`.")


@app.command(context_settings=SIGNED_ARGUMENTS)
def grant(tenant: str, amount: str, reference: Reference = None, url: Url = None, as_json: Json = False) -> None:
    """Add credit to a prepaid budget. A negative amount takes it back."""
    with OperatorLedger(url) as ledger:
        tenant = pasted.tenant(ledger.database, tenant)
        reference = pasted.budget_call_reference(ledger.database, reference, "grant", tenant)
        _print_balance(tenant, ledger.grant(tenant, trim(amount), reference=reference), as_json)


@app.command(context_settings=SIGNED_ARGUMENTS)
def adjust(
    tenant: str, amount: str, reference: Reference = None, note: Note = None, url: Url = None, as_json: Json = False
) -> None:
    """Record a charge that has no hold. A negative amount gives money back."""
    with OperatorLedger(url) as ledger:
        tenant = pasted.tenant(ledger.database, tenant)
        reference = pasted.budget_call_reference(ledger.database, reference, "adjust", tenant)
        _print_balance(tenant, ledger.adjust(tenant, trim(amount), reference=reference, note=note), as_json)


def spend(
    first: Annotated[str, typer.Option("--from", metavar="DAY", help="The first day, such as 2026-05-01.")],
    last: Annotated[str, typer.Option("--to", metavar="DAY", help="The last day; it is included.")],
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """What each tenant was charged, by its own calendar. Each charge counts once."""
    if as_csv and as_json:
        raise InvalidInput("--csv and --json exclude each other; give one of them.")
    days = day(first, "--from"), day(last, "--to")
    with open_database(url) as database:
        found = budgets.spend(database, *days)
    if as_json:
        print_json(found)
    elif as_csv:
        writer = csv.writer(sys.stdout)
        writer.writerow(["tenant", "spent", "charges"])
        writer.writerows([_csv_text(row["tenant"]), format_amount(row["spent"]), row["charges"]] for row in found)
    else:
        print_table(found, "tenant", "spent", "charges")


def _csv_text(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    text = printable(text) if sys.stdout.isatty() else text
    return f"'{text}" if text[0] in "=+-@'＝＋－＠" or text[0].isspace() else text  # noqa: RUF001


def _print_balance(tenant: str, balance: Balance, as_json: bool) -> None:
    figures = {"tenant": tenant} | asdict(balance)
    if as_json:
        print_json(figures)
        return
    if balance.replayed:
        say("This reference was applied before, so nothing changed.")
    _print_budgets([figures])


def _print_budgets(found: list[dict[str, Any]], *more_columns: str) -> None:
    unlimited = {"cap": "unlimited", "available": "unlimited"}
    print_table([budget | (unlimited if budget["cap"] is None else {}) for budget in found], *_FIGURES, *more_columns)
