"""The commands that run the daemon or a tick. They import the daemon late, so that the others start quickly."""

import os
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from holdkeeper.cli.options import Json, Url, open_database, policy_seconds
from holdkeeper.cli.output import print_json, say
from holdkeeper.cli.signals import catch_stop_signals
from holdkeeper.daemon import settings
from holdkeeper.db.migrate import migrate
from holdkeeper.db.url import url_variable
from holdkeeper.errors import InvalidInput
from holdkeeper.sweep import run_tick
from holdkeeper.sweep.grace import wait_out_grace
from holdkeeper.values import parse_duration, to_text, trim

TickSeconds = Annotated[
    str | None,
    typer.Option(metavar="DURATION", help="Instead of CYBEROS_AI_EXPIRY_TICK_SECONDS. 30s by default; 5s to 5m."),
]
Policies = Annotated[
    list[str] | None,
    typer.Option("--policy", metavar="PREFIX=RECONCILER", help="Who judges the holds with this prefix. Repeatable."),
]
OlderThan = Annotated[str, typer.Option(metavar="DURATION", help="Ask policies only about holds older than this.")]
PolicyTimeout = Annotated[str, typer.Option(metavar="DURATION", help="How long a policy may take for one hold.")]
BudgetMetrics = Annotated[
    list[str] | None,
    typer.Option(metavar="PREFIX", help="Add gauges for up to 1,000 budgets whose names begin so. Repeatable."),
]


def demo() -> None:
    """Show the whole idea on a throwaway database."""
    from holdkeeper.cli.demo import run_demo

    run_demo()


def dev(
    folder: Annotated[Path, typer.Option(help="Where the database is kept.")] = Path(".holdkeeper"),
    tick_seconds: TickSeconds = None,
    policies: Policies = None,
    older_than: OlderThan = "5m",
    policy_timeout: PolicyTimeout = "5s",
) -> None:
    """Keep a private database in a folder, print its DATABASE_URL, and run the daemon on it."""
    received = catch_stop_signals()
    from holdkeeper.daemon.process import Daemon
    from holdkeeper.local import LocalPostgres

    chosen = _settings(tick_seconds, True, policies, older_than, policy_timeout)
    with LocalPostgres(folder) as server:
        with open_database(server.url) as database:
            migrate(database)
        # Where HOLDKEEPER_DATABASE_URL is set, it would win and lead to another database.
        for variable in sorted({"DATABASE_URL", url_variable()}):
            print(f"export {variable}={server.url}", flush=True)
            os.environ[variable] = server.url  # for policies
        Daemon(server.url, chosen, sys.stdout).run(received)


def run(
    tick_seconds: TickSeconds = None,
    catch_up: Annotated[bool, typer.Option(help="Follow a full tick with another, to drain a spike.")] = True,
    policies: Policies = None,
    older_than: OlderThan = "5m",
    policy_timeout: PolicyTimeout = "5s",
    budget_metrics: BudgetMetrics = None,
    url: Url = None,
) -> NoReturn:
    """Run the daemon: expire lapsed holds, seal the chain, and ask policies."""
    received = catch_stop_signals()
    from holdkeeper.daemon.process import Daemon

    chosen = _settings(tick_seconds, catch_up, policies, older_than, policy_timeout)
    prefixes = [to_text(prefix, "--budget-metrics") for prefix in budget_metrics or ()]
    Daemon(url, replace(chosen, budget_prefixes=prefixes), sys.stdout).run(received)
    os._exit(0)  # a thread may still be stuck on the network


def cost_hold_expiry(
    tick_seconds: TickSeconds = None,
    policies: Policies = None,
    older_than: OlderThan = "5m",
    policy_timeout: PolicyTimeout = "5s",
    url: Url = None,
) -> NoReturn:
    """Expire lapsed holds: `holdkeeper run --no-catch-up`, under the name of the gateway's own sweeper."""
    run(tick_seconds, False, policies, older_than, policy_timeout, url=url)


def tick(url: Url = None, as_json: Json = False) -> None:
    """Expire up to 500 lapsed holds, once. If a lease has lapsed, its worker first gets 5 s to renew it."""
    from holdkeeper.daemon.logs import send_logs_to

    send_logs_to(sys.stderr)
    with open_database(url) as database:
        done = run_tick(database, wait_out_grace(database))
    report = done.report
    if as_json:
        print_json(report)
        return
    say(
        f"Tick {report.tick_id} expired {report.holds_succeeded} holds in {report.duration_ms} ms; "
        f"{report.holds_failed} failed. The chain's head is {done.head}."
    )


def _settings(
    tick_seconds: str | None, catch_up: bool, policies: list[str] | None, older_than: str, policy_timeout: str
) -> settings.Settings:
    return settings.Settings(
        settings.tick_seconds(tick_seconds),
        catch_up,
        _by_prefix(map(_split_policy, policies or ())),
        parse_duration(older_than, "--older-than"),
        policy_seconds(policy_timeout),
    )


def _split_policy(policy: str) -> tuple[str, str]:
    # At the last =, since a reference may well have one.
    prefix, equals, reconciler = to_text(policy, "--policy").rpartition("=")
    reconciler = trim(reconciler)
    if not equals or not reconciler or len(prefix) > 255:
        raise InvalidInput(f"--policy is {policy!r}; write it as PREFIX=RECONCILER, such as job:=app.holds:decide.")
    return prefix, reconciler


def _by_prefix(policies: Iterable[tuple[str, str]]) -> dict[str, str]:
    reconcilers: dict[str, str] = {}
    for prefix, reconciler in policies:
        if reconcilers.setdefault(prefix, reconciler) != reconciler:
            raise InvalidInput(f"The prefix {prefix!r} has two policies; give it one.")
    return reconcilers
