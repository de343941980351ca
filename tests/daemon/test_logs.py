import json
import os
import pty
import re
import subprocess
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta

from support import Daemon, environment, holdkeeper, sql, wait_until
from support.commands import BIN
from support.daemons import get
from support.holds import seed, states
from support.sweeping import add_trigger

from holdkeeper.local.folder import free_port

REFUSAL = r"IF random() < 2 THEN RAISE 'no way to postgresql://app:hunter-two@db/jobs %', E'\x1b[2J\n'; END IF"


def test_logs_are_json_lines_with_the_ticks_report_and_no_password(url):
    seed(url, 2)
    [(failing,), _] = sql(url, "SELECT id::text FROM cost_ledger_hold")
    add_trigger(url, "true", REFUSAL.replace("random() < 2", f"NEW.id = '{failing}'"))
    with Daemon(url, stderr=subprocess.STDOUT) as daemon:
        tick = daemon.wait_for("expiry_tick_complete")
        assert daemon.metrics()["ai_expiry_holds_failed_total"] == 1
        daemon.stop()

    assert [(entry["event"], entry["level"]) for entry in daemon.events()] == [
        ("process_start", "info"),
        ("expiry_hold_failed", "warning"),
        ("expiry_tick_complete", "info"),
        ("process_shutdown", "info"),
    ]
    assert {datetime.fromisoformat(entry["ts"]).utcoffset() for entry in daemon.events()} == {timedelta(0)}
    assert (tick["holds_processed"], tick["holds_succeeded"], tick["holds_failed"]) == (2, 1, 1)
    assert tick["duration_ms"] >= 0
    assert tick["head"] == holdkeeper(url, "audit", "head").stdout.strip()
    failure = daemon.wait_for("expiry_hold_failed")
    assert (failure["hold_id"], failure["tick_id"]) == (failing, tick["tick_id"])
    assert "no way" in failure["error"]
    assert "hunter-two" not in "".join(daemon.lines) + holdkeeper(url, "status", "--json", expect=1).stdout


def test_logs_are_plain_text_on_a_terminal(url):
    seed(url, 1)
    add_trigger(url, "true", REFUSAL)
    screen, terminal = pty.openpty()
    with (
        os.fdopen(screen) as shown,
        subprocess.Popen([BIN / "holdkeeper", "run"], env=environment(url), stdout=terminal) as daemon,
    ):
        os.close(terminal)
        try:
            _, failure, tick = (shown.readline() for _ in range(3))
        finally:
            daemon.kill()
    assert re.match(r"\d\d:\d\d:\d\d info +expiry_tick_complete holds_processed=1 ", tick)
    assert "no way" in failure
    assert "\x1b" not in failure
    assert "hunter-two" not in failure


@contextmanager
def unread_daemon(url, stdout=subprocess.PIPE):
    """Yields a daemon whose stdout nobody reads, and a function that gives its count of lost lines."""
    address = f"127.0.0.1:{free_port()}"

    def lost_lines():
        with suppress(OSError):  # it is still starting
            return float(re.search(r"^holdkeeper_log_lines_lost_total (.*)", get(address, "/metrics")[1], re.M)[1])

    env = environment(url, {"HOLDKEEPER_METRICS_ADDR": address})
    pipes = {"stdout": stdout, "stderr": subprocess.PIPE}
    with subprocess.Popen([BIN / "holdkeeper", "run", "--tick-seconds", "300"], env=env, **pipes) as daemon:
        try:
            yield daemon, lost_lines
        finally:
            daemon.kill()


def test_ticks_go_on_while_nobody_reads_the_log_and_each_lost_line_is_counted(url):
    seed(url, 400, tenant="noisy", lapsed=20)
    seed(url, 150)
    add_trigger(url, "NEW.tenant_id = 'noisy'", "RAISE '%', repeat('x', 5000)")
    with unread_daemon(url) as (daemon, lost_lines):
        wait_until(lambda: states(url).count("expired") == 150, timeout=60)
        assert lost_lines() > 0
        entries = []
        while not entries or entries[-1].get("holds_succeeded") != 50:
            entries.append(json.loads(daemon.stdout.readline()))
        lost = lost_lines()
    notices = [entry for entry in entries if entry["event"] == "log_lines_lost"]
    assert sum(notice["lines"] for notice in notices) == lost
    assert len(entries) - len(notices) + lost == 1 + 400 + 400 + 2  # the start, two tries of each noisy hold, the ticks


def test_ticks_go_on_and_lines_are_counted_when_the_logs_reader_has_gone(url):
    seed(url, 501)
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing) as stdout, unread_daemon(url, stdout) as (daemon, lost_lines):
        wait_until(lambda: lost_lines() == 3)  # the start, and two ticks
        daemon.terminate()
        assert (daemon.wait(5), daemon.stderr.read()) == (0, b"")
    assert set(states(url)) == {"expired"}
