import os
import pty
import re
import subprocess
from datetime import datetime, timedelta

from support import Daemon, environment, holdkeeper, sql
from support.commands import BIN
from support.holds import seed
from support.sweeping import add_trigger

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
