"""The commands under `budget`."""

from holdkeeper.cli.budget import changing, defaults, file, viewing
from holdkeeper.cli.options import SIGNED_ARGUMENTS, command_group

app = command_group("Create, change and inspect budgets.")

app.command("set")(changing.set_budget)
app.command("list")(viewing.list_budgets)
for _command in (viewing.show, viewing.refusals, changing.block, changing.unblock, changing.delete):
    app.command()(_command)
for _signed in (changing.grant, changing.adjust):
    app.command(context_settings=SIGNED_ARGUMENTS)(_signed)
app.command()(file.sync)
app.command()(file.export)
app.add_typer(defaults.app, name="default")
