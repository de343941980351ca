"""`holdkeeper reconcile`, and the edges of `holdkeeper policy`."""

import os
import pty
import subprocess
from contextlib import suppress
from decimal import Decimal

import pytest
from support import environment, holdkeeper, holdkeeper_json, sql
from support.commands import BIN
from support.holds import seed

POLICY = """
from holdkeeper import Keep, Release, Settle

def decide(hold):
    print("thinking")
    return {"job:dead": Release(), "job:done": Settle("1.20E+1"), "job:odd": None}.get(hold.reference, Keep())
"""
RECONCILE = ("reconcile", "--policy", "host:decide", "--older-than", "0")


@pytest.fixture(autouse=True)
def policy(write):
    write("host.py", POLICY)


def test_by_default_it_prints_what_would_happen_and_writes_nothing(url, reserve, everything):
    alive, dead, done = reserve("job:\x1b[2J[bold]", "job:dead", "job:done")
    before = everything()

    printed = holdkeeper(url, *RECONCILE).stdout

    heading, _, *rows, _, counts, advice = printed.splitlines()
    assert "would be" in heading
    assert [row.split()[:4] + row.split()[5:] for row in rows] == [
        [str(alive.id), "acme", r"job:\x1b[2J[bold]", "10", "kept", "-", "-"],
        [str(dead.id), "acme", "job:dead", "10", "released", "-", "-"],
        [str(done.id), "acme", "job:done", "10", "settled", "12", "-"],
    ]
    assert counts == "Examined 3: 1 kept, 1 released, 1 settled, 0 already closed, 0 failed."
    assert "--apply" in advice
    assert everything() == before


def test_apply_goes_through_every_page_that_the_filters_choose(url, ledger, reserve, money):
    seed(url, 450, prefix="job:", tenant="acme", amount="0.01", lapsed=None, age=3600)
    reserve("job:dead", "job:done", "chat:1")
    ledger.set_budget("other", cap=None)
    ledger.reserve("other", 1, ttl=None, reference="job:dead")

    report = holdkeeper_json(url, *RECONCILE, "--prefix", "job:", "--tenant", "acme", "--apply")

    last = [(each["hold"]["reference"], each["outcome"], each["cost"]) for each in report.pop("outcomes")[-3:]]
    assert last == [("job:450", "kept", None), ("job:dead", "released", None), ("job:done", "settled", "12")]
    counts = {"examined": 452, "kept": 450, "released": 1, "settled": 1, "already_closed": 0, "failed": 0}
    assert report == counts | {"cursor": None, "dry_run": False}
    assert (money(), ledger.balance("other").held) == ((12, Decimal("14.5")), 1)


def test_a_failing_policy_is_exit_1_with_the_cause_on_stderr(url, reserve):
    reserve("job:odd")
    done = holdkeeper(url, *RECONCILE, "--apply", expect=1)
    assert "callback_invalid" in done.stdout
    assert "returned None" in done.stderr


def test_a_terminal_gets_a_progress_bar(url, reserve):
    reserve("job:1", "job:2")
    ours, theirs = pty.openpty()
    env, shown = environment(url, {"TERM": "xterm", "COLUMNS": "100"}), b""
    with subprocess.Popen([BIN / "holdkeeper", *RECONCILE], env=env, stdout=theirs, stderr=theirs) as command:
        os.close(theirs)
        with suppress(OSError):  # how Linux says that the other end has closed
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    assert command.returncode == 0
    assert shown.index(b"Asking") < shown.index(b"2/2") < shown.index(b"Examined 2")


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        (("reconcile", "--policy", "host:typo", "--older-than", "1h"), 2, "typo"),
        (("reconcile", "--policy", "host:decide", "--older-than", "soon"), 2, "--older-than"),
        ((*RECONCILE, "--policy-timeout", "0"), 2, "--policy-timeout"),
        (("policy", "drop", "job:"), 1, "policy list"),
    ],
)
def test_a_mistake_gets_one_sentence(url, arguments, code, cause):
    done = holdkeeper(url, *arguments, expect=code)
    [sentence] = done.stderr.splitlines()
    assert cause in sentence
    assert done.stdout == ""


def test_the_empty_prefix_can_be_dropped_without_force_while_nothing_has_lapsed(url, reserve):
    reserve("job:1")
    sql(url, "SELECT holdkeeper.cover_prefix('', 'host:decide')")
    holdkeeper(url, "policy", "drop", "")
    assert "No prefix is covered" in holdkeeper(url, "policy", "list").stdout


def test_a_gateways_database_takes_no_policy(gateway_url):
    assert "gateway" in holdkeeper(gateway_url, *RECONCILE, expect=1).stderr
    assert "gateway" in holdkeeper(gateway_url, "run", "--policy", "=host:decide", expect=2, timeout=60).stderr
