import signal
import subprocess
import sys
from contextlib import contextmanager
from decimal import Decimal

import pytest
from support import Daemon, holdkeeper, holdkeeper_json, sql, wait_until
from support.credit import day
from support.examples import copy_example, example_environment, running
from support.pages import ROOT, code_blocks

from holdkeeper.testing import set_clock

FOLDER = ROOT / "examples/render_jobs"
FRAME = Decimal("0.25")


def run(url, *command):
    arguments = [sys.executable, *map(str, command)]
    return subprocess.run(arguments, cwd=FOLDER, env=example_environment(url), capture_output=True, text=True)


@pytest.fixture
def order(url, ledger):
    sql(url, (FOLDER / "schema.sql").read_text())
    ledger.set_budget("studio", prepaid=True)
    ledger.grant("studio", 1000, reference="invoice-1")
    return lambda frames, customer="studio": run(url, "shop.py", "order", customer, frames)


@contextmanager
def worker(url):
    """One that has done two frames."""
    command = [sys.executable, "worker.py", "--seconds-per-frame", "0.1"]
    with running(command, FOLDER, example_environment(url), stdout=subprocess.PIPE) as process:
        assert any("frame 2 " in line for line in process.stdout)
        yield process


def frames_done(url, job_id):
    return sql(url, "SELECT frames_done FROM jobs WHERE id = %s", job_id)[0][0]


def test_the_readme_runs(url, ledger, tmp_path):
    script = "".join(code for language, code in code_blocks("examples/render_jobs/README.md") if language == "sh")
    with running(["bash", "-ec", script], copy_example("render_jobs", tmp_path), example_environment(url)) as shell:
        assert shell.wait() == 0

    done, killed, queued = (ledger.find("studio", f"job:{number}") for number in (1, 2, 3))
    assert (done.state, done.charged) == ("reconciled", 1)
    assert 3 <= frames_done(url, 2) < 200
    assert (killed.state, killed.charged) == ("reconciled", frames_done(url, 2) * FRAME)
    assert (queued.state, queued.charged) == ("held", 0)
    assert ledger.balance("studio").available == 5 + 50 + 100 - 1 - killed.charged - 10
    holdkeeper(url, "check")


def test_a_job_outlives_the_trial_and_a_cancelled_plan_leaves_the_pack(url, ledger, order):
    def billing(command, *arguments):
        return run(url, "billing.py", command, "ada", *arguments).stdout

    set_clock(ledger, day(0))
    billing("sign-up")
    order(4, "ada")
    set_clock(ledger, day(20))
    assert billing("sign-up") == "Nothing changed; 0 is available.\n"
    billing("subscribe")
    billing("buy-pack", 81)
    run(url, "worker.py", "--seconds-per-frame", 0)
    set_clock(ledger, day(55))
    assert billing("cancel") == "Done; 175 is available.\n"

    set_clock(ledger, day(90))
    assert [(grant.category, grant.used, grant.expired, grant.remaining) for grant in ledger.grants("ada")] == [
        ("trial", 1, 4, 0),
        ("plan", 0, 50, 0),
        ("pack", 0, 0, 100),
        ("plan", 0, 50, 0),
    ]


def test_a_job_and_its_hold_commit_together_or_not_at_all(url, order):
    refused = order(4001)
    assert refused.returncode == 1
    assert "1000.25" in refused.stderr and "Traceback" not in refused.stderr

    sql(url, "ALTER TABLE jobs ADD CONSTRAINT fails_after_the_reserve CHECK (hold_id IS NULL)")
    assert "fails_after_the_reserve" in order(4).stderr
    assert sql(url, "SELECT (SELECT count(*) FROM jobs), count(*) FROM cost_ledger_hold") == [(0, 0)]


def test_the_daemon_keeps_queued_and_living_jobs_and_settles_a_killed_one(url, ledger, order):
    order(3000)
    order(8)
    with worker(url) as process:
        process.send_signal(signal.SIGSTOP)  # silent, but alive
        with Daemon(url, "--policy", "job:=policy:decide", "--older-than", "0", cwd=FOLDER) as daemon:
            first_pass = daemon.wait_for("policy_pass_complete")
            assert (first_pass["examined"], first_pass["kept"]) == (2, 2)
            assert not daemon.events("policy_hold_failed")

            process.kill()
            wait_until(lambda: ledger.find("studio", "job:1").state == "reconciled")

    balance = ledger.balance("studio")
    assert (balance.spent, balance.held) == (frames_done(url, 1) * FRAME, 2)


def test_the_policy_goes_by_the_row_when_the_ledger_has_not_heard(url, ledger, order):
    for _ in range(3):
        order(8)
    sql(url, "UPDATE jobs SET state = 'started', frames_done = 3 WHERE id = 1")
    sql(url, "UPDATE jobs SET state = 'done', frames_done = 8 WHERE id = 2")
    sql(url, "DELETE FROM jobs WHERE id = 3")

    report = holdkeeper_json(url, "reconcile", "--policy", "policy:decide", "--older-than", "0", "--apply", cwd=FOLDER)

    assert (report["settled"], report["released"]) == (2, 1)
    assert [ledger.find("studio", f"job:{number}").charged for number in (1, 2, 3)] == [3 * FRAME, 8 * FRAME, 0]


def test_releasing_a_hold_cancels_its_job_running_or_queued(url, ledger, order):
    for frames in (3000, 8, 1):
        order(frames)
    with worker(url) as process:
        for reference in ("job:2", "job:1"):
            ledger.release(ledger.find("studio", reference).id)
        assert process.stdout.read().count("cancelled") == 2
        assert process.wait() == 0

    assert frames_done(url, 1) < 3000
    assert (frames_done(url, 2), frames_done(url, 3)) == (0, 1)
    balance = ledger.balance("studio")
    assert (balance.spent, balance.held) == ((frames_done(url, 1) + 1) * FRAME, 0)
