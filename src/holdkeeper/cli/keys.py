"""`key create`, `key list` and `key revoke`."""

import sys
from dataclasses import asdict
from enum import Enum
from typing import Annotated

import typer

from holdkeeper import keys
from holdkeeper.cli.options import Json, Url, command_group, open_database
from holdkeeper.cli.output import print_json, print_table, say
from holdkeeper.errors import HoldkeeperError
from holdkeeper.values import trim

app = command_group("The keys that callers of `holdkeeper serve` show.")


class Can(Enum):
    SPEND = "spend"
    READ = "read"
    MANAGE = "manage"


@app.command()
def create(
    name: Annotated[str, typer.Argument(help="What the audit chain calls this key. A name is used only once.")],
    can: Annotated[Can, typer.Option(help="Take and close holds, read reports, or do all.")],
    prefix: Annotated[
        list[str] | None, typer.Option(help="Reach only the tenants that start so. Repeat it for several.")
    ] = None,
    url: Url = None,
) -> None:
    """Make a key, and print it. It is not stored, so it cannot be shown again."""
    name = trim(name)
    with open_database(url) as database:
        secret = keys.create_key(database, name, can.value, prefix or ())
        try:
            print(secret, flush=True)
        except OSError as error:
            keys.revoke_key(database, name)
            raise HoldkeeperError(
                f"The key could not be printed ({error.strerror}), so it is revoked; make one under another name."
            ) from error
    print("Keep this key now; it cannot be shown again.", file=sys.stderr)


@app.command("list")
def list_keys(url: Url = None, as_json: Json = False) -> None:
    """List the keys, revoked ones too."""
    with open_database(url) as database:
        found = [asdict(key) for key in keys.list_keys(database)]
    if as_json:
        print_json(found)
    elif found:
        rows = [key | {"prefixes": key["prefixes"] or "(every tenant)"} for key in found]
        print_table(rows, "name", "can", "created_at", "revoked_at", "prefixes")
    else:
        say("There are no keys; make one with `holdkeeper key create`.")


@app.command()
def revoke(name: str, url: Url = None, as_json: Json = False) -> None:
    """End a key. Every server refuses it within 5 s, and its open holds stay until they are closed or lapse."""
    name = trim(name)
    with open_database(url) as database:
        has_changed = keys.revoke_key(database, name)
    if as_json:
        print_json({"name": name, "changed": has_changed})
    else:
        say(f"Key {name} is revoked." if has_changed else f"Key {name} was revoked already.")
