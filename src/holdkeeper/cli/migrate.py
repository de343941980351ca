"""`migrate`."""

from typing import Annotated

import typer

from holdkeeper.cli.options import Json, Url, open_database
from holdkeeper.cli.output import print_json, say
from holdkeeper.db.migrate import MigrationReport
from holdkeeper.db.migrate import migrate as migrate_database

Roles = list[str] | None


def migrate(
    grant_app: Annotated[Roles, typer.Option(metavar="ROLE", help="Let this role make ledger calls and read.")] = None,
    grant_daemon: Annotated[Roles, typer.Option(metavar="ROLE", help="Let this role run the daemon and read.")] = None,
    grant_spender: Annotated[Roles, typer.Option(metavar="ROLE", help="Let it hold and charge, not make room.")] = None,
    grant_reader: Annotated[Roles, typer.Option(metavar="ROLE", help="Let it read, and change nothing.")] = None,
    revoke: Annotated[Roles, typer.Option(metavar="ROLE", help="End this role's earlier grants.")] = None,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Install, upgrade or repair the schema. Safe to repeat, and from several nodes at once."""
    with open_database(url) as database:
        report = migrate_database(
            database,
            grant_app=grant_app or (),
            grant_daemon=grant_daemon or (),
            grant_spender=grant_spender or (),
            grant_reader=grant_reader or (),
            revoke=revoke or (),
        )
    if as_json:
        print_json(report)
        return
    say(_what_migrate_did(report))
    for role in revoke or ():
        say(f"Ended the earlier grants of {role}.")
    kinds = {
        "an application": grant_app,
        "a daemon": grant_daemon,
        "a spender": grant_spender,
        "a reader": grant_reader,
    }
    for kind, roles in kinds.items():
        for role in roles or ():
            say(f"Granted {role} the rights of {kind}.")


def _what_migrate_did(report: MigrationReport) -> str:
    what = "the ledger" if report.kind == "ledger" else "the sweeper and audit chain for a gateway's tables"
    if not report.changed:
        return f"Up to date: {what}, schema version {report.version}."
    if not report.previous_version:
        return f"Installed {what}, schema version {report.version}."
    if report.previous_version < report.version:
        return f"Upgraded {what} from schema version {report.previous_version} to {report.version}."
    # Not "Repaired": an index or a trigger that the host has added also leads here.
    return f"Refreshed {what}, schema version {report.version}; any part that was missing is back."
