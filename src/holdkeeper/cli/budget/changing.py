"""`budget set | block | unblock | delete | adjust`."""

import json
from typing import Annotated, Any

import typer

from holdkeeper.cli import pasted
from holdkeeper.cli.budget import setting_options as options
from holdkeeper.cli.budget.wording import changes_between, describe_change, print_balance, tell
from holdkeeper.cli.options import Json, Note, OperatorLedger, Reference, Url
from holdkeeper.cli.output import print_json
from holdkeeper.errors import InvalidInput, UnknownTenant
from holdkeeper.reports import budgets
from holdkeeper.reports.settings import FIELDS, list_defaults, longest_prefix, mode_before_block, stored_budget
from holdkeeper.values import trim


def set_budget(
    tenant: str,
    cap: options.Cap = None,
    period: options.Period = None,
    timezone: options.Timezone = None,
    prepaid: options.Prepaid = False,
    also: options.Also = None,
    mode: options.ModeOption = None,
    label: options.Label = None,
    warn_at: options.WarnAt = None,
    warn_below: options.WarnBelow = None,
    unset: options.Unset = None,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Create a budget, or change the named fields only. The others follow its default, if it has one."""
    with OperatorLedger(url) as ledger:
        database = ledger.database
        tenant = pasted.tenant(database, tenant)
        arguments = options.to_arguments(
            database,
            cap=cap,
            period=period,
            timezone=timezone,
            prepaid=prepaid,
            also=also,
            mode=mode,
            label=label,
            warn_at=warn_at,
            warn_below=warn_below,
            unset=unset,
        )
        before = stored_budget(database, tenant)
        if before or longest_prefix(list_defaults(database), tenant) is not None:
            options.check_one_cap_is_meant(arguments, list(ledger.balance(tenant).by_period))
        elif not (cap or prepaid):
            raise InvalidInput(f"There is no budget {tenant!r}, and a new one {options.NEEDS_A_CAP}")
        balance = ledger.set_budget(tenant, **arguments)
        tell(_describe_set(tenant, before, stored_budget(database, tenant)), as_json)
    print_balance(tenant, balance, as_json)


def _describe_set(tenant: str, before: dict[str, Any] | None, after: dict[str, Any] | None) -> str:
    if after is None:
        return f"The budget {tenant!r} was set, but has been deleted since."
    if before is None:
        follows = "" if after["follows"] is None else f", which follows the default {after['follows']!r}"
        return f"Created the budget {tenant!r}{follows}."
    changes = changes_between(before["settings"], after["settings"])
    if after["follows"] is not None:
        # Setting or unsetting a field is a change even at the same value: only an unset one follows the default.
        for field in FIELDS:
            is_same = before["settings"].get(field) == after["settings"].get(field)
            if is_same and (field in before["own"]) != (field in after["own"]):
                source = "set on it" if field in after["own"] else f"taken from the default {after['follows']!r}"
                changes.append(f"{field.replace('_', '-')} unchanged, but {source}")
    return describe_change(f"budget {tenant!r}", changes)


def block(tenant: str, url: Url = None, as_json: Json = False) -> None:
    """Refuse every new hold on this budget, and on all that count against it. Open holds finish."""
    with OperatorLedger(url) as ledger:
        tenant = pasted.tenant(ledger.database, tenant)
        before = budgets.read_budget(ledger.database, tenant)
        balance = ledger.set_budget(tenant, mode="blocked")
    if not before["exists"]:
        tell(f"Blocked {tenant!r}, a name under the default {before['default']!r} that was not in use.", as_json)
    elif before["mode"] == "blocked" and "mode" in before["own"]:
        tell(f"The budget {tenant!r} was blocked already, so nothing changed.", as_json)
    else:
        tell(f"Blocked the budget {tenant!r}.", as_json)
    print_balance(tenant, balance, as_json)


def unblock(tenant: str, url: Url = None, as_json: Json = False) -> None:
    """Lift a block. The budget gets back the mode that it had, or enforces its caps if its default is blocked."""
    with OperatorLedger(url) as ledger:
        tenant = pasted.tenant(ledger.database, tenant)
        balance = ledger.balance(tenant)
        if balance.mode == "blocked":
            mode = mode_before_block(ledger.database, tenant)
            balance = ledger.set_budget(tenant, mode=mode, unset=[] if mode else ["mode"])
            if balance.mode == "blocked":  # by its default
                balance = ledger.set_budget(tenant, mode="enforce")
            tell(f"Unblocked the budget {tenant!r}; its mode is {balance.mode}.", as_json)
        else:
            tell(f"The budget {tenant!r} was not blocked, so nothing changed.", as_json)
        for other in budgets.find_budget(ledger.database, tenant)["counts_against"]:
            if other["mode"] == "blocked":
                tell(f"Its reserves are still refused, since {other['tenant']!r} is blocked.", as_json)
    print_balance(tenant, balance, as_json)


def delete(tenant: str, url: Url = None, as_json: Json = False) -> None:
    """Drop a budget's settings, and take it off the lists. Open holds finish, and its history stays."""
    with OperatorLedger(url) as ledger:
        tenant = pasted.tenant(ledger.database, tenant)
        if not ledger.delete_budget(tenant):
            raise UnknownTenant(f"There is no budget {tenant!r}; see `holdkeeper budget list`.")
        prefix = longest_prefix(list_defaults(ledger.database), tenant)
    again = "" if prefix is None else f" Its next use makes it again, unblocked, from the default {prefix!r}."
    tell(f"Deleted the budget {tenant!r}.{again}", as_json)
    if as_json:
        print_json({"deleted": tenant})


def adjust(
    tenant: str,
    amount: str,
    reference: Reference = None,
    note: Note = None,
    also: Annotated[
        list[str] | None, typer.Option(metavar="TENANT", help="Another budget that it counts against. Repeatable.")
    ] = None,
    metadata: Annotated[str | None, typer.Option(metavar="JSON", help="An object to keep with the charge.")] = None,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Record a charge that has no hold. A negative amount gives money back."""
    parsed = None if metadata is None else _json_object(metadata)
    with OperatorLedger(url) as ledger:
        tenant = pasted.tenant(ledger.database, tenant)
        reference = pasted.budget_call_reference(ledger.database, reference, "adjust", tenant)
        others = [pasted.tenant(ledger.database, name) for name in also or ()]
        balance = ledger.adjust(tenant, trim(amount), reference=reference, note=note, also=others, metadata=parsed)
    print_balance(tenant, balance, as_json)


def _json_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(parsed := json.loads(text), dict):
            return parsed
    except (ValueError, RecursionError):
        pass
    raise InvalidInput("""--metadata must be a JSON object, such as '{"model": "gpt-4o"}'.""")
