"""Hosts that gevent or eventlet has patched, before or after they imported holdkeeper."""

import subprocess
import sys

import pytest
from support import environment, frozen, migrated

from holdkeeper import Ledger

PATCHES = {
    "gevent": "from gevent import monkey; monkey.patch_all()",
    "eventlet": "import eventlet; eventlet.monkey_patch()",
}
IMPORT = "from holdkeeper import Ledger, Release, Unavailable"

# The policy answers only once another of the host's threads has run.
POLICY = """
import pathlib, threading, time
def wait_for(name):
    while not pathlib.Path(name).exists():
        time.sleep(0.01)
def decide(hold):
    pathlib.Path("asked").touch()
    wait_for("seen")
    return Release()

threading.Thread(target=lambda: (wait_for("asked"), pathlib.Path("seen").touch()), daemon=True).start()
with Ledger(timeout=60) as ledger:
    report = ledger.reconcile_holds(older_than=0, reconciler=decide, timeout=30)
print(*[(each.outcome, each.reason) for each in report.outcomes])
"""

# The first call has an open connection. The second needs a new one, which by itself would wait for an hour.
FROZEN = """
import contextlib, os, sys
ledger = Ledger(os.environ["DATABASE_URL"] + "?connect_timeout=3600", timeout=1)
while True:
    with contextlib.suppress(Unavailable):
        ledger.balance("acme")
        break
print("connected", flush=True)
sys.stdin.readline()
for call in (lambda: ledger.balance("acme"), lambda: ledger.reserve("acme", 1, ttl=60)):
    try:
        call()
    except Unavailable:
        print("unavailable", flush=True)
os._exit(0)  # eventlet would wait out that hour
"""

# The library's own timeout interrupts a call that its greenlet is sending, and the ledger then serves many greenlets.
TIMED_OUT = """
import sys, threading, psycopg, os
Timeout = (sys.modules.get("gevent") or sys.modules["eventlet"]).Timeout
with Ledger(timeout=60) as ledger, psycopg.connect(os.environ["DATABASE_URL"]) as other:
    hold = ledger.reserve("acme", 1, ttl=None)
    other.execute("LOCK TABLE holdkeeper.hold")
    try:
        with Timeout(0.2):
            ledger.settle(hold.id, 2)
    except Timeout:
        print("timed out")
    other.rollback()
    threads = [threading.Thread(target=ledger.adjust, args=["acme", 1]) for _ in range(20)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
"""


@pytest.fixture(params=[f"{library} {order}" for library in PATCHES for order in ("first", "last")])
def host(request):
    """The command that runs a program in a patched host."""
    library, order = request.param.split()
    start = [PATCHES[library], IMPORT] if order == "first" else [IMPORT, PATCHES[library]]
    return lambda program: [sys.executable, "-c", "\n".join([*start, program])]


def test_a_python_policy_runs(host, url, tmp_path):
    with Ledger(url, timeout=60) as ledger:
        ledger.set_budget("acme", cap=10)
        ledger.reserve("acme", 1, ttl=None)
    said = subprocess.check_output(host(POLICY), env=environment(url), cwd=tmp_path, text=True, timeout=90)
    assert said == "('released', None)\n"


def test_a_cost_outlasts_the_librarys_timeout(host, url):
    with Ledger(url, timeout=60) as ledger:
        ledger.set_budget("acme", cap=10)
        assert subprocess.check_output(host(TIMED_OUT), env=environment(url), text=True, timeout=90) == "timed out\n"
        assert ledger.balance("acme").spent == 22


def test_calls_give_up_on_a_frozen_server(host, own_postgres):
    url = migrated(own_postgres.url)
    with Ledger(url, timeout=60) as ledger:
        ledger.set_budget("acme", cap=10)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(host(FROZEN), env=environment(url), text=True, **pipes) as process:
        try:
            assert process.stdout.readline() == "connected\n"
            with frozen(own_postgres):
                said, _ = process.communicate("\n", timeout=60)
        finally:
            process.kill()
    assert said == "unavailable\n" * 2
