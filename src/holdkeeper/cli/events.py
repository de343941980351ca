"""`events` and `events test`."""

import time
from enum import StrEnum
from typing import Annotated

import typer

from holdkeeper.cli import pasted
from holdkeeper.cli.options import Json, Url, command_group, open_database
from holdkeeper.cli.output import note_if_cut, print_json, print_table, say
from holdkeeper.errors import InvalidInput
from holdkeeper.events import message, store, webhook

app = command_group("List budgets' events with their delivery by webhook, newest first.", no_args_is_help=False)


class Type(StrEnum):
    WARNING = "budget.warning"
    REFUSED = "budget.refused"
    CREDIT_LOW = "credit.low"


class Delivery(StrEnum):
    PENDING = "pending"
    DELIVERED = "delivered"
    FAILED = "failed"
    UNSENT = "unsent"


@app.callback(invoke_without_command=True)
def list_events(
    context: typer.Context,
    tenant: Annotated[str | None, typer.Option(help="Only this budget's.")] = None,
    type: Annotated[Type | None, typer.Option(help="Only those of this type.")] = None,
    delivery: Annotated[Delivery | None, typer.Option(help="Only those whose delivery is this.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=1_000_000)] = 200,
    url: Url = None,
    as_json: Json = False,
) -> None:
    if context.invoked_subcommand:
        return
    with open_database(url) as database:
        tenant = pasted.tenant(database, tenant)
        found = store.list_events(
            database, tenant=tenant, type=type and type.value, delivery=delivery and delivery.value, limit=limit + 1
        )
    if as_json:
        print_json(found[:limit])
    elif found:
        rows = [event | {"what": f"{event['text']} {event['last_error'] or ''}".rstrip()} for event in found[:limit]]
        print_table(rows, "at", "type", "delivery", "attempts", "what")
    else:
        say("No events match.")
    note_if_cut(found, limit)


@app.command()
def test(context: typer.Context, as_json: Json = False) -> None:
    """Post a sample now. It says what HOLDKEEPER_WEBHOOK_URL answered, and exits 1 unless that was 2xx."""
    from holdkeeper.events.post import REQUEST_SECONDS, post  # slow to import

    target = webhook.take_from_environment()
    if target is None:
        raise InvalidInput(f"{webhook.URL_VARIABLE} is not set; set it to the URL that the daemon is to post to.")
    sample = message.sample()
    answer = post(target, sample, time.monotonic() + REQUEST_SECONDS, with_body=True)
    if as_json or (context.parent and context.parent.params["as_json"]):
        about = {"id": sample.id, "signed": bool(target.key), "delivered": answer.is_delivered}
        print_json(about | {"status": answer.status, "summary": answer.summary, "body": answer.body})
    else:
        what = f"{'A signed' if target.key else 'An unsigned'} sample was {'' if answer.is_delivered else 'not '}"
        say(f"{what}delivered. {answer.summary}", "green" if answer.is_delivered else "red")
        if answer.body.strip():
            say(f"It said: {answer.body.strip()}")
    raise typer.Exit(0 if answer.is_delivered else 1)
