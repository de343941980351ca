from datetime import UTC, datetime, timedelta

from support import Daemon, sql, wait_until
from support.daemons import backends
from support.holds import in_state, seed
from support.roles import Site

from holdkeeper import Ledger
from holdkeeper.testing import set_clock

START = datetime(2026, 5, 15, 9, 30, tzinfo=UTC)


def test_idle_followers_are_deleted_in_batches_and_at_most_once_a_minute(postgres):
    with Site(postgres).grant() as site, Ledger(site.owner) as ledger:
        set_clock(ledger, START)
        ledger.set_default("run:", cap=2, period="lifetime", delete_after="7d")
        use = "SELECT holdkeeper.release((holdkeeper.reserve('run:' || n, 1, '60 s', 'r')).hold_id)"
        sql(site.owner, f"{use} FROM generate_series(1, 520) n")
        set_clock(ledger, START + timedelta(days=1))
        ledger.set_default("job:", cap=2, period="lifetime", delete_after="7d")
        ledger.adjust("job:1", 1, reference="a")
        set_clock(ledger, START + timedelta(days=8, seconds=-20))
        with Daemon(site.daemon) as daemon:
            assert daemon.wait_for("idle_budgets_deleted")["budgets"] == 520
            set_clock(ledger, START + timedelta(days=8, seconds=20))
            daemon.wait_for("expiry_tick_complete", len(daemon.events("expiry_tick_complete")) + 2)
            assert [budget.tenant for budget in ledger.budgets()] == ["job:1"]
            set_clock(ledger, START + timedelta(days=8, seconds=40))
            assert daemon.wait_for("idle_budgets_deleted", 2)["budgets"] == 1
        assert ledger.budgets() == []


def test_a_slow_deletion_delays_neither_ticks_nor_shutdown(url):
    with Ledger(url) as ledger:
        ledger.set_default("run:", cap=1, delete_after=60)
    sql(
        url,
        """CREATE OR REPLACE FUNCTION holdkeeper.delete_idle_budgets() RETURNS integer
           LANGUAGE sql AS 'SELECT 500 FROM pg_sleep(8)'""",
    )
    with Daemon(url) as daemon:
        wait_until(lambda: backends(url, "wait_event = 'PgSleep' AND query LIKE '%delete_idle_budgets%'"))
        lapsed = seed(url)
        wait_until(lambda: in_state(url, "expired") == lapsed)
        daemon.stop()
