"""`status` and `check`."""

import typer

from holdkeeper.cli.options import Json, Url, open_database
from holdkeeper.cli.output import print_json, print_table, progress_bar, say
from holdkeeper.reports import check as books
from holdkeeper.reports import status as health
from holdkeeper.values import format_duration


def status(url: Url = None, as_json: Json = False) -> None:
    """Say whether holds are being expired, from the database alone. Exits 1 if not. Also: expiry-status."""
    with open_database(url) as database:
        found = health.status(database)
    if as_json:
        print_json(found)
    else:
        _print_status(found)
    raise typer.Exit(0 if found.healthy else 1)


def _print_status(found: health.Status) -> None:
    say("Healthy." if found.healthy else "Unhealthy.", "bold green" if found.healthy else "bold red")
    for problem in found.problems:
        say(f"Problem: {problem}", "red")
    for warning in found.warnings:
        say(f"Warning: {warning}", "yellow")
    oldest = found.oldest_pending_seconds
    pending = "unknown" if found.pending is None else found.pending
    say(f"Pending holds: {pending}" + (f"; the oldest lapsed {format_duration(oldest)} ago." if oldest else "."))
    if found.audit.relay_in_use:
        say(f"Relay: at seq {found.audit.relay_position}, {found.audit.relay_lag_records} records behind.")
    if found.webhook.in_use:
        say(f"Events to deliver by webhook: {found.webhook.pending}.")
    if found.daemons:
        say()
        print_table(found.daemons, "host", "pid", "started_at", "last_tick_at", "consecutive_failures")
    if found.policies:
        say()
        print_table(found.policies, "prefix", "reconciler", "last_run_at", "open_holds", "failures")


def check(url: Url = None, as_json: Json = False) -> None:
    """Verify the chain, and that each budget's totals equal its holds and its audit records. Exits 1 if not."""
    with open_database(url) as database, progress_bar() as bar:
        found = books.check(database, lambda records, count: bar.track(records, count, description="Checking"))
    if as_json:
        print_json(found)
    elif found.ok:
        say(
            f"The chain holds ({found.chain.records} records), and the budgets add up ({found.budgets} in all).",
            "green",
        )
    else:
        for problem in found.problems:
            say(problem, "red")
    raise typer.Exit(0 if found.ok else 1)
