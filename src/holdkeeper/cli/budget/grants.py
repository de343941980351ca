"""`budget grant | end-grant | grants`."""

from dataclasses import asdict, fields
from datetime import datetime
from typing import Annotated

import typer

from holdkeeper.cli import pasted
from holdkeeper.cli.budget.credit_options import Category, Priority, prepaid_budget, to_expiry
from holdkeeper.cli.budget.wording import print_balance, tell
from holdkeeper.cli.options import Json, OperatorLedger, Reference, Url
from holdkeeper.cli.output import cell, print_json, print_table, say
from holdkeeper.model import Grant
from holdkeeper.values import trim


def grant(
    tenant: str,
    amount: str,
    reference: Reference = None,
    expires: Annotated[
        str, typer.Option(metavar="WHEN", help="After so long, as in 14d, or at a time, as in 2030-01-31T00:00Z.")
    ] = "never",
    priority: Priority = None,
    category: Category = None,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Add credit to a prepaid budget, or raise each cap of another until it resets. A negative amount takes back."""
    expiry = to_expiry(expires)
    with OperatorLedger(url) as ledger:
        tenant = pasted.tenant(ledger.database, tenant)
        reference = pasted.budget_call_reference(ledger.database, reference, "grant", tenant)
        balance = ledger.grant(
            tenant, trim(amount), reference=reference, expires=expiry, priority=priority, category=trim(category)
        )
    if expiry is not None and not balance.replayed:
        when = f"at {cell(expiry)}" if isinstance(expiry, datetime) else f"in {trim(expires)}"
        tell(f"Granted credit that expires {when}.", as_json)
    print_balance(tenant, balance, as_json)


def end_grant(
    tenant: str,
    reference: Annotated[str, typer.Argument(help="From `budget grants`.")],
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Expire what is left of a grant now. Open holds keep what they have reserved of it."""
    with OperatorLedger(url) as ledger:
        tenant = prepaid_budget(ledger.database, tenant)["tenant"]
        reference = pasted.budget_call_reference(ledger.database, reference, "grant", tenant)
        balance = ledger.end_grant(tenant, reference)
    if not balance.replayed:
        tell(f"Ended the grant {reference!r}.", as_json)
    print_balance(tenant, balance, as_json, if_replayed=f"The grant {reference!r} had ended already")


def grants(
    tenant: str,
    remaining: Annotated[bool, typer.Option("--remaining", help="Only those with credit left.")] = False,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """A prepaid budget's grants, oldest first, with what became of each."""
    with OperatorLedger(url) as ledger:
        tenant = prepaid_budget(ledger.database, tenant)["tenant"]
        found = [grant for grant in ledger.grants(tenant) if grant.remaining or not remaining]
    if as_json:
        print_json(found)
    elif found:
        rows = (asdict(grant) | {"expires_at": grant.expires_at or "never"} for grant in found)
        print_table(rows, *(field.name for field in fields(Grant)))
    else:
        say(f"The budget {tenant!r} has no grants{' with credit left' if remaining else ''}.")
