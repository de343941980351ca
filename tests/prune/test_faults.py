"""Pruning that is killed, raced, or short of a place for its archives."""

import ctypes
import errno
import os
import resource
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import psycopg
import pytest
from support import environment, holdkeeper, sql
from support.books import problems, spend, wait_for_lock_waiters
from support.holds import states
from support.pruning import archived, archived_rows, balances, prune, stored_rows, verify_archives

from holdkeeper import HoldkeeperError, Ledger
from holdkeeper.audit import chain

# For each line of its input, it forks a run that kills itself at the given moment: before its nth flush,
# rename or change of the database. It prints the exit code.
KILLED_RUNS = """
import os, signal, sys
from pathlib import Path
from holdkeeper.db.connection import Database
from holdkeeper.prune.run import prune

def fatal(function, counts=lambda *args: True):
    def call(*args, **options):
        global moments
        moments -= counts(*args)
        if moments == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*args, **options)
    return call

os.fsync, Path.rename = fatal(os.fsync), fatal(Path.rename)
Database.rows = fatal(Database.rows, lambda _, query, *args: any(w in query for w in ("prune(", "INSERT", "quarters")))
for line in sys.stdin:
    url, folder, moments = line.split()
    moments = int(moments)
    if (child := os.fork()) == 0:
        prune(Database(url), 35 * 86400, Path(folder), step_rows=30)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


def after_archiving(action):
    """A `watch` that acts once, when all is archived and nothing is deleted."""

    def watch(steps, _, title):
        for number, step in enumerate(steps):
            if (title, number) == ("Deleting", 0):
                action()
            yield step

    return watch


def test_killed_at_each_moment_and_run_again_it_loses_nothing(postgres, history_template, old_url, tmp_path):
    rows, figures = stored_rows(old_url), balances(old_url)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", KILLED_RUNS], env=environment(None), **pipes) as runs:
        for moment in count(1):
            url, folder = postgres.create_database(history_template[0]), tmp_path / str(moment)
            print(url, folder, moment, file=runs.stdin, flush=True)
            code = int(runs.stdout.readline())
            if code == 0:
                break
            assert code == -signal.SIGKILL
            assert not rows - stored_rows(url) - archived_rows(folder)
            assert problems(url) == []

            prune(url, folder, days=35 + moment % 2, step_rows=1000)
            assert balances(url) == figures
            left = stored_rows(url)
            assert [key for key in (left + archived_rows(folder) - rows) if key[0] != "audit"] == []
            assert rows - left == archived_rows(folder)
            assert verify_archives(url, folder).ok
            assert len(list(folder.iterdir())) == sql(url, "SELECT count(*) FROM holdkeeper.checkpoint")[0][0]
            postgres.drop_database(url)
    postgres.drop_database(url)
    assert moment > 20


def test_a_step_that_outlives_its_killed_client_keeps_its_archive(old_url, folder):
    sql(
        old_url,
        """CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql SET lock_timeout = 0
           AS 'BEGIN PERFORM pg_advisory_xact_lock(17); RETURN NULL; END';
           CREATE TRIGGER stall AFTER INSERT ON holdkeeper.checkpoint EXECUTE FUNCTION stall()""",
    )
    rows = stored_rows(old_url)
    command = [sys.executable, "-m", "holdkeeper", "prune", "--keep=35d", "--apply", "--archive", folder]
    with ThreadPoolExecutor(1) as thread, psycopg.connect(old_url) as gate:
        gate.execute("SELECT pg_advisory_xact_lock(17)")
        with subprocess.Popen(command, env=environment(old_url)) as first:
            wait_for_lock_waiters(old_url)
            first.kill()
        [archive] = folder.glob("*.gz")
        second = thread.submit(prune, old_url, folder)
        wait_for_lock_waiters(old_url, 2)
        gate.commit()
        second.result()
    assert archive.exists()
    assert rows - stored_rows(old_url) == archived_rows(folder)
    assert verify_archives(old_url, folder).ok


def test_a_hold_that_changes_after_it_was_archived_stays(old_url, holds, folder):
    with Ledger(old_url) as ledger:
        prune(old_url, folder, watch=after_archiving(lambda: ledger.settle(holds.expired, 5)))
        assert ledger.get(holds.expired).charged == 5
    assert str(holds.expired) not in {line["row"].get("id") for line in archived(folder)}
    assert problems(old_url) == []
    assert verify_archives(old_url, folder).ok


def test_a_row_that_is_edited_after_it_was_archived_is_archived_again(old_url, holds, folder):
    edit = """UPDATE holdkeeper.hold SET metadata = '{"late": 1}' WHERE id = %s"""
    prune(old_url, folder, watch=after_archiving(lambda: sql(old_url, edit, holds.gone)))
    assert [line["row"]["metadata"] for line in archived(folder) if line["row"].get("id") == str(holds.gone)] == [
        {"late": 1}
    ]


def test_open_transactions_keep_their_rows_and_do_not_stop_it(old_url, holds, folder):
    with Ledger(old_url) as ledger, psycopg.connect(old_url) as connection:
        ledger.using(connection).refund(holds.gone, 1)
        ledger.using(connection).set_budget("leaver", prepaid=True)
        rows = prune(old_url, folder).rows
        assert (rows["hold"], rows["budget"]) == (3, 0)
        connection.commit()
        assert ledger.balance("leaver").spent == 9
    assert problems(old_url) == []


def test_a_budget_that_is_used_just_before_its_erasure_stays(old_url):
    def watch(steps, _, title):
        for step in steps:
            if title == "Erasing":
                ledger.set_budget("leaver", cap=100)
                spend(ledger, 1, "leaver")
                ledger.delete_budget("leaver")
            yield step

    with Ledger(old_url) as ledger:
        assert prune(old_url, watch=watch).rows["budget"] == 0
    assert problems(old_url) == []


def test_of_two_at_once_one_gives_way(old_url, folder, tmp_path):
    def second():
        with pytest.raises(HoldkeeperError, match="Another prune is at work in"):
            prune(old_url, folder)
        prune(old_url, tmp_path / "other", step_rows=30)

    rows = stored_rows(old_url)
    with pytest.raises(HoldkeeperError, match="Another prune is at work on this database"):
        prune(old_url, folder, watch=after_archiving(second))
    assert list(folder.iterdir()) == []
    assert rows - stored_rows(old_url) == archived_rows(tmp_path / "other")
    assert problems(old_url) == []


def test_a_relay_that_starts_meanwhile_stops_it(old_url):
    start = "SELECT holdkeeper.lease_relay(gen_random_uuid(), 10, 0, NULL)"
    with pytest.raises(HoldkeeperError, match="relay has come into use"):
        prune(old_url, watch=after_archiving(lambda: sql(old_url, start)))
    assert sql(old_url, "SELECT min(seq) FROM holdkeeper.audit") == [(1,)]


def test_a_check_that_pruning_overtakes_starts_again(old_url, monkeypatch):
    def read_page(*args):
        if next(pages) == 1:
            prune(old_url)
        return real_read_page(*args)[:10]

    pages, real_read_page = count(), chain.read_page
    monkeypatch.setattr(chain, "read_page", read_page)
    assert problems(old_url) == []
    assert next(pages) > 3


def room_for(size):
    """The kernel then refuses to write past that size of a file, as it does on a full disk."""
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def obey_file_modes():
    """Root can write anywhere, so the program that it starts next gets none of its privileges."""
    set_securebits, no_root = 28, 1
    if os.geteuid() == 0:
        assert ctypes.CDLL(None).prctl(set_securebits, ctypes.c_ulong(no_root)) == 0


def test_a_folder_that_will_not_do_stops_it_before_anything_is_deleted(postgres, history_template, old_url, tmp_path):
    copy = postgres.create_database(history_template[0])
    prune(copy, tmp_path / "foreign")
    postgres.drop_database(copy)
    first, second, _ = (path.stat().st_size for path in sorted((tmp_path / "foreign").iterdir()))
    assert first < 2000 < second
    (tmp_path / "file").touch()
    (tmp_path / "read-only").mkdir(0o500)
    rows = stored_rows(old_url)
    for name, cause, limit in [
        ("full", "full (File too large)", room_for(2000)),
        ("full", "Cannot write a temporary file", room_for(50)),
        ("read-only", "read-only (Permission denied)", obey_file_modes),
        ("file/in", "Not a directory", None),
        ("foreign", "another database's archive", None),
    ]:
        options = ("--keep=35d", "--apply", "--archive", tmp_path / name)
        # Under a limit on sizes, Python would cache cut-off bytecode, which breaks later imports.
        limited = {"preexec_fn": limit, "env": {"PYTHONDONTWRITEBYTECODE": "1"}} if limit else {}
        assert cause in holdkeeper(old_url, "prune", *options, expect=1, **limited).stderr
        assert stored_rows(old_url) == rows
    assert list((tmp_path / "full").iterdir()) == []


def test_a_full_disk_that_only_a_flush_reports_stops_it_before_anything_is_deleted(old_url, folder, monkeypatch):
    def flush(descriptor):
        if len(list(folder.iterdir())) == 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    rows = stored_rows(old_url)
    monkeypatch.setattr(os, "fsync", flush)
    with pytest.raises(HoldkeeperError, match=r"Cannot write archives .*No space left"):
        prune(old_url, folder)
    assert stored_rows(old_url) == rows
    assert list(folder.iterdir()) == []


def test_a_reserve_whose_reference_is_pruned_under_it_gets_a_new_hold(old_url, holds):
    sql(  # the reserve has found the old hold by the time that it calls this
        old_url,
        """ALTER FUNCTION holdkeeper.lock_holds RENAME TO lock_at_once;
           CREATE FUNCTION holdkeeper.lock_holds(ids uuid[]) RETURNS holdkeeper.hold[] LANGUAGE sql SET lock_timeout = 0
           AS 'SELECT pg_advisory_xact_lock(17); SELECT holdkeeper.lock_at_once(ids)'""",
    )
    with ThreadPoolExecutor(1) as thread, Ledger(old_url, timeout=60) as ledger, psycopg.connect(old_url) as gate:
        gate.execute("SELECT pg_advisory_xact_lock(17)")
        reserve = thread.submit(ledger.reserve, "user:1", 1, ttl=None, reference="gone")
        wait_for_lock_waiters(old_url)
        prune(old_url)
        gate.commit()
        assert reserve.result().id != holds.gone


def test_holds_that_a_hosts_rows_refer_to_stay_even_if_those_are_added_meanwhile(old_url, holds, folder):
    sql(
        old_url,
        """CREATE TABLE "Bill" (key text COLLATE "C", tenant text, PRIMARY KEY (key, tenant),
                                FOREIGN KEY (key, tenant) REFERENCES holdkeeper.hold (idempotency_key, tenant_id));
           INSERT INTO "Bill" SELECT idempotency_key, tenant_id FROM holdkeeper.hold WHERE tenant_id = 'leaver'""",
    )
    said = holdkeeper(old_url, "prune", "--keep=35d", "--no-archive").stdout
    assert 'Holds stay for as long as a row of public."Bill" refers to them.' in said
    assert "'leaver' stays in a hold" in said

    add = f"""CREATE TABLE job (hold uuid PRIMARY KEY REFERENCES holdkeeper.hold ON DELETE CASCADE);
              INSERT INTO job VALUES ('{holds.gone}')"""
    rows = stored_rows(old_url)
    assert prune(old_url, folder, watch=after_archiving(lambda: sql(old_url, add))).rows["hold"] == 2
    assert sql(old_url, "SELECT * FROM job") == [(holds.gone,)]
    assert rows - stored_rows(old_url) == archived_rows(folder)
    assert problems(old_url) == []

    sql(old_url, 'TRUNCATE job, "Bill"')
    assert prune(old_url, folder).rows == {"hold": 2, "charge": 2, "budget": 1}
    assert problems(old_url) == []


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("CREATE TABLE job (hold uuid REFERENCES holdkeeper.hold)", r"CREATE INDEX ON public\.job \(hold\)"),
        ("CREATE TABLE team (name text PRIMARY KEY REFERENCES holdkeeper.budget)", "drop that key"),
        (
            """CREATE FUNCTION keep() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
               CREATE TRIGGER keep BEFORE DELETE ON holdkeeper.hold FOR EACH ROW EXECUTE FUNCTION keep()""",
            "a trigger or row-level security keeps them",
        ),
    ],
    ids=["key with no index", "key to a budget", "trigger"],
)
def test_what_a_host_puts_in_the_way_stops_it_and_no_hold_is_lost(old_url, folder, change, cause):
    rows, holds = stored_rows(old_url), states(old_url)
    with pytest.raises(HoldkeeperError, match=cause):
        prune(old_url, folder, watch=after_archiving(lambda: sql(old_url, change)))
    assert states(old_url) == holds
    assert rows - stored_rows(old_url) == archived_rows(folder)
