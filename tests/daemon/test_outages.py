"""No state of the database ends the daemon."""

import secrets
import threading
from collections import Counter
from urllib.parse import urlsplit

from support import Daemon, Proxy, crash, holdkeeper, migrated, sql, wait_until
from support.daemons import get, status
from support.holds import seed, states

from holdkeeper.daemon.contact import Contact
from holdkeeper.daemon.metrics import Metrics
from holdkeeper.daemon.settings import Settings
from holdkeeper.daemon.state import State
from holdkeeper.daemon.tick_loop import TickLoop
from holdkeeper.db.connection import Database

FAILURES = ("ai_expiry_consecutive_failures", "ai_expiry_consecutive_failures_total")


def test_ac8_reconnects_after_the_server_crashes(own_postgres):
    url = migrated(own_postgres.url)
    with Daemon(url, "--tick-seconds", 300) as daemon:
        daemon.wait_for("expiry_tick_complete")
        seed(url, 3)
        crash(own_postgres)
        daemon.wait_for("expiry_tick_failed", 3)  # the next try is 7 s after the crash
        samples = daemon.metrics()
        assert [samples[name] for name in FAILURES] in ([3, 3], [4, 4])
        assert get(daemon.address, "/healthz")[0] == 503

        own_postgres.start()
        assert daemon.wait_for("expiry_tick_complete", 2)["holds_succeeded"] == 3
        assert [daemon.metrics()[name] for name in FAILURES] == [0, 0]
        assert get(daemon.address, "/healthz")[0] == 200
        daemon.stop()
    assert [entry["retry_in_seconds"] for entry in daemon.events("expiry_tick_failed")][:3] == [1, 2, 4]
    assert urlsplit(url).password not in "".join(daemon.lines)


def test_backoff_doubles_to_30_s_alarms_from_the_tenth_failure_and_starts_over_after_a_success(url, caplog):
    pauses = []

    class Hurried(threading.Event):
        """Takes no pause. The database is back after the twelfth, and gone again after one tick."""

        def wait(self, timeout):
            if state.metrics.consecutive_failures:
                pauses.append(timeout)
                proxy.refuse(len(pauses) != 12)
            else:
                proxy.refuse()
                proxy.drop_connections()
                contact.mark_broken()
            if len(pauses) == 14:
                self.set()
            return self.is_set()

    with Proxy(url) as proxy, Database(proxy.url, retry=False) as database:
        proxy.refuse()
        settings = Settings(5, metrics_address=False, relay_command=False)
        state = State(settings, database, Metrics(lost_log_lines=lambda: 0), stop=Hurried())
        contact = Contact(state)
        TickLoop(state, contact).run(before_first_tick=lambda: None, after_tick=lambda: None)
        state.metrics.close()

    assert pauses == [1, 2, 4, 8, 16, 30, 30, 30, 30, 30, 30, 30, 1, 2]
    alarms = [record for record in caplog.records if record.msg["event"] == "expiry_consecutive_failures_threshold"]
    assert [(alarm.levelname, alarm.msg["consecutive_failures"]) for alarm in alarms] == [
        ("ERROR", failures) for failures in (10, 11, 12)
    ]


def test_an_unmigrated_database_is_waited_out(empty_url):
    with Daemon(empty_url) as daemon:
        assert "holdkeeper migrate" in daemon.wait_for("expiry_tick_failed")["error"]
        migrated(empty_url)
        daemon.wait_for("expiry_tick_complete")


def test_a_read_only_database_is_waited_out(postgres, url):
    seed(url, 2)
    database = f"ALTER DATABASE {urlsplit(url).path[1:]}"
    sql(postgres.url, f"{database} SET default_transaction_read_only = on")
    with Daemon(url) as daemon:
        assert "read-only" in daemon.wait_for("expiry_tick_failed")["error"]
        sql(postgres.url, f"{database} RESET ALL")
        assert daemon.wait_for("expiry_tick_complete")["holds_succeeded"] == 2


def daemon_role(postgres, url):
    """A new role with a daemon's rights, and its URL."""
    role = f"daemon_{secrets.token_hex(4)}"
    sql(url, f"CREATE ROLE {role} LOGIN PASSWORD 'hunter-two'")
    holdkeeper(url, "migrate", "--grant-daemon", role)
    return role, postgres.url_for(urlsplit(url).path[1:], role, "hunter-two")


def test_a_wrong_password_is_waited_out_and_never_logged(postgres, url):
    role, role_url = daemon_role(postgres, url)
    sql(url, f"ALTER ROLE {role} PASSWORD 'another'")
    with Daemon(role_url) as daemon:
        assert "user or password" in daemon.wait_for("expiry_tick_failed")["error"]
        health = get(daemon.address, "/healthz")[1]
        sql(url, f"ALTER ROLE {role} PASSWORD 'hunter-two'")
        daemon.wait_for("expiry_tick_complete")
    assert "hunter-two" not in health + "".join(daemon.lines)


def test_50_lapsed_holds_show_as_waiting_while_the_sweeper_lacks_its_rights_and_then_expire(postgres, url):
    role, role_url = daemon_role(postgres, url)
    seed(url, 50, lapsed=600)
    sql(url, f"REVOKE ALL ON PROCEDURE holdkeeper.sweep FROM {role}")
    with Daemon(role_url) as daemon:
        wait_until(lambda: daemon.metrics()["cleanup_holds_pending_gauge"] == 50)
        found = status(url)
        assert (found["healthy"], found["pending"]) == (False, 50)
        assert found["oldest_pending_seconds"] >= 600
        assert "--grant-daemon" in found["problems"][0]

        # Now it cannot even count them, and the wait must still be seen to grow.
        sql(url, f"REVOKE ALL ON SCHEMA holdkeeper FROM {role}")
        before = daemon.metrics()
        after = wait_until(lambda: (now := daemon.metrics())[FAILURES[0]] > before[FAILURES[0]] and now)
        assert after["holdkeeper_oldest_pending_seconds"] > before["holdkeeper_oldest_pending_seconds"] >= 600

        holdkeeper(url, "migrate", "--grant-daemon", role)
        assert daemon.wait_for("expiry_tick_complete")["holds_succeeded"] == 50
        mended = daemon.metrics()
        assert status(url)["problems"] == []
    assert Counter(states(url)) == {"expired": 50}
    for name in (*FAILURES, "cleanup_holds_pending_gauge", "holdkeeper_oldest_pending_seconds"):
        assert mended[name] == 0
