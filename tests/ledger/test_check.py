"""`check` catches each kind of tampering. The mixed load in test_races.py runs it under traffic."""

from datetime import date

import pytest
from support import sql
from support.books import expire, problems, spend, wait_for_lock_waiters

from holdkeeper import Unavailable
from holdkeeper.db.connection import Database
from holdkeeper.reports import finance

UNGUARDED = "ALTER TABLE holdkeeper.audit DISABLE TRIGGER USER;"


@pytest.fixture
def books(ledger, url):
    ledger.set_budget("wallet", prepaid=True, also=["acme"])
    ledger.grant("wallet", 50, reference="r")
    ledger.adjust("wallet", 1, reference="r")
    ledger.refund(spend(ledger, 7, "wallet", reference="done").id, 2, reference="r")
    expire(ledger, ledger.reserve("wallet", 3, ttl=60, reference="dead"))
    ledger.reserve("wallet", 10, ttl=None, reference="open")
    assert problems(url) == []


@pytest.mark.parametrize(
    ("tampering", "found"),
    [
        ("UPDATE holdkeeper.budget SET held = 9", "'acme' has held 9, but its holds add up to 10."),
        ("UPDATE holdkeeper.budget SET spent = 0", "'acme' has spent 0 this period, but its charges add up to 6."),
        ("UPDATE holdkeeper.budget SET cap = 60", "'wallet' has cap 60, but its audit records add up to 50."),
        ("UPDATE holdkeeper.budget SET cap = NULL", "'acme' has cap Infinity, but its audit records add up to 100."),
        ("DELETE FROM holdkeeper.budget", "'acme' has other settings"),
        ("UPDATE cost_ledger SET spent_usd = 6.000000000001", "has spent 6.000000000001, but its holds add up to 6."),
        ("DELETE FROM cost_ledger", "has spent 0, but its audit records add up to 6."),
        ("UPDATE cost_ledger SET period = period - 40", "but its audit records add up to 6."),
        ("UPDATE holdkeeper.budget SET quarter = quarter - interval '1 day'", "in the 15 minutes from"),
        ("INSERT INTO holdkeeper.quarter_total VALUES ('acme', '2020-01-01Z', 1)", "has spent 1 in the 15 minutes"),
        ("INSERT INTO holdkeeper.quarter_total VALUES ('acme', '2020-01-01Z', 0, 1)", "spent -1 as recorded in the"),
        ("UPDATE holdkeeper.budget SET quarter_spent = 0", "'acme' has spent 0 in the 15 minutes from"),
        ("UPDATE holdkeeper.charge SET at = at - interval '1 month' WHERE amount = 7", "has lost a charge of 7 at"),
        ("UPDATE holdkeeper.charge SET at = at + interval '1 us' WHERE amount = 1", "an unrecorded charge of 1 at"),
        ("UPDATE holdkeeper.charge SET day = day - 31 WHERE amount = -2", "has lost a charge of -2 at"),
        ("UPDATE holdkeeper.charge SET hold_id = NULL WHERE amount = 7", "has lost a charge of 7 at"),
        ("DELETE FROM holdkeeper.receipt WHERE op = 'grant'", "'wallet' has lost the receipt for the grant at"),
        ("DELETE FROM holdkeeper.receipt WHERE op = 'adjust'", "has lost the receipt for the adjustment at"),
        ("DELETE FROM holdkeeper.receipt WHERE op = 'refund'", "has lost the receipt for the refund at"),
        ("UPDATE holdkeeper.receipt SET amount = 5 WHERE op = 'grant'", "has an unrecorded receipt for the grant"),
        ("UPDATE holdkeeper.budget SET also = '{}'", "'wallet' has other settings than its audit records"),
        ("UPDATE holdkeeper.budget SET timezone = 'Asia/Tokyo'", "'acme' has other settings than its audit records"),
        ("DELETE FROM cost_ledger_hold WHERE state = 'expired'", "'wallet' has lost hold"),
        ("UPDATE cost_ledger_hold SET state = 'refunded' WHERE state = 'expired'", "records leave it expired at 0."),
        ("DELETE FROM holdkeeper.charge WHERE kind = 'refund'", "has spent 6, but its charges add up to 8."),
        ("UPDATE cost_ledger_hold SET state = 'held' WHERE state = 'expired'", "held 10, but its holds add up to 13."),
        ("UPDATE cost_ledger_hold SET charged = 2 WHERE charged = 7", "has spent 6, but its holds add up to 1."),
        ("UPDATE cost_ledger_hold SET also = '{}'", "'acme' has held 10, but its holds add up to 0."),
        ("DELETE FROM cost_ledger_hold WHERE state = 'reconciled'", "has spent 6, but its holds add up to 1."),
        (
            "DELETE FROM cost_ledger_hold WHERE state = 'held'; UPDATE holdkeeper.budget SET held = 0",
            "has held 0, but its audit records add up to 10.",
        ),
        (UNGUARDED + """UPDATE holdkeeper.audit SET extra = extra || '{"amount_usd": "x"}' WHERE seq = 3""", "seq 3"),
        (UNGUARDED + "DELETE FROM holdkeeper.audit WHERE seq = 4", "seq 4"),
        (UNGUARDED + "DELETE FROM holdkeeper.audit WHERE seq > 9", "seq 10"),
    ],
)
def test_tampering_is_caught(books, url, tampering, found):
    sql(url, tampering)
    assert found in " ".join(problems(url))


@pytest.mark.parametrize(
    ("tampering", "found"),
    [
        ("UPDATE holdkeeper.budget SET mode = 'observe'", "'user:1' has other settings"),
        ("UPDATE holdkeeper.budget SET other_caps = jsonb_set(other_caps, '{0,cap}', '99')", "has cap 99"),
        ("UPDATE holdkeeper.budget SET other_caps = jsonb_set(other_caps, '{0,spent}', '-1')", "has spent 1 this"),
        ("UPDATE holdkeeper.budget SET other_caps = NULL", "'user:1' has other caps"),
        ("""UPDATE holdkeeper.budget SET own = '{"caps": {"day": "99"}}'""", "'user:1' has other settings"),
        ("""UPDATE holdkeeper.budget_default SET settings = '{"caps": {"day": "99"}}'""", "has another default"),
        ("DELETE FROM holdkeeper.budget_default", "has another default"),
        ("UPDATE holdkeeper.granted SET amount = 30", "an unrecorded grant of 30"),
    ],
)
def test_tampering_with_limits_is_caught(ledger, url, tampering, found):
    ledger.set_default("user:", caps={"day": 5, "month": 50})
    spend(ledger, 2, "user:1")
    ledger.grant("user:1", 3)
    assert problems(url) == []
    sql(url, tampering)
    assert found in " ".join(problems(url))


def test_a_record_that_was_dropped_before_its_seal_is_missed(ledger, url):
    ledger.reserve("acme", 10, ttl=None)
    sql(url, "DELETE FROM holdkeeper.audit_pending WHERE kind = 'hold_reserved'")
    assert problems(url) == ["Budget 'acme' has held 10, but its audit records add up to 0."]


def test_on_a_gateways_database_only_the_chain_is_checked(gateway_url):
    assert problems(gateway_url) == []


@pytest.mark.parametrize("report", ["check", "spend"])
def test_a_long_report_that_loses_its_connection_says_so_at_once(ledger, url, connect, background, report):
    connect().execute("LOCK holdkeeper.charge")
    with Database(url) as database:
        rows = finance.spend(date.min, date.max).stream(database)
        reports = {"check": lambda: problems(url), "spend": lambda: list(rows)}
        running = background.submit(reports[report])
        wait_for_lock_waiters(url)
        sql(url, "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE wait_event_type = 'Lock'")
        assert isinstance(running.exception(30), Unavailable)
