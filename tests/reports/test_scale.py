"""What a report reads does not grow with other charges. Work is counted in rows, never in time."""

from datetime import date, timedelta

import psycopg
import pytest
from support import sql
from support.books import utc
from support.credit import START
from support.finance import JANUARY, load_charges, rows_read

from holdkeeper import Ledger
from holdkeeper.db.connection import Database
from holdkeeper.reports.finance import whole_statement
from holdkeeper.testing import set_clock

SIZES = (3000, 30_000)
MIDDLE = date(2026, 1, 15)
PAGE = 20


@pytest.fixture(scope="module")
def urls(postgres, fresh_template):
    urls = [postgres.create_database(fresh_template) for _ in SIZES]
    for url, size in zip(urls, SIZES, strict=True):
        with Ledger(url, timeout=120) as ledger:
            load_charges(ledger, url, size, keys=20)
    yield urls
    for url in urls:
        postgres.drop_database(url)


def counts(urls, report):
    for url in urls:
        with Ledger(url) as ledger, psycopg.connect(url, autocommit=True) as connection:
            result, count = rows_read(ledger, connection, report)
        assert result
        yield count


@pytest.mark.parametrize("is_analyzed", [False, True])
def test_a_page_of_a_statement_reads_as_much_beside_ten_times_the_charges(urls, is_analyzed):
    for url in urls if is_analyzed else ():
        sql(url, "ANALYZE")
    for tenant, days in [("small", ()), ("org", ()), ("team:3", ()), ("key:3", ()), ("team:3", (MIDDLE, JANUARY[1]))]:
        for newest_first in (False, True):

            def two_pages(calls, tenant=tenant, days=days, newest_first=newest_first):
                first = calls.statement(tenant, *days, limit=PAGE, newest_first=newest_first)
                return calls.statement(tenant, *days, limit=PAGE, newest_first=newest_first, after=first[-1])

            few, many = counts(urls, two_pages)
            assert many < 1.3 * few < 60 * PAGE, (tenant, days, newest_first)


@pytest.mark.parametrize("newest_first", [False, True])
def test_the_balance_of_an_earlier_day_needs_no_later_charge(urls, newest_first):
    def page(calls):
        entries = calls.statement("org", MIDDLE, MIDDLE, limit=PAGE, newest_first=newest_first)
        opening = entries[0].balance + (0 if newest_first else entries[0].amount)
        assert opening in [1_000_000 - size / 30 / 4 * (15 if newest_first else 14) for size in SIZES]
        return entries

    few, many = counts(urls, page)
    assert many < 1.3 * few


def test_spend_reads_only_its_days_and_its_budget(urls):
    for by, rows_for_each in [("tenant", 2), ("budget", 2), ("metadata.model", 4)]:
        [count] = counts(urls[1:], lambda calls, by=by: calls.spend(MIDDLE, MIDDLE, by))
        assert count < 1.1 * rows_for_each * SIZES[1] / 30
        few, many = counts(urls, lambda calls, by=by: calls.spend(*JANUARY, by, "small"))
        assert many < 1.1 * few
    [count] = counts(urls[1:], lambda calls: calls.spend(MIDDLE, MIDDLE, budget="team:3"))
    assert count < 1.2 * 2 * SIZES[1] / 30 / 10


@pytest.mark.parametrize("newest_first", [False, True])
def test_a_whole_statement_carries_its_balance_over_its_pages(urls, newest_first):
    with Database(urls[0], timeout=60) as database:
        balances = [entry.balance for entry in whole_statement(database, "org", newest_first=newest_first)]
    assert balances == sorted((1_000_000 - number / 4 for number in range(SIZES[0] + 1)), reverse=not newest_first)


def test_a_page_reads_as_much_after_ten_times_the_grants(ledger, url):
    set_clock(ledger, START)
    ledger.set_budget("acct", prepaid=True)
    ledger.set_allowance("acct", 5, every="day")
    read = []
    for days in (100, 1000):
        set_clock(ledger, START + timedelta(days=days))
        ledger.adjust("acct", 1)
        read += counts([url], lambda calls: [calls.statement("acct", limit=PAGE, newest_first=way) for way in (0, 1)])
    assert read[1] < 1.3 * read[0]


def test_a_member_in_another_zone_does_not_make_a_capped_budgets_page_read_the_day_before(ledger, url):
    load_charges(ledger, url, SIZES[0], keys=4)
    ledger.set_budget("early", cap=None, timezone="Pacific/Kiritimati", also=["team:3"])
    set_clock(ledger, utc("2026-01-14 10:00"))  # midnight there
    read = []
    for _ in range(2):
        read += counts([url], lambda calls: calls.statement("team:3", MIDDLE, limit=5))
        ledger.adjust("early", 1)
    assert read[1] < read[0] + 20
