"""docs/operations.md: its steps run, and its tables match the product."""

import os
import re
import subprocess
from fnmatch import fnmatch

import typer
import yaml
from support import environment, holdkeeper, holdkeeper_json, sql
from support.commands import BIN
from support.pages import ROOT, code_blocks
from support.roles import PASSWORD

from holdkeeper import Ledger
from holdkeeper.cli.commands import app
from holdkeeper.daemon.settings import DEFAULT_METRICS_ADDRESS, tick_seconds
from holdkeeper.local.binaries import find_binaries

PAGE = "docs/operations.md"
TEXT = (ROOT / PAGE).read_text()


def first_table(heading):
    """For each row, the names in code in each of its cells."""
    table = re.search(r"(?m)(^\|.*\n)+", TEXT.split(f"\n## {heading}\n")[1])[0]
    return [[re.findall("`(.*?)`", cell) for cell in row.split("|")[1:-1]] for row in table.splitlines()[2:]]


def test_the_steps_for_roles_backup_and_restore(own_postgres, tmp_path):
    owner, application, daemon = (
        own_postgres.url_for("ledger", f"ledger_{role}", PASSWORD) for role in ("owner", "app", "daemon")
    )
    env = environment(owner, {"PATH": os.pathsep.join([str(BIN), str(find_binaries()), os.environ["PATH"]])})
    (_, create), (_, migrate), _ = code_blocks(PAGE, "Roles")
    (_, back_up), (_, restore) = code_blocks("docs/database.md", "Backup and restore")

    sql(own_postgres.url, f"CREATE ROLE administrator LOGIN CREATEROLE CREATEDB PASSWORD '{PASSWORD}'")
    administrator = own_postgres.url_for("postgres", "administrator", PASSWORD)

    def create_roles_and_database():
        for statement in create.splitlines():
            sql(administrator, statement)
        for role in re.findall(r"CREATE ROLE (\w+)", create):
            sql(administrator, f"ALTER ROLE {role} PASSWORD '{PASSWORD}'")

    def run(steps):
        subprocess.run(["bash", "-ec", steps], env=env, cwd=tmp_path, check=True)

    create_roles_and_database()
    run(migrate)
    with Ledger(application) as ledger:
        ledger.set_budget("acme", cap=10)
        hold = ledger.reserve("acme", 2, ttl=None)
        run(back_up)
        ledger.settle(hold.id, 1)
    later_head = holdkeeper(daemon, "audit", "head").stdout.strip()

    own_postgres.drop_database(owner)
    sql(own_postgres.url, "DROP ROLE ledger_owner, ledger_app, ledger_daemon")
    create_roles_and_database()
    run(restore)
    with Ledger(application) as ledger:
        assert (ledger.balance("acme").held, ledger.balance("acme").spent) == (2, 0)
        assert not ledger.settle(hold.id, 1).replayed
    holdkeeper(daemon, "tick")
    holdkeeper(daemon, "audit", "verify", "--head", later_head, expect=1)


def test_the_query_for_long_transactions_runs(empty_url):
    [query] = [code for language, code in code_blocks(PAGE, "Alerts") if language == "sql"]
    assert sql(empty_url, f"SELECT FROM ({query.strip().rstrip(';')}) old WHERE pid = pg_backend_pid()") == []


def test_each_alert_has_an_entry():
    [group] = yaml.safe_load((ROOT / "deploy/prometheus/alerts.yml").read_text())["groups"]
    assert re.findall(r"(?m)^### (Holdkeeper.*)", TEXT) == [rule["alert"] for rule in group["rules"]]


def test_the_fields_of_status(url):
    listed = {field for fields, _ in first_table("Status") for field in fields}
    assert listed == holdkeeper_json(url, "status", expect=1).keys()


def test_the_settings_are_the_variables_that_the_source_reads():
    source = "\n".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    direct = r'(?:environ\.get\(|getenv\(|environ\[|envvar=)"(\w+)"|"(\w+)" (?:not )?in os\.environ'
    read = {"".join(found) for found in re.findall(direct, source)}
    read |= set(re.findall(r"\b(?:(?:HOLDKEEPER|CYBEROS)_[A-Z_]+|DATABASE_URL)", source))
    read.add("OTEL_SERVICE_NAME")  # by OpenTelemetry's resource detector
    listed = [name for names, *_ in first_table("Settings") for name in names]
    assert [name for name in read if not any(fnmatch(name, pattern) for pattern in listed)] == []
    assert [pattern for pattern in listed if not any(fnmatch(name, pattern) for name in read)] == []


def test_the_settings_are_the_options_of_run_with_their_defaults(monkeypatch):
    monkeypatch.delenv("CYBEROS_AI_EXPIRY_TICK_SECONDS", raising=False)
    options = typer.main.get_command(app).commands["run"].params
    defaults = {name: default for names, flags, default, _ in first_table("Settings") for name in names + flags}
    in_source = {flag for option in options for flag in option.opts + option.secondary_opts}
    assert {name for name in defaults if name.startswith("--")} == in_source
    for option in options:
        if isinstance(option.default, str):
            assert defaults[option.opts[0]] == [option.default]
    assert defaults["--tick-seconds"] == [f"{tick_seconds():g}"]
    assert defaults["HOLDKEEPER_METRICS_ADDR"] == ["{}:{}".format(*DEFAULT_METRICS_ADDRESS)]
