"""The commands under `budget`."""

from holdkeeper.cli.budget import allowance, changing, defaults, file, grants, viewing
from holdkeeper.cli.options import SIGNED_ARGUMENTS, command_group

app = command_group("Create, change and inspect budgets.")

app.command("set")(changing.set_budget)
app.command("list")(viewing.list_budgets)
for _command in (viewing.show, viewing.refusals, changing.block, changing.unblock, changing.delete):
    app.command()(_command)
for _signed in (changing.adjust, grants.grant):
    app.command(context_settings=SIGNED_ARGUMENTS)(_signed)
app.command("end-grant")(grants.end_grant)
for _other in (grants.grants, file.sync, file.export):
    app.command()(_other)
app.add_typer(allowance.app, name="allowance")
app.add_typer(defaults.app, name="default")
