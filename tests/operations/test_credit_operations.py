"""Credit on a standby, under the granted roles, and with the real daemon."""

from support import Daemon, Standby, migrated, sql
from support.books import problems, spend
from support.credit import DAY, MICROSECOND, START, day, parts
from support.limits import events
from support.roles import Site

from holdkeeper import Ledger
from holdkeeper.testing import set_clock


def test_a_read_only_standby_is_right_a_microsecond_after(own_postgres):
    url = migrated(own_postgres.url)
    sql(url, "ALTER ROLE CURRENT_USER SET synchronous_commit = remote_apply")
    with Standby(own_postgres) as standby, Ledger(url) as ledger, Ledger(standby.url) as reader:
        set_clock(ledger, START)
        ledger.set_budget("acct", prepaid=True)
        ledger.grant("acct", 50, reference="trial", expires=7 * DAY)
        ledger.set_allowance("acct", 100, every="week", rollover=30)
        spend(ledger, 5, "acct")
        ledger.reserve("acct", 40, ttl=None)
        for at, available in ((day(7) - MICROSECOND, 105), (day(7) + MICROSECOND, 130)):
            set_clock(ledger, at)
            assert reader.balance("acct").available == reader.budgets()[0].balance.available == available
        assert parts(reader) == {"trial": (5, 5, 0, 40), "allowance:2": (0, 70, 0, 30), "allowance:3": (0, 0, 0, 100)}
        assert sql(standby.url, "SELECT pg_is_in_recovery()") == [(True,)]


def test_the_daemon_makes_the_events_of_idle_accounts_under_granted_roles(postgres):
    accounts = [f"acct:{number}" for number in range(30)]
    with Site(postgres).grant() as site, Ledger(site.owner) as owner, Ledger(site.app) as ledger:
        set_clock(owner, START)
        ledger.set_default("acct:", prepaid=True, warn_below=30)
        for tenant in accounts:
            ledger.grant(tenant, 50, reference="trial", expires=14 * DAY)
        ledger.set_allowance("acct:0", 1, every="day", rollover=2)
        insert = "INSERT INTO cost_ledger_hold (tenant_id, estimated_usd, expires_at) VALUES ('acct:0', 20, %s)"
        sql(site.owner, insert, day(13))  # with no lease, so that the first tick expires it
        set_clock(owner, day(14))
        assert parts(ledger, "acct:0")["trial"] == (0, 41, 0, 9)  # the hold keeps 11 from the allowance
        with Daemon(site.daemon) as daemon:
            assert daemon.wait_for("credit_caught_up")["budgets"] == len(accounts) - 1
        assert parts(ledger, "acct:0")["trial"] == (0, 50, 0, 0)
        assert sorted(events(site.app)) == sorted(("credit.low", tenant) for tenant in accounts)
        assert ledger.end_grant("acct:0", ledger.grants("acct:0")[-1].reference).available == 2
        assert problems(site.app) == []


def test_row_level_security_on_holds_changes_no_figure_of_credit(postgres):
    with Site(postgres).grant() as site, Ledger(site.owner) as owner, Ledger(site.app) as ledger:
        sql(site.owner, "ALTER TABLE holdkeeper.hold ENABLE ROW LEVEL SECURITY")
        set_clock(owner, START)
        ledger.set_budget("acct", prepaid=True)
        ledger.grant("acct", 50, reference="trial", expires=DAY)
        ledger.reserve("acct", 40, ttl=None)
        set_clock(owner, day(1))
        assert sql(site.app, "SELECT FROM holdkeeper.hold") == []
        assert (ledger.budgets()[0].balance.available, parts(ledger)) == (0, {"trial": (0, 10, 0, 40)})
