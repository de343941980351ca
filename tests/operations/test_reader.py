"""A reader runs every command that only reads, and the support page, also on a standby. It changes nothing."""

from contextlib import chdir
from datetime import timedelta

import pytest
import typer
from starlette.testclient import TestClient
from support import Standby, holdkeeper, sql
from support.holds import seed
from support.roles import PASSWORD, Site
from typer.testing import CliRunner

from holdkeeper import HoldkeeperError, Ledger
from holdkeeper.cli import commands
from holdkeeper.db.connection import Database
from holdkeeper.keys import create_key
from holdkeeper.local import LocalPostgres
from holdkeeper.testing import set_clock
from holdkeeper.web.app import support_page
from holdkeeper.web.routes import ROUTES

pytestmark = pytest.mark.xdist_group("reader")

# Every command is in one of these. Each has its arguments, in which HOLD is the id of an open hold.
READS = {
    "status": "",
    "expiry-status": "",
    "check": "",
    "spend": "--from 2000-01-01 --to 2999-01-01 --by budget",
    "statement": "acct",
    "credits": "--from 2000-01-01 --to 2999-01-01",
    "events": "",
    "budget list": "",
    "budget show": "acct",
    "budget refusals": "",
    "budget grants": "acct",
    "budget export": "",
    "budget allowance show": "acct",
    "budget default list": "",
    "holds list": "",
    "holds show": "job",
    "policy list": "",
    "audit export": "",
    "audit verify": "",
    "audit head": "",
    "prune": "--keep 35d --no-archive",
    "key list": "",
}
READS_WITHOUT_APPLY = {  # with what each then prints
    "budget sync": ("limits.toml --prune", "2 to create"),
    "reconcile": ("--policy policy.sql --older-than 0", "2 released"),
}
WRITES = {
    "tick": "",
    "budget set": "acct --mode observe",
    "budget block": "acct",
    "budget unblock": "blocked",
    "budget delete": "blocked",
    "budget adjust": "acct 1",
    "budget grant": "acct 1",
    "budget end-grant": "acct pack",
    "budget allowance set": "acct 1",
    "budget allowance stop": "acct",
    "budget default set": "user: --cap 1",
    "budget default delete": "user:",
    "holds settle": "HOLD 1",
    "holds release": "HOLD",
    "holds refund": "HOLD",
    "policy drop": "job",
    "key create": "new --can read",
    "key revoke": "ci",
}
NOT_RUN_HERE = {
    "ui": "a reader may: its pages are tested below",
    "demo": "has a database of its own",
    "dev": "has a database of its own",
    "events test": "needs no database",
    "migrate": "is for the owner",
    "run": "is for a daemon's role",
    "serve": "is for an application's role",
}


def command_names(command, path=()):
    if getattr(command, "invoke_without_command", True):
        yield " ".join(path)
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from command_names(subcommand, (*path, name))


def test_each_command_says_whether_a_reader_may_run_it():
    names = command_names(typer.main.get_command(commands.app))
    assert sorted(names) == sorted([*READS, *READS_WITHOUT_APPLY, *WRITES, *NOT_RUN_HERE])


@pytest.fixture(scope="module")
def site():
    """With a little of everything, some of it not sealed, and credit that has come due and is not stored."""
    with LocalPostgres() as server, Site(server) as site:
        with Ledger(site.grant().owner) as ledger:
            ledger.set_budget("team", caps={"day": 50, "month": 500}, warn_at=[1])
            ledger.set_default("user:", cap=5, also=["team"])
            ledger.set_budget("blocked", cap=1, mode="blocked")
            ledger.set_budget("acct", prepaid=True, also=["team"])
            ledger.grant("acct", 10, reference="trial", expires=60)
            ledger.grant("acct", 20, reference="pack", category="pack")
            ledger.set_allowance("acct", 5, every="day", rollover=2)
            sql(site.owner, "SELECT holdkeeper.cover_prefix('job', 'policy.sql'), holdkeeper.seal()")
            for tenant in ("user:1", "acct"):
                ledger.refund(ledger.settle(ledger.reserve(tenant, 2, ttl=60).id, 2).id, 1)
            site.hold = ledger.reserve("acct", 8, ttl=None, reference="job")
            with pytest.raises(HoldkeeperError, match="blocked"):
                ledger.reserve("blocked", 1, ttl=60)
            seed(site.owner, 1)
            set_clock(ledger, site.hold.held_at + timedelta(days=2))
        with Database(site.owner) as database:
            create_key(database, "ci", "read")
        before = contents(site)
        yield site
        assert contents(site) == before


def contents(site):
    tables = sql(site.owner, "SELECT tablename FROM pg_tables WHERE schemaname = 'holdkeeper'")
    every_row = " UNION ALL ".join(
        f"SELECT '{name}' || stored::text FROM holdkeeper.{name} stored" for (name,) in tables
    )
    return sorted(sql(site.owner, every_row))


@pytest.fixture(params=["primary", "standby"])
def reader(request, site):
    if request.param == "primary":
        yield site.reader
    else:
        with Standby(site.server) as standby:
            yield standby.url_for(site.database, site.names["reader"], PASSWORD)


@pytest.fixture
def run(site, tmp_path, monkeypatch):
    """Returns a command's output and its error. It runs in this process, since there are over sixty to run."""
    monkeypatch.setattr(commands, "deliver_stop_signals", lambda: None)
    (tmp_path / "limits.toml").write_text('[budgets."new"]\ncap = 1\nalso = ["team"]\n[defaults."run:"]\ncap = 2\n')
    (tmp_path / "policy.sql").write_text("SELECT 'release' AS decision, NULL AS amount")

    def run(url, command, arguments, expect=0):
        line = f"{command} {arguments}".replace("HOLD", str(site.hold.id)).split()
        if command == "reconcile":  # it takes over the process's logging
            done = holdkeeper(url, *line, cwd=tmp_path, expect=expect)
            return done.stdout + done.stderr
        result = CliRunner().invoke(commands.app, [*line, "--database-url", url])
        assert result.exit_code == expect, (command, result.exception, result.output)
        return result.output + str(result.exception or "")

    with chdir(tmp_path):
        yield run


def test_it_runs_the_commands_that_read_and_the_support_page(site, reader, run):
    for command, arguments in READS.items():
        if command.endswith("status"):  # no daemon is running
            assert "Pending holds: 1" in run(reader, command, arguments, expect=1)
        else:
            assert run(reader, command, arguments)

    queries = {"/search": "q=job", "/hold": f"id={site.hold.id}"}
    client = TestClient(support_page(reader, "token"))
    for route in ROUTES:
        page = client.get(f"/token{route.path}?{queries.get(route.path, 'tenant=acct')}")
        assert (page.status_code, "lacks a right" in page.text) == (200, False), page.text


def test_it_makes_dry_runs_and_cannot_apply_them(site, run):
    for command, (arguments, outcome) in READS_WITHOUT_APPLY.items():
        assert outcome in run(site.reader, command, arguments)
        assert "lacks a right" in run(site.reader, command, f"{arguments} --apply", expect=1)
    forged = """SELECT holdkeeper.try_sync(
        '{"op": "set_budget", "dry_run": false, "reference": "r", "budgets": {"new": {"cap": 1}}}', NULL) ->> 'status',
        (SELECT count(*) FROM holdkeeper.budgets WHERE tenant = 'new')"""
    assert sql(site.reader, forged) == sql(site.reader, forged) == [("ok", 0)]


def test_it_is_refused_the_commands_that_write(site, run):
    for command, arguments in WRITES.items():
        assert "lacks a right" in run(site.reader, command, arguments, expect=1), command
