"""Books for tests of the reports, with all that makes figures hard to get right."""

from datetime import date, timedelta
from types import SimpleNamespace

from holdkeeper.testing import set_clock
from support.books import spend, utc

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
