"""Policies in the daemon, and the cover that it records."""

import json
from collections import Counter

import psutil
import pytest
from support import Daemon, Proxy, holdkeeper, holdkeeper_json, sql, wait_until
from support.faults import alive
from support.holds import seed, states

from holdkeeper import Ledger
from holdkeeper.testing import lapse

POLICIES = """
import os, pathlib, signal, time
import psycopg
from holdkeeper import Keep, Release, Settle

keep, release, settle = (lambda hold: Keep()), (lambda hold: Release()), (lambda hold: Settle(3))

def after_250(hold):
    with open("asked", "a") as asked:
        asked.write(hold.reference + "\\n")
    return Keep() if int(hold.reference.removeprefix("job:")) <= 250 else Release()

def look_up(hold):
    psycopg.connect(os.environ["JOBS_URL"]).close()
    return Release()

def no_such_job(hold):
    raise LookupError(f"no job {hold.reference} for hold {hold.id}")

def hang(hold):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    pathlib.Path("hanging").touch()
    time.sleep(600)
"""


@pytest.fixture(autouse=True)
def policies(write):
    write("host.py", POLICIES)


def run(url, *policies, older_than=0, timeout=5, **options):
    arguments = [f"--policy={policy}" for policy in policies]
    return Daemon(url, *arguments, "--older-than", older_than, "--policy-timeout", timeout, **options)


def audited(url, field):
    return [extra for (extra,) in sql(url, "SELECT extra FROM holdkeeper.audit ORDER BY seq") if field in extra]


def test_every_sweeper_respects_the_cover_until_it_is_dropped(url, ledger):
    seed(url, prefix="job:")
    seed(url, prefix="chat:")
    with run(url, "job:=host:release", older_than="1h") as daemon:
        assert daemon.wait_for("expiry_tick_complete")["holds_succeeded"] == 1
        assert daemon.wait_for("policy_pass_complete")["examined"] == 0  # too young to be asked about
        assert daemon.metrics()["cleanup_holds_pending_gauge"] == 0
        daemon.stop()
    with Daemon(url) as plain:
        assert plain.wait_for("expiry_tick_complete")["holds_processed"] == 0
    assert ledger.run_tick().holds_processed == 0
    assert states(url, by="idempotency_key") == {"job:1": "held", "chat:1": "expired"}

    [listed] = holdkeeper_json(url, "policy", "list")
    assert (
        listed.items() >= {"prefix": "job:", "reconciler": "host:release", "open_holds": 1, "lapsed_holds": 1}.items()
    )
    assert "--force" in holdkeeper(url, "policy", "drop", "job:", expect=1).stderr
    assert ledger.run_tick().holds_processed == 0

    assert holdkeeper_json(url, "policy", "drop", "job:", "--force") == {"dropped": "job:"}
    assert ledger.run_tick().holds_succeeded == 1
    changes = [(extra["kind"], extra["prefix"], extra["policy"]) for extra in audited(url, "prefix")]
    assert changes == [(kind, "job:", "host:release") for kind in ("ai.policy_covered", "ai.policy_dropped")]


def test_a_hold_belongs_to_the_longest_recorded_prefix_and_the_empty_one_has_the_rest(url, ledger, reserve):
    holds = reserve("chat:1", "job:1", "job:gpu:1")
    for hold in holds:
        lapse(ledger, hold.id)
    sql(url, "SELECT holdkeeper.cover_prefix('job:gpu:', 'on another node')")

    with run(url, "=host:release", "job:=host:settle") as daemon:
        daemon.wait_for("policy_pass_complete", 2)
        passes = {entry["prefix"]: entry for entry in daemon.events("policy_pass_complete")}
        metrics = daemon.metrics()
    ledger.run_tick()

    assert states(url, by="idempotency_key") == {"chat:1": "refunded", "job:1": "reconciled", "job:gpu:1": "held"}
    assert passes[""].items() >= {"policy": "host:release", "examined": 1, "released": 1, "settled": 0}.items()
    assert passes["job:"].items() >= {"policy": "host:settle", "examined": 1, "settled": 1, "kept": 0}.items()
    assert metrics["holdkeeper_policy_holds_total{outcome=kept,reason=callback_timeout}"] == 0
    assert metrics["holdkeeper_policy_holds_total{outcome=settled,reason=none}"] >= 1
    named = {extra["hold_id"]: extra["policy"] for extra in audited(url, "policy") if "hold_id" in extra}
    assert named == {str(holds[0].id): "host:release", str(holds[1].id): "host:settle"}
    assert "(all)" in holdkeeper(url, "policy", "list").stdout
    holdkeeper(url, "check")


def test_250_kept_holds_hide_no_later_ones_and_are_asked_about_once_a_tick(url, ledger, tmp_path):
    seed(url, 260, prefix="job:", tenant="acme", amount="0.01", lapsed=None, age=3600)
    with run(url, "job:=host:after_250", env={"CYBEROS_AI_EXPIRY_TICK_SECONDS": "300"}) as daemon:
        first = daemon.wait_for("policy_pass_complete")
        wait_until(
            lambda: sql(url, "SELECT FROM holdkeeper.daemon WHERE seen_at > %s::timestamptz + '1 s'", first["ts"])
        )
        assert daemon.metrics()["holdkeeper_policy_holds_total{outcome=kept,reason=none}"] == 250
    assert (first["examined"], first["kept"], first["released"]) == (260, 250, 10)
    assert Counter((tmp_path / "asked").read_text().split()) == {f"job:{n}": 1 for n in range(1, 261)}


def test_with_the_policys_database_down_holds_are_kept_and_the_log_and_status_say_why(url, reserve, money):
    reserve("job:1", "job:2")
    failures = "SELECT failures FROM holdkeeper.policy"
    with Proxy(url) as jobs:
        jobs.refuse()
        with run(url, "job:=host:look_up", env={"JOBS_URL": jobs.url}) as daemon:
            assert daemon.wait_for("policy_pass_complete")["kept"] == 2
            failed = daemon.wait_for("policy_hold_failed")
            assert (failed["reason"], failed["policy"]) == ("callback_exit", "host:look_up")
            assert "OperationalError" in failed["error"]
            assert daemon.metrics()["holdkeeper_policy_holds_total{outcome=kept,reason=callback_exit}"] >= 2
            assert daemon.metrics()["holdkeeper_policy_failures"] >= 2
            wait_until(lambda: sql(url, failures) != [(0,)])
            [problem] = holdkeeper_json(url, "status", expect=1)["problems"]
            assert "'job:' is failing" in problem
            assert "OperationalError: connection failed" in problem
            assert money() == (0, 20)

            jobs.heal()
            wait_until(lambda: sql(url, failures) == [(0,)], what="a clean pass")
            assert daemon.metrics()["holdkeeper_policy_failures"] == 0
            assert holdkeeper_json(url, "status")["healthy"]
    assert money() == (0, 0)


def test_a_pass_of_many_pages_logs_one_traceback_in_the_daemon_and_in_reconcile(url, ledger):
    seed(url, 450, prefix="job:", tenant="acme", amount="0.01", lapsed=None, age=3600)
    with run(url, "job:=host:no_such_job", env={"CYBEROS_AI_EXPIRY_TICK_SECONDS": "300"}) as daemon:
        daemon.wait_for("policy_pass_complete")
    assert daemon.events("policy_hold_failed")[-1]["holds"] == 450
    assert "".join(daemon.lines).count("Traceback") == 1

    logged = holdkeeper(url, "reconcile", "--policy", "host:no_such_job", "--older-than", 0, expect=1).stderr
    assert (logged.count("Traceback"), json.loads(logged.splitlines()[-1])["holds"]) == (1, 450)


def test_a_hanging_policy_delays_neither_expiry_nor_shutdown(url, ledger, tmp_path):
    seed(url, 20, prefix="job:", tenant="acme", amount="0.01", lapsed=None, age=3600)
    with run(url, "job:=host:hang", timeout=600) as daemon:
        wait_until((tmp_path / "hanging").exists)
        seed(url, prefix="chat:")
        daemon.wait_for("expiry_tick_complete", len(daemon.events("expiry_tick_complete")) + 1)
        wait_until(lambda: states(url, by="idempotency_key")["chat:1"] == "expired", timeout=15)
        workers = psutil.Process(daemon.process.pid).children(recursive=True)
        daemon.stop()
    assert workers
    wait_until(lambda: not any(map(alive, workers)), what="the workers to end")
    assert Counter(states(url)) == {"held": 20, "expired": 1}
    assert [entry for entry in daemon.events() if entry["event"].startswith("policy_")] == []


def test_a_policy_whose_import_hangs_does_not_stop_expiry(url, write):
    write("stuck.py", "import time; time.sleep(600)")
    seed(url, prefix="job:")
    seed(url, prefix="chat:")
    impatient = (
        "from holdkeeper import cli; from holdkeeper.daemon import policy_loop as p; p._CHECK_SECONDS = 1; cli.main()"
    )
    with run(url, "job:=stuck:decide", command=("python", "-c", impatient, "run")) as daemon:
        daemon.wait_for("expiry_tick_complete", timeout=45)
        daemon.stop()
    assert states(url, by="idempotency_key") == {"job:1": "held", "chat:1": "expired"}


@pytest.mark.parametrize(
    ("reconciler", "cause"), [("host:typo", "typo"), ("missing.sql", "missing.sql"), ("bad.sql", "syntax error")]
)
def test_a_policy_that_cannot_be_loaded_ends_the_daemon_before_any_cover_or_tick(url, write, reconciler, cause):
    write("bad.sql", "SELEC 1")
    seed(url, prefix="job:")
    done = holdkeeper(url, "run", "--policy", f"job:={reconciler}", expect=2, timeout=60)
    [sentence] = done.stderr.splitlines()
    assert cause in sentence
    assert (sql(url, "SELECT prefix FROM holdkeeper.policy"), states(url, by="idempotency_key")) == (
        [],
        {"job:1": "held"},
    )


def test_a_bad_query_is_refused_even_if_the_database_was_away_at_the_start(url, write):
    write("bad.sql", "SELEC 1")
    with Proxy(url) as proxy:
        proxy.refuse()
        with run(proxy.url, "job:=bad.sql") as daemon:
            daemon.wait_for("expiry_tick_failed")
            proxy.heal()
            assert daemon.process.wait(60) == 2
    assert sql(url, "SELECT prefix FROM holdkeeper.policy") == []


def test_a_sql_policy_waits_with_the_daemon_for_its_database_and_schema(postgres, write):
    write("keep.sql", "SELECT 'keep', 0")
    late = postgres.create_database()
    name = late.rpartition("/")[2]
    sql(postgres.url, f'ALTER DATABASE "{name}" RENAME TO "{name}_away"')
    with run(late, "job:=keep.sql") as daemon:
        assert "does not exist" in daemon.wait_for("expiry_tick_failed")["error"]
        sql(postgres.url, f'ALTER DATABASE "{name}_away" RENAME TO "{name}"')
        with Ledger(late) as ledger:
            ledger.migrate()
        daemon.wait_for("policy_pass_complete")
    postgres.drop_database(late)
