"""The tree of commands, and how an error becomes a sentence and an exit code."""

import os
import sys
from typing import Annotated, Any, NoReturn

import typer

from holdkeeper.cli import (
    audit,
    budget,
    events,
    health,
    holds,
    keys,
    migrate,
    policy,
    prune,
    reports,
    running,
    serve,
    ui,
)
from holdkeeper.cli.options import Url, command_group
from holdkeeper.cli.signals import deliver_stop_signals
from holdkeeper.db.url import url_variable
from holdkeeper.errors import HoldkeeperError, InvalidInput, Unavailable
from holdkeeper.values import printable, without_passwords

# Depending on its version, typer raises click's class or its own copy, and exports neither.
_UsageError: Any = typer.BadParameter.__base__
_CATCH_THEIR_SIGNALS = ("run", "dev", "ui", "serve")

app = command_group("A budget ledger on PostgreSQL that closes holds only on evidence.")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"holdkeeper {version('holdkeeper')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    context: typer.Context,
    database_url: Url = None,
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    if context.invoked_subcommand not in _CATCH_THEIR_SIGNALS:
        deliver_stop_signals()
    if database_url is not None:
        os.environ[url_variable()] = database_url  # for policies


for _command in (running.demo, running.dev, migrate.migrate, running.run, running.tick, health.status, health.check):
    app.command()(_command)
app.command("expiry-status", hidden=True)(health.status)
for _report in (reports.spend, reports.statement, reports.credits):
    app.command()(_report)
app.command()(policy.reconcile)
app.command()(prune.prune)
app.command()(ui.ui)
app.command()(serve.serve)
for _name, _group in {"budget": budget.app, "holds": holds.app, "policy": policy.app, "audit": audit.app}.items():
    app.add_typer(_group, name=_name)
app.add_typer(events.app, name="events")
app.add_typer(keys.app, name="key")


gateway_app = command_group("", no_args_is_help=False)
gateway_app.command()(running.cost_hold_expiry)


def run_and_exit(commands: typer.Typer) -> NoReturn:
    sys.path.append("")  # policies are often modules in the current folder; last, so that it shadows nothing
    if sys.stdout is None:
        sys.exit("Standard output is closed; redirect it to a file, or to /dev/null.")
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    try:
        sys.exit(commands(standalone_mode=False))
    except _UsageError as error:  # it may quote a misplaced URL
        lines = without_passwords(error.format_message()).split("\n")
        if len(lines) == 1 and (context := error.ctx):
            lines = [f"{lines[0].rstrip('.')}; see `{context.command_path} --help`."]
        print(*map(printable, lines), sep="\n", file=sys.stderr)
        sys.exit(2)
    except HoldkeeperError as error:
        message = str(error)
        if isinstance(error, Unavailable) and error.reference:
            message += f" Repeat it with --reference {error.reference}"
        print(printable(without_passwords(message)), file=sys.stderr)
        sys.exit(2 if isinstance(error, InvalidInput) else 1)
    except OSError as error:  # such as a full disk under stdout
        print(printable(str(error)), file=sys.stderr)
        sys.exit(1)
