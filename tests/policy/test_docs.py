"""Run the examples of docs/policies.md, as they stand on the page."""

import os
import re
import shlex
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import pytest
from support import Daemon, environment, sql
from support.commands import BIN
from support.holds import seed, states

PAGE = (Path(__file__).parents[2] / "docs" / "policies.md").read_text()
BLOCKS = re.findall(r"^```(\w+)\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)
FILES = {text.split()[1]: text for language, text in BLOCKS if language != "sh"}
DJANGO, ONCE, DAEMON, COVER = (text for language, text in BLOCKS if language == "sh")

JOBS = "VALUES (1, 'running', NULL), (2, 'failed', NULL), (3, 'done', 2.5)"
UNTOUCHED = dict.fromkeys(["chat:1", "job:1", "job:2", "job:3", "job:4"], "held")
RECONCILED = UNTOUCHED | {"job:2": "refunded", "job:3": "reconciled", "job:4": "refunded"}

SETTINGS = """
import os
from psycopg.conninfo import conninfo_to_dict

options = conninfo_to_dict(os.environ["DATABASE_URL"])
DATABASES = {"default": {"ENGINE": "django.db.backends.postgresql", "NAME": options.pop("dbname"), "OPTIONS": options}}
INSTALLED_APPS = ["shop"]
"""
MODELS = """
from django.db import models

class Job(models.Model):
    id = models.BigAutoField(primary_key=True)
    state = models.TextField()
    cost = models.DecimalField(max_digits=12, decimal_places=4, null=True)
"""


@pytest.fixture(autouse=True)
def project(url, ledger, write):
    for name, text in FILES.items():
        write(name, text)
    seed(url, 4, prefix="job:", tenant="acme", amount="0.01", lapsed=None, age=3600)
    seed(url, 1, prefix="chat:", tenant="acme", amount="0.01", lapsed=None, age=3600)


@pytest.fixture
def jobs(url):
    sql(url, FILES["schema.sql"])
    sql(url, f"INSERT INTO jobs {JOBS}")


def shell(url, script):
    env = environment(url, {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"})
    done = subprocess.run(["sh", "-ec", script], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_every_file_on_the_page_is_run_here():
    assert set(FILES) == {"schema.sql", "job_policy.py", "job_policy.sql", "shop/holds.py", "reconcile_jobs.py"}


@pytest.mark.parametrize("reconciler", ["job_policy:decide", "job_policy.sql"])
def test_the_policies_tell_jobs_apart_and_keep_other_holds(url, jobs, verdicts, money, monkeypatch, reconciler):
    monkeypatch.setenv("DATABASE_URL", url)
    assert {reason for _, reason in verdicts(reconciler).values()} == {None}
    assert (states(url, by="idempotency_key"), money()) == (RECONCILED, (Decimal("2.5"), Decimal("0.02")))


def test_the_django_policy(url, write, money):
    for name, text in {"__init__": "", "settings": SETTINGS, "models": MODELS}.items():
        write(f"shop/{name}.py", text)
    shell(url, "python -m django migrate --run-syncdb --settings shop.settings")
    sql(url, f"INSERT INTO shop_job (id, state, cost) {JOBS}")
    shell(url, DJANGO)
    assert (states(url, by="idempotency_key"), money()) == (RECONCILED, (Decimal("2.5"), Decimal("0.02")))


def test_the_reconcile_commands(url, jobs):
    dry_run, apply = ONCE.splitlines()
    assert "1 kept, 2 released, 1 settled" in shell(url, dry_run)
    assert states(url, by="idempotency_key") == UNTOUCHED
    shell(url, apply)
    assert states(url, by="idempotency_key") == RECONCILED


def test_the_daemon_and_its_cover(url, jobs):
    with Daemon(url, command=shlex.split(DAEMON)) as daemon:
        daemon.wait_for("policy_pass_complete")
        assert set(re.findall(r"metric `(\w+)`", PAGE)) <= {name.partition("{")[0] for name in daemon.metrics()}
    assert states(url, by="idempotency_key") == RECONCILED
    assert "job_policy.sql" in shell(url, COVER)
    assert sql(url, "SELECT prefix FROM holdkeeper.policy") == []


def test_the_python_calls(url, jobs):
    printed = shell(url, f"{shlex.quote(sys.executable)} reconcile_jobs.py").splitlines()
    assert printed == ["4 open", "job:1 kept None", "job:2 released None", "job:3 settled None", "job:4 released None"]
