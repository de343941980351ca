"""The command line: parse, call, print."""

import os
import sys

import typer

from holdkeeper.cli import audit, budget, health, holds, policy, running, ui
from holdkeeper.cli.options import Url, command_group
from holdkeeper.db.url import url_variable
from holdkeeper.errors import HoldkeeperError, InvalidInput, Unavailable
from holdkeeper.values import printable, without_passwords

app = command_group("A budget ledger on PostgreSQL that closes holds only on evidence.")


@app.callback()
def _before_any_command(database_url: Url = None) -> None:
    if database_url is not None:
        os.environ[url_variable()] = database_url  # for policies


for _command in (running.demo, running.dev, running.migrate, running.run, running.tick, health.status, health.check):
    app.command()(_command)
app.command("expiry-status", hidden=True)(health.status)
app.command()(budget.spend)
app.command()(policy.reconcile)
app.command()(ui.ui)
for _name, _group in {"budget": budget.app, "holds": holds.app, "policy": policy.app, "audit": audit.app}.items():
    app.add_typer(_group, name=_name)


def main() -> None:
    _run(app)


def cost_hold_expiry() -> None:
    gateway_app = command_group("", no_args_is_help=False)
    gateway_app.command()(running.cost_hold_expiry)
    _run(gateway_app)


def _run(commands: typer.Typer) -> None:
    sys.path.append("")  # policies are often modules in the current folder; last, so that it shadows nothing
    try:
        sys.exit(commands(standalone_mode=False))
    except typer.TyperException as error:  # wrong usage, which may quote a misplaced URL
        lines = without_passwords(error.format_message()).split("\n")
        if len(lines) == 1 and (context := getattr(error, "ctx", None)):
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
