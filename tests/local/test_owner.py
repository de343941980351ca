"""Whatever happens to the process that owns a server, as root or as an ordinary user."""

import os
import pwd
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
from support import sql, wait_until
from support.faults import alive

import holdkeeper

OWNER = """
import os, sys, psycopg
from holdkeeper.local import LocalPostgres

with LocalPostgres(*sys.argv[1:]) as server, psycopg.connect(server.url) as connection:
    try:
        print(server.url, server.pid, flush=True)
        for line in sys.stdin:
            if os.fork() == 0:
                sys.stdin.read()
                os._exit(0)
            print("forked", flush=True)
    except KeyboardInterrupt:
        print(connection.execute("SELECT 'still up' FROM pg_sleep(0.3)").fetchone()[0], flush=True)
"""


@pytest.fixture
def home():
    """A private folder. Unlike pytest's, an ordinary user can be given it."""
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "tmp").mkdir()
        yield Path(folder)


def as_nobody(home):
    """A Python, and options for Popen, with which an ordinary user can import holdkeeper."""
    if os.geteuid() != 0:
        pytest.skip("only root can become another user, and this one is ordinary already")
    nobody = pwd.getpwnam("nobody")
    # The checkout and its virtual environment may be out of that user's reach.
    for name in ("holdkeeper", "psutil", "psycopg", "psycopg_binary", "psycopg_binary.libs"):
        source = Path((holdkeeper if name == "holdkeeper" else psutil).__file__).parents[1] / name
        if source.exists():
            shutil.copytree(source, home / "lib" / name)
    for path in (home, home / "tmp"):
        os.chown(path, nobody.pw_uid, nobody.pw_gid)
    search = os.pathsep.join([str(home / "lib"), str(Path(psutil.__file__).parents[1])])
    options = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
    options["env"] = {"PATH": os.defpath, "PYTHONPATH": search, "TMPDIR": str(home / "tmp")}
    probe = "from holdkeeper.local.binaries import system_binaries; assert system_binaries()"
    for python in (sys.executable, f"/usr/bin/python3.{sys.version_info.minor}"):
        with suppress(OSError):
            if subprocess.run([python, "-c", probe], cwd=home, **options).returncode == 0:
                return python, options
    pytest.skip(f"an ordinary user cannot reach both PostgreSQL and a Python like {sys.executable}")


@pytest.fixture(params=["this user", "nobody"])
def start_owner(request, home):
    python, options = sys.executable, {"env": {**os.environ, "TMPDIR": str(home / "tmp")}}
    if request.param == "nobody":
        python, options = as_nobody(home)

    def start(*arguments):
        owner = subprocess.Popen(
            [python, "-c", OWNER, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=home,
            start_new_session=True,
            **options,
        )
        owners.enter_context(owner)
        owners.callback(owner.kill)
        return owner

    with ExitStack() as owners:
        yield start


def ready(owner):
    """The server's URL and process id, and every process below the owner."""
    url, pid = owner.stdout.readline().split()
    return url, int(pid), psutil.Process(owner.pid).children(recursive=True)


def assert_nothing_is_left(processes, home):
    assert processes
    wait_until(lambda: not any(map(alive, processes)), what="every process to end")
    assert list((home / "tmp").iterdir()) == []


def test_ctrl_c_reaches_the_owner_alone(start_owner, home):
    owner = start_owner()
    _, pid, processes = ready(owner)
    assert psutil.Process(pid).uids().effective != 0
    os.killpg(owner.pid, signal.SIGINT)
    assert owner.stdout.readline() == "still up\n"
    assert owner.wait() == 0
    assert_nothing_is_left(processes, home)


def test_a_killed_owner_leaves_nothing_though_its_fork_lives_and_its_server_is_frozen(start_owner, home):
    owner = start_owner()
    _, pid, processes = ready(owner)
    print("fork", file=owner.stdin, flush=True)
    assert owner.stdout.readline() == "forked\n"
    os.kill(pid, signal.SIGSTOP)
    owner.kill()
    assert_nothing_is_left(processes, home)


def test_an_owner_killed_during_initdb_leaves_nothing(start_owner, home):
    owner = start_owner()
    wait_until(lambda: list(home.glob("tmp/*/data*/PG_VERSION")), what="initdb to begin")
    processes = psutil.Process(owner.pid).children(recursive=True)
    owner.kill()
    assert_nothing_is_left(processes, home)


def test_a_kept_server_survives_kills_during_its_first_start_and_after(start_owner, home):
    first = start_owner(".holdkeeper")
    wait_until(lambda: list(home.glob(".holdkeeper/data*/PG_VERSION")), what="initdb to begin")
    guards = psutil.Process(first.pid).children()
    first.kill()
    wait_until(lambda: not any(map(alive, guards)), what="initdb to be stopped")
    second = start_owner(".holdkeeper")
    url, _, processes = ready(second)
    sql(url, "CREATE TABLE t AS SELECT 1")
    second.kill()
    assert_nothing_is_left(processes, home)
    third = start_owner(".holdkeeper")
    assert ready(third)[0] == url
    assert sql(url, "TABLE t") == [(1,)]
    third.communicate()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a process that its parent died")
def test_the_server_stops_when_its_guard_is_killed(own_postgres):
    postmaster = psutil.Process(own_postgres.pid)
    postmaster.parent().kill()
    wait_until(lambda: not alive(postmaster), what="the server to stop")
    own_postgres.start()
    assert sql(own_postgres.url, "SELECT 1") == [(1,)]
