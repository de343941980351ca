"""`holds list | show | settle | release | refund`."""

from dataclasses import asdict
from enum import StrEnum
from typing import Annotated

import typer

from holdkeeper.audit.chain import current_head
from holdkeeper.cli import pasted
from holdkeeper.cli.options import (
    SIGNED_ARGUMENTS,
    Json,
    Note,
    OperatorLedger,
    Reference,
    Url,
    command_group,
    open_database,
)
from holdkeeper.cli.output import note_if_cut, print_fields, print_json, print_table, say
from holdkeeper.errors import InvalidInput, UnknownHold
from holdkeeper.model import Hold
from holdkeeper.reports import holds
from holdkeeper.reports.pruned import pruning_note
from holdkeeper.values import format_duration, trim

app = command_group("Inspect holds, and close them as an operator.")

Id = Annotated[str, typer.Argument(metavar="ID", help="From `holds list` or `holds show`.")]


class State(StrEnum):
    HELD = "held"
    RECONCILED = "reconciled"
    REFUNDED = "refunded"
    EXPIRED = "expired"
    ALL = "all"


@app.command("list")
def list_holds(
    tenant: Annotated[str | None, typer.Option(help="Only those that count against this budget.")] = None,
    state: Annotated[State, typer.Option(help="Closed ones come newest first.")] = State.HELD,
    prefix: Annotated[str | None, typer.Option(help="Only those whose reference starts with this.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=1_000_000)] = 200,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Open holds, oldest first, with what will close each."""
    with open_database(url) as database:
        tenant = pasted.tenant(database, tenant)
        wanted = None if state is State.ALL else state.value
        found = holds.list_holds(database, tenant=tenant, state=wanted, prefix=prefix, limit=limit + 1)
    if as_json:
        print_json(found[:limit])
    elif found:
        print_holds(found[:limit])
    else:
        say("No holds match.")
    note_if_cut(found, limit)


@app.command()
def show(
    id_or_reference: str,
    tenant: Annotated[str | None, typer.Option(help="Whose reference it is, if several tenants use it.")] = None,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Was I charged? The hold, and its history from the chain, with who did what."""
    with open_database(url) as database:
        tenant = pasted.tenant(database, tenant)
        id_or_reference = pasted.hold_reference(database, id_or_reference, tenant)
        found = holds.search_holds(database, id_or_reference, tenant)
        if not found:
            problem = f"No hold has the id or reference {id_or_reference!r}; see `holdkeeper holds list`."
            raise UnknownHold(problem + pruning_note(database))
        if len(found) > 1:
            tenants = ", ".join(repr(hold["tenant"]) for hold in found[:5])
            raise InvalidInput(f"Several tenants use this reference ({tenants}); choose one with --tenant.")
        current_head(database)  # seals, so that each event has its seq
        hold = found[0] | {"history": holds.history(database, found[0]["id"])}
    if as_json:
        print_json(hold)
        return
    why = "closed_by" if hold["state"] == "held" else "refund_reason"
    print_fields(hold, "id", "tenant", "also", "reference", "state", why, "amount", "charged", "net_cost", "metadata")
    say()
    events = [
        event
        | {"event": event["kind"].removeprefix("ai."), "charge": event.get("charge_usd")}
        | {"amount": event.get("amount_usd", event.get("refund_amount_usd"))}
        for event in hold["history"]
    ]
    print_table(events, "seq", "at", "event", "amount", "charge", "by")


@app.command(context_settings=SIGNED_ARGUMENTS)
def settle(id: Id, actual: str, url: Url = None, as_json: Json = False) -> None:
    """State a hold's whole cost."""
    with OperatorLedger(url) as ledger:
        _print_hold(ledger.settle(trim(id), trim(actual)), as_json)


@app.command()
def release(id: Id, reason: Note = None, url: Url = None, as_json: Json = False) -> None:
    """Close a hold with no further charge."""
    with OperatorLedger(url) as ledger:
        _print_hold(ledger.release(trim(id), reason), as_json)


@app.command(context_settings=SIGNED_ARGUMENTS)
def refund(
    id: Id,
    amount: Annotated[str | None, typer.Argument(help="All that it charged, by default.")] = None,
    reference: Reference = None,
    note: Note = None,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Give back what a closed hold charged."""
    with OperatorLedger(url) as ledger:
        reference = pasted.refund_reference(ledger.database, reference, trim(id))
        hold = ledger.refund(trim(id), trim(amount), reference=reference, note=note)
        _print_hold(hold, as_json)
        if not as_json:
            print_fields(holds.search_holds(ledger.database, str(hold.id))[0], "net_cost")


def print_holds(found: list[holds.HoldReport]) -> None:
    rows = [hold | {"age": format_duration(hold["age_seconds"])} for hold in found]
    last_columns = ("age", "closed_by") if all(hold["state"] == "held" for hold in found) else ("held_at", "state")
    print_table(rows, "id", "tenant", "reference", "amount", "charged", *last_columns)


def _print_hold(hold: Hold, as_json: bool) -> None:
    if as_json:
        print_json(hold)
        return
    if hold.replayed:
        say("This was done before, so nothing changed.")
    print_fields(asdict(hold), "id", "tenant", "reference", "state", "amount", "charged")
