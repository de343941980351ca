"""The worker processes: where they can be started from, what they inherit, and how they end."""

import asyncio
import os
import socket
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from support import environment, wait_until
from support.faults import alive
from support.holds import seed

from holdkeeper import Keep, Release

RELEASED = ("released", None)

SCRIPT = """
import sys
from holdkeeper import Ledger, Settle
print("started")
COST = 3
def decide(hold):
    return Settle(COST)

ledger = Ledger()
print(ledger.reconcile_holds(older_than=0, reconciler=sys.modules[__name__], dry_run=True).settled)
print(ledger.reconcile_holds(older_than=0, reconciler=decide).settled)
"""

# The match takes years, and holds the interpreter's lock all the while.
BUSY_SCRIPT = """
import pathlib, re, subprocess
from holdkeeper import Ledger

def decide(hold):
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    pathlib.Path("busy").touch()
    re.match("(a+)+b", "a" * 99)

Ledger().reconcile_holds(older_than=0, reconciler=decide, timeout=600)
"""

# Like the first process of a container, this one inherits its descendants' orphans.
REAPER_SCRIPT = """
import ctypes, time, psutil
from holdkeeper import Ledger

PR_SET_CHILD_SUBREAPER = 36
assert ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
with Ledger() as ledger:
    report = ledger.reconcile_holds(older_than=0, reconciler=lambda hold: time.sleep(600), timeout=0.3)
print(report.outcomes[0].reason, psutil.Process().children())
"""


def python(url, *args, **options):
    done = subprocess.run([sys.executable, *args], env=environment(url), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def wait_until_gone(processes):
    assert processes
    wait_until(lambda: not any(map(alive, processes)), what="the processes to end")


@pytest.fixture
def worker(verdicts, reserve, tmp_path):
    """Ask about one hold, and return the process that answered."""
    reserve("a")
    note = tmp_path / "pid"

    def ask():
        assert verdicts(lambda hold: (note.write_text(str(os.getpid())), Keep())[1])["a"] == ("kept", None)
        return psutil.Process(int(note.read_text()))

    return ask


def test_a_script_needs_no_main_guard(url, reserve, money, write):
    reserve("a")
    assert python(url, write("script.py", SCRIPT)) == "started\n1\n1\n"
    assert money() == (3, 0)


def test_it_works_from_a_repl(url, reserve, money):
    reserve("a")
    assert python(url, "-i", input=SCRIPT) == "started\n1\n1\n"
    assert money() == (3, 0)


def test_a_worker_is_reused_after_the_thread_that_started_it_has_ended(worker):
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(worker).result()
    assert worker() == first != psutil.Process()


def test_from_a_running_event_loop_a_plain_function_runs_outside_any(reserve, verdicts):
    async def caller():
        verdicts(lambda hold: asyncio.sleep(0, Keep()))
        return verdicts(lambda hold: asyncio.run(asyncio.sleep(0, Release())))

    reserve("a")
    assert asyncio.run(caller()) == {"a": RELEASED}


def test_many_holds_share_a_few_workers(url, ledger, verdicts, tmp_path):
    seed(url, 200, prefix="job:", tenant="acme", amount="0.01", lapsed=None, age=3600)
    for _ in range(2):
        assert len(verdicts(lambda hold: ((tmp_path / str(os.getpid())).touch(), Keep())[1])) == 200
    assert 1 <= len(list(tmp_path.iterdir())) <= 4


def test_a_worker_that_died_while_idle_is_replaced_without_a_failure(worker):
    first = worker()
    both = [first, first.parent()]
    first.kill()
    wait_until_gone(both)
    assert worker() != first


def test_a_worker_follows_the_callers_environment_folder_and_path(reserve, verdicts, monkeypatch, tmp_path):
    reserve("a")
    verdicts(lambda hold: Keep())
    for change in (
        lambda: monkeypatch.setenv("JOBS_URL", "elsewhere"),
        lambda: monkeypatch.chdir(tmp_path),
        lambda: monkeypatch.syspath_prepend(tmp_path),
    ):
        change()

        def decide(hold, expected=(os.environ.get("JOBS_URL"), Path.cwd(), list(sys.path))):  # noqa: B008
            assert (os.environ.get("JOBS_URL"), Path.cwd(), sys.path) == expected
            return Keep()

        assert verdicts(decide) == {"a": ("kept", None)}


def test_it_works_after_the_current_folder_is_removed(reserve, verdicts, monkeypatch, tmp_path):
    reserve("a")
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    assert verdicts(lambda hold: Release()) == {"a": RELEASED}


def test_a_worker_has_none_of_the_callers_memory_or_sockets(reserve, verdicts, monkeypatch):
    def decide(hold):
        assert not hasattr(time, "callers_mark")
        descriptors = [path for path in Path("/dev/fd").iterdir() if int(path.name) > 2 and path.exists()]
        assert sum(stat.S_ISSOCK(path.stat().st_mode) for path in descriptors) == 1  # its line to the caller
        return Release()

    reserve("a")
    monkeypatch.setattr(time, "callers_mark", True, raising=False)
    with socket.socket() as inheritable:
        inheritable.set_inheritable(True)
        assert verdicts(decide) == {"a": RELEASED}


def test_start_up_does_not_count_against_the_timeout(reserve, verdicts, write):
    write("slow.py", "import time, holdkeeper\ntime.sleep(1.5)\ndecide = lambda hold: holdkeeper.Release()")
    reserve("a", "b")
    assert verdicts("slow:decide", timeout=1) == {"a": RELEASED, "b": RELEASED}


def test_the_answer_of_a_forked_copy_is_never_taken_for_another_holds(reserve, verdicts):
    def decide(hold):
        if os.fork() == 0:
            return Release()
        os.wait()
        return Keep()

    reserve("a", "b")
    assert verdicts(decide) == {"a": ("kept", None), "b": ("kept", None)}


def test_children_are_killed_at_the_timeout(reserve, verdicts, tmp_path):
    def decide(hold):
        children = [subprocess.Popen(["sleep", "600"], start_new_session=detach).pid for detach in (False, True)]
        orphan = subprocess.check_output("sleep 600 >/dev/null & echo $!", shell=True)
        (tmp_path / "pids").write_text(" ".join(map(str, [os.getpid(), *children, int(orphan)])))
        time.sleep(600)

    reserve("a")
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(verdicts, decide, timeout=3)
        pids = wait_until(lambda: (tmp_path / "pids").exists() and (tmp_path / "pids").read_text())
        processes = [psutil.Process(int(pid)) for pid in pids.split()]
    assert run.result() == {"a": ("kept", "callback_timeout")}
    wait_until_gone(processes)


@pytest.mark.skipif(sys.platform != "linux", reason="needs prctl")
def test_a_timeout_leaves_no_zombie_to_a_containers_first_process(url, reserve):
    reserve("a")
    assert python(url, "-c", REAPER_SCRIPT) == "callback_timeout []\n"


def test_closing_the_ledger_ends_its_workers(ledger, worker):
    process = worker()
    both = [process, process.parent()]
    ledger.close()
    wait_until_gone(both)


def test_no_worker_outlives_a_killed_caller_even_one_busy_in_c(url, reserve, tmp_path, money):
    reserve("a")
    with subprocess.Popen([sys.executable, "-c", BUSY_SCRIPT], env=environment(url), cwd=tmp_path) as caller:
        try:
            wait_until((tmp_path / "busy").exists)
            descendants = psutil.Process(caller.pid).children(recursive=True)
        finally:
            caller.kill()
    assert len(descendants) == 3  # the guard, the worker and its child
    wait_until_gone(descendants)
    assert money() == (0, 10)
