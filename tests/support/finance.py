"""Books for tests of the reports, with all that makes figures hard to get right."""

from datetime import date, timedelta
from types import SimpleNamespace

from holdkeeper.testing import set_clock
from support.books import spend, utc
from support.databases import sql

JANUARY = date(2026, 1, 1), date(2026, 1, 31)
FEBRUARY = date(2026, 2, 1), date(2026, 2, 28)
MARCH = date(2026, 3, 1), date(2026, 3, 31)
QUARTER = JANUARY[0], MARCH[1]
NOW = utc("2026-03-20 12:00")
BUDGETS = ("org", "team:a", "team:b", "key:moved", "key:tokyo", "key:la", "acct", "acct:idle", "=gone")


def keep_books(ledger):
    """Fills a ledger, and leaves its clock stopped at NOW. Returns the holds `refunded` and `kept`.

    org              prepaid, with 1,000. It spends 1 itself, and the rest through its members.
      team:a         key:tokyo (Asia/Tokyo), and key:moved in January
      team:b         key:la (America/Los_Angeles), and key:moved from February
    acct             prepaid: a trial that expires with a hold open, a pack, a refund and a negative grant
    acct:idle        an allowance, whose renewals and expiries of February and March are due and not stored
    =gone            a deleted budget, whose name looks like a formula
    """
    set_clock(ledger, utc("2026-01-01 09:00"))
    for name in ("org", "acct", "acct:idle"):
        ledger.set_budget(name, prepaid=True)
    for name in ("team:a", "team:b"):
        ledger.set_budget(name, cap=500, also=["org"])
    ledger.set_budget("key:moved", cap=200, also=["team:a"])
    ledger.set_budget("key:tokyo", cap=200, also=["team:a"], timezone="Asia/Tokyo")
    ledger.set_budget("key:la", cap=200, also=["team:b"], timezone="America/Los_Angeles")
    ledger.set_budget("=gone", cap=10)
    ledger.grant("org", 1000, reference="contract", category="contract")
    ledger.grant("acct", 50, reference="trial", expires=timedelta(days=14), category="trial")
    ledger.grant("acct", 100, reference="payment-1", category="pack")
    ledger.set_allowance("acct:idle", 30, rollover=10, category="plan")

    def charge(at, tenant, amount, **metadata):
        set_clock(ledger, utc(at))
        return spend(ledger, amount, tenant, reference=f"job {at}", metadata=metadata or None)

    charge("2026-01-05 10:00", "acct:idle", 4)
    trial_spend = charge("2026-01-06 10:00", "acct", 20, model="small")
    refunded = charge("2026-01-10 10:00", "key:moved", 40, model="large")
    charge("2026-01-12 10:00", "=gone", 3)
    ledger.delete_budget("=gone")

    set_clock(ledger, utc("2026-01-14 10:00"))
    kept = ledger.reserve("acct", 12, ttl=None, reference="long job", metadata={"model": "large"})
    set_clock(ledger, utc("2026-01-16 10:00"))
    kept = ledger.settle(kept.id, 5)

    charge("2026-01-31 20:00", "key:tokyo", 7, model="small")  # on 1 February there
    charge("2026-01-31 22:00", "org", 1)
    charge("2026-02-01 03:00", "key:la", "2.5", model="small")  # on 31 January there

    set_clock(ledger, utc("2026-02-02 10:00"))
    ledger.set_budget("key:moved", also=["team:b"])
    ledger.refund(refunded.id, 15, reference="ticket-1", note="=slow, and wrong")
    charge("2026-02-03 10:00", "key:moved", 10, model="large")
    set_clock(ledger, utc("2026-02-04 10:00"))
    ledger.refund(trial_spend.id, 8, reference="ticket-2")
    charge("2026-02-05 10:00", "acct", 30, model="large")
    set_clock(ledger, utc("2026-02-06 10:00"))
    ledger.grant("acct", -20, reference="chargeback")
    ledger.grant("key:la", 50, reference="ticket-3")

    set_clock(ledger, utc("2026-03-02 10:00"))
    ledger.adjust("key:la", "0.25", reference="storage", note="No hold", metadata={"model": "東京"})
    set_clock(ledger, NOW)
    return SimpleNamespace(refunded=refunded, kept=kept)


# Each charge has its hold, and the totals follow. There are no audit records, so `check` would fail.
_BULK = """
    SET session_replication_role = replica;
    CREATE TEMPORARY TABLE made AS
    SELECT *, lpad(to_hex(row_number() OVER (ORDER BY at)), 32, '0')::uuid AS id FROM (
        SELECT '2026-01-01Z'::timestamptz + interval '720 hours' * n / {count} AS at, 'key:' || n % {keys} AS tenant,
               ARRAY['team:' || n % {keys} % 10, 'org'] AS also, n
        FROM generate_series(0, {count} - 1) n
        UNION ALL
        SELECT '2026-01-01Z'::timestamptz + interval '2 hours' * n, 'small', '{{}}', n FROM generate_series(0, 299) n
    ) every;
    INSERT INTO holdkeeper.hold (id, tenant_id, also, idempotency_key, estimated_usd, first_amount, charged, state,
                                 created_at, metadata)
    SELECT id, tenant, also, id, 1, 1, 0.25, 'reconciled', at, jsonb_build_object('model', 'm' || n % 3) FROM made;
    INSERT INTO holdkeeper.charge (at, day, tenant_id, also, amount, kind, hold_id, reference)
    SELECT at, at AT TIME ZONE 'UTC', tenant, also, 0.25, 'settle', id, id FROM made;
    INSERT INTO holdkeeper.quarter_total (tenant_id, starts_at, spent)
    SELECT name, holdkeeper.quarter_of(at), 0.25 * count(*) FROM made, unnest(tenant || also) name GROUP BY 1, 2;
    INSERT INTO holdkeeper.daily_total (tenant_id, period, spent_usd)
    SELECT tenant_id, (starts_at AT TIME ZONE 'UTC')::date, sum(spent) FROM holdkeeper.quarter_total GROUP BY 1, 2;
    INSERT INTO holdkeeper.budget (tenant_id, follows)
    SELECT DISTINCT tenant_id, substring(tenant_id FROM '.*:') FROM holdkeeper.daily_total ON CONFLICT DO NOTHING;
    UPDATE holdkeeper.budget SET current_until = '-infinity'"""

ROWS_READ = """SELECT sum(pg_stat_get_xact_tuples_returned(oid) + pg_stat_get_xact_tuples_fetched(oid))::bigint
               FROM pg_class WHERE relnamespace = 'holdkeeper'::regnamespace"""


def load_charges(ledger, url, count, keys=100):
    """Fills 1 to 30 January with charges of 0.25, by bulk SQL. The budgets `org` and `small` are prepaid.

    `count` of them are of key:N, and count against team:0 to team:9 and `org`. Another 300 are of `small`.
    """
    # A vacuum lowers the rows that a report reads, and could come between two counts that are compared.
    for (table,) in sql(url, "SELECT tablename FROM pg_tables WHERE schemaname = 'holdkeeper'"):
        sql(url, f"ALTER TABLE holdkeeper.{table} SET (autovacuum_enabled = off)")
    set_clock(ledger, utc("2025-12-31"))
    for name in ("org", "small"):
        ledger.set_budget(name, prepaid=True)
        ledger.grant(name, 1_000_000)
    ledger.set_default("key:", cap=None)
    ledger.set_default("team:", cap=None)
    sql(url, _BULK.format(count=count, keys=keys))
    set_clock(ledger, utc("2026-01-31 12:00"))
    sql(url, "SELECT holdkeeper.bring_up_to_date(budget, holdkeeper.clock(), false) FROM holdkeeper.budget")


def rows_read(ledger, connection, report):
    """What `report(calls)` returns, and how many rows and index entries it read."""
    with connection.transaction():
        [(before,)] = connection.execute(ROWS_READ)
        result = report(ledger.using(connection))
        [(after,)] = connection.execute(ROWS_READ)
    return result, after - before
