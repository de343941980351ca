"""`reconcile`, and `policy list | drop`."""

import sys
import threading
from contextlib import closing
from dataclasses import asdict
from decimal import Decimal
from typing import Annotated
from uuid import UUID

import typer

from holdkeeper.cli import pasted
from holdkeeper.cli.options import Json, Url, command_group, open_database, policy_seconds
from holdkeeper.cli.output import print_json, print_table, progress_bar, say
from holdkeeper.model import Outcome, ReconcileReport
from holdkeeper.policy import cover
from holdkeeper.policy.reconcile import OUTCOMES, reconcile_all, summarise
from holdkeeper.policy.reconcilers import prepare
from holdkeeper.policy.runner import Runner
from holdkeeper.policy.selection import Selection
from holdkeeper.values import format_duration, parse_duration, trim

app = command_group("See and end the cover that daemons have recorded for their policies.")


def reconcile(
    reconciler: Annotated[str, typer.Option("--policy", metavar="RECONCILER", help="package.module:name or FILE.sql")],
    older_than: Annotated[str, typer.Option(metavar="DURATION", help="Ask only about holds older than this.")],
    prefix: Annotated[str | None, typer.Option(help="Only those whose reference starts with this.")] = None,
    tenant: Annotated[str | None, typer.Option(help="Only those that count against this budget.")] = None,
    timeout: Annotated[str, typer.Option("--policy-timeout", metavar="DURATION", help="For one hold.")] = "5s",
    apply: Annotated[bool, typer.Option("--apply", help="Apply the decisions.")] = False,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Ask a policy about open holds. A dry run without --apply. Exits 1 if the policy or the database failed."""
    from holdkeeper.daemon.logs import send_logs_to

    send_logs_to(sys.stderr)
    age = parse_duration(older_than, "--older-than")
    seconds = policy_seconds(timeout)
    outcomes: list[Outcome] = []
    costs: dict[UUID, Decimal] = {}
    with open_database(url) as database, closing(Runner()) as runner, progress_bar() as bar:
        selection = Selection(age, pasted.tenant(database, tenant), prefix)
        policy = prepare(trim(reconciler), database, seconds)
        task = bar.add_task("Asking", total=database.rows(*selection.count_query(), needs="ledger")[0]["count"])

        def collect(outcome: Outcome, detail: str | None) -> None:
            outcomes.append(outcome)
            if outcome.outcome == "settled" and detail:
                costs[outcome.hold.id] = Decimal(detail)
            bar.advance(task)

        reconcile_all(database, runner, policy, selection, dry_run=not apply, stop=threading.Event(), listener=collect)
    report = summarise(sorted(outcomes, key=lambda outcome: (outcome.hold.held_at, outcome.hold.id)), None)
    if as_json:
        with_costs = [asdict(each) | {"cost": costs.get(each.hold.id)} for each in report.outcomes]
        print_json(asdict(report) | {"outcomes": with_costs, "dry_run": not apply})
    else:
        _print_report(report, costs, apply)
    raise typer.Exit(1 if any(outcome.is_failure for outcome in outcomes) else 0)


def _print_report(report: ReconcileReport, costs: dict[UUID, Decimal], is_applied: bool) -> None:
    heading = "outcome" if is_applied else "would_be"
    rows = [
        asdict(each.hold)
        | {"age": format_duration(each.hold.age_seconds), heading: each.outcome}
        | {"cost": costs.get(each.hold.id), "why": each.reason}
        for each in report.outcomes
    ]
    if rows:
        print_table(rows, "id", "tenant", "reference", "amount", "age", heading, "cost", "why")
        say()
    counts = ", ".join(f"{getattr(report, name)} {name.replace('_', ' ')}" for name in OUTCOMES)
    say(f"Examined {report.examined}: {counts}.")
    if not is_applied:
        say("This was a dry run, and nothing changed; add --apply to do it.", "bold")


@app.command("list")
def list_policies(url: Url = None, as_json: Json = False) -> None:
    """The prefixes whose holds no sweeper expires."""
    with open_database(url) as database:
        found = cover.covers(database)
    if as_json:
        print_json(found)
    elif found:
        rows = [policy | {"prefix": policy["prefix"] or "(all)"} for policy in found]
        print_table(rows, "prefix", "reconciler", "last_run_at", "open_holds", "lapsed_holds", "last_error")
    else:
        say("No prefix is covered; `holdkeeper run --policy PREFIX=RECONCILER` covers one.")


@app.command()
def drop(
    prefix: str,
    force: Annotated[bool, typer.Option("--force", help="Even though some of its holds have lapsed.")] = False,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """End a prefix's cover, so that its holds expire by their leases again."""
    with open_database(url) as database:
        cover.drop(database, prefix, force=force)
    if as_json:
        print_json({"dropped": prefix})
    else:
        say(f"Dropped {prefix!r}. A daemon that is restarted with its --policy will cover it again.")
