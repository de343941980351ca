"""`budget default set | list | delete`."""

from typing import Annotated

import typer

from holdkeeper.cli.budget import setting_options as options
from holdkeeper.cli.budget.wording import changes_between, describe, describe_change, tell
from holdkeeper.cli.options import Json, OperatorLedger, Url, command_group, open_database
from holdkeeper.cli.output import print_json, print_table, say
from holdkeeper.errors import HoldkeeperError, InvalidInput
from holdkeeper.reports.settings import BUILT_IN, FIELDS, Settings, list_defaults
from holdkeeper.values import parse_duration, trim

app = command_group("Settings for every tenant whose name has a prefix.")

Prefix = Annotated[str, typer.Argument(help="Such as user:. It is taken as typed, and '' matches every name.")]

_UNSET = BUILT_IN | {"delete_after": None}


@app.command("set")
def set_default(
    prefix: Prefix,
    cap: options.Cap = None,
    period: options.Period = None,
    timezone: options.Timezone = None,
    prepaid: options.Prepaid = False,
    also: options.Also = None,
    mode: options.ModeOption = None,
    label: options.Label = None,
    warn_at: options.WarnAt = None,
    warn_below: options.WarnBelow = None,
    delete_after: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="Delete followers with nothing set that are idle so long, or never."),
    ] = None,
    unset: options.Unset = None,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Create a default, or change the named fields only. Its followers change with it."""
    with OperatorLedger(url) as ledger:
        arguments = options.to_arguments(
            ledger.database,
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
        if delete_after is not None:
            is_never = trim(delete_after) in ("never", "")
            arguments["delete_after"] = None if is_never else parse_duration(trim(delete_after), "--delete-after")
        before = list_defaults(ledger.database).get(prefix)
        if before is not None:
            options.check_one_cap_is_meant(arguments, list(before.get("caps", ())))
        elif not (cap or prepaid):
            raise InvalidInput(f"There is no default {prefix!r}, and a new one {options.NEEDS_A_CAP}")
        ledger.set_default(prefix, **arguments)
        after = list_defaults(ledger.database).get(prefix, {})
    if before is None:
        tell(f"Created the default {prefix!r}.", as_json)
    else:
        tell(describe_change(f"default {prefix!r}", changes_between(_UNSET | before, _UNSET | after)), as_json)
    if as_json:
        print_json({"prefix": prefix} | _UNSET | after)
    else:
        _print_defaults({prefix: after})


@app.command("list")
def list_all(url: Url = None, as_json: Json = False) -> None:
    """Every default."""
    with open_database(url) as database:
        found = list_defaults(database)
    if as_json:
        print_json([{"prefix": prefix} | _UNSET | settings for prefix, settings in found.items()])
    elif found:
        _print_defaults(found)
    else:
        say("There are no defaults yet; create one with `holdkeeper budget default set user: --cap 100`.")


@app.command()
def delete(prefix: Prefix, url: Url = None, as_json: Json = False) -> None:
    """Delete a default. Followers without caps of their own take the next longest that matches, or are unknown."""
    with OperatorLedger(url) as ledger:
        if not ledger.delete_default(prefix):
            raise HoldkeeperError(f"There is no default {prefix!r}; see `holdkeeper budget default list`.")
    tell(f"Deleted the default {prefix!r}.", as_json)
    if as_json:
        print_json({"deleted": prefix})


def _print_defaults(defaults: dict[str, Settings]) -> None:
    """The prefix is in quotes, since it may be empty or end in a space."""
    rows = [
        {"prefix": repr(prefix)}
        | {field: describe(field, value) for field, value in settings.items() if value != _UNSET.get(field)}
        for prefix, settings in defaults.items()
    ]
    in_use = [field for field in FIELDS if any(field in row for row in rows)]
    print_table(rows, "prefix", *sorted(in_use, key=lambda field: field == "label"))
