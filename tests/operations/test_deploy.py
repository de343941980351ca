"""The units, the Dockerfile, the alert rules and the dashboard."""

import json
import re
import subprocess

import pytest
import yaml
from support import Daemon, require_program, wait_until
from support.commands import BIN
from support.pages import ROOT

DEPLOY = ROOT / "deploy"
RULES = yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"][0]["rules"]


def run(program, *arguments):
    done = subprocess.run([require_program(program), *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize("name", sorted(unit.name for unit in (DEPLOY / "systemd").iterdir()))
def test_systemd_finds_no_fault_in_the_unit(name, tmp_path):
    # It wants the command to exist, so that alone is moved to where this installation has it.
    unit, moved = re.subn(r"(?m)^ExecStart=\S*/", f"ExecStart={BIN}/", (DEPLOY / "systemd" / name).read_text())
    assert moved == 1
    (tmp_path / name).write_text(unit)
    # An unknown or malformed setting is only a warning.
    assert name not in run("systemd-analyze", "verify", tmp_path / name)


@pytest.mark.parametrize("name", ["holdkeeper.service", "holdkeeper-serve.service"])
def test_systemd_rates_the_hardened_units_exposure_at_2_of_10_or_less(name):
    report = run("systemd-analyze", "security", "--offline=true", DEPLOY / "systemd" / name)
    assert float(re.search(rf"exposure level for {name}: ([\d.]+)", report)[1]) <= 2


def test_the_dockerfile_gets_the_files_that_it_copies_and_leaves_root():
    dockerfile = (ROOT / "Dockerfile").read_text()
    copied = {name for names in re.findall(r"(?m)^COPY (?!--from)(.*) \S+$", dockerfile) for name in names.split()}
    assert copied == set(re.findall(r"(?m)^!(.*)", (ROOT / ".dockerignore").read_text()))
    assert all((ROOT / name).exists() for name in copied)
    assert "--constraints requirements.lock" in dockerfile
    assert re.search(r"(?m)^USER [1-9]\d*$", dockerfile.rpartition("\nFROM ")[2])


def test_each_alert_fires_and_stays_quiet():
    path = DEPLOY / "prometheus/alerts.test.yml"
    assert "SUCCESS" in run("promtool", "test", "rules", path)
    checks = [check for test in yaml.safe_load(path.read_text())["tests"] for check in test["alert_rule_test"]]
    shown = {(check["alertname"], "exp_alerts" in check) for check in checks}
    assert shown == {(rule["alert"], fires) for rule in RULES for fires in (True, False)}


def queries():
    """The rules' and the dashboard's, with Grafana's variables filled in."""
    dashboard = json.loads((DEPLOY / "grafana/holdkeeper.json").read_text())
    found = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    for variable in dashboard["templating"]["list"]:
        found += re.findall(r"label_values\((\w+),", variable["query"])
    return [query.replace("$__rate_interval", "5m") for query in found] + [rule["expr"] for rule in RULES]


def test_promtool_parses_every_query(tmp_path):
    rules = [{"record": f"query_{n}", "expr": query} for n, query in enumerate(queries())]
    (tmp_path / "queries.yml").write_text(yaml.safe_dump({"groups": [{"name": "queries", "rules": rules}]}))
    assert f"{len(rules)} rules found" in run("promtool", "check", "rules", tmp_path / "queries.yml")


def test_every_query_uses_the_names_that_a_running_daemon_serves(ledger, url):
    with Daemon(url, "--budget-metrics", "acme") as daemon:
        wait_until(lambda: "holdkeeper_budget_held{period=month,tenant=acme}" in daemon.metrics())
        samples = daemon.metrics()
    labels = {sample.partition("{")[0]: {"job", *re.findall(r"(\w+)=", sample)} for sample in samples}
    for query in queries():
        grouped_by = set(re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query))))
        bare = re.sub(r"by \(.*?\)|\{.*?\}|\[.*?\]|\w+\(", " ", query)
        names = set(re.findall(r"\b[a-z]\w*", bare)) - {"sum", "max", "count", "and", "or", "unless", "offset"}
        assert names, query
        assert names <= labels.keys(), query
        assert all(grouped_by <= labels[name] for name in names), query
