"""The three reports, against figures worked out by hand from `keep_books`."""

from dataclasses import astuple
from datetime import date, timedelta
from decimal import Decimal
from itertools import product

import pytest
from support import migrated, sql
from support.books import problems, spend, utc
from support.finance import BUDGETS, FEBRUARY, JANUARY, MARCH, QUARTER, keep_books
from support.releases import frozen_site

from holdkeeper import InvalidInput, Ledger, UnknownTenant
from holdkeeper.db.connection import Database
from holdkeeper.reports.budget_details import daily_spend
from holdkeeper.testing import set_clock

RANGES = (JANUARY, FEBRUARY, MARCH, (None, None), (FEBRUARY[0], None), (None, JANUARY[1]))


def totals(rows):
    return [f"{row.key} {row.spent} {row.charges}" for row in rows]


def lines(entries):
    return [f"{entry.day:%m-%d} {entry.kind} {entry.amount} {entry.balance}" for entry in entries]


def paged(ledger, tenant, *days, **options):
    entries, after = [], None
    while page := ledger.statement(tenant, *days, after=after, **options):
        entries += page
        after = page[-1].cursor
    return entries


def assert_each_day_is_a_part_of(whole, ledger, tenant):
    for day in {entry.day for entry in whole}:
        wanted = [entry for entry in whole if entry.day == day]
        assert paged(ledger, tenant, day, day, limit=2) == wanted
        assert paged(ledger, tenant, day, day, limit=3, newest_first=True) == wanted[::-1]


def assert_totals_give_the_same_days(ledger, url, tenant):
    by_day = {date.fromisoformat(row.key): row.spent for row in ledger.spend(date.min, date.max, "day", tenant)}
    with Database(url, timeout=60) as database:
        for first, last in [(date.min, date.max), *((day, day) for day in by_day)]:
            wanted = {day: spent for day, spent in by_day.items() if spent and first <= day <= last}
            assert daily_spend(database, tenant, first, last) == wanted


def test_spend_by_tenant_dates_a_charge_in_its_tenants_zone_and_a_refund_when_it_is_made(books):
    assert totals(books.spend(*JANUARY)) == [
        "=gone 3 1",
        "acct 25 2",
        "acct:idle 4 1",
        "key:la 2.5 1",
        "key:moved 40 1",
        "org 1 1",
    ]
    assert totals(books.spend(*FEBRUARY)) == ["acct 22 2", "key:moved -5 2", "key:tokyo 7 1"]
    assert books.spend("2025-01-01", "2025-12-31") == []


def test_a_charge_and_its_refund_stay_with_the_team_that_the_key_had_at_the_time(books):
    assert totals(books.spend(*JANUARY, "budget", prefix="team:")) == ["team:a 40 1", "team:b 2.5 1"]
    assert totals(books.spend(*FEBRUARY, "budget", prefix=["team:", "org"])) == [
        "org 2 3",
        "team:a -8 2",
        "team:b 10 1",
    ]
    assert totals(books.spend(*QUARTER, budget="team:a")) == ["key:moved 25 2", "key:tokyo 7 1"]


def test_a_budgets_spend_splits_by_member_metadata_and_day(books):
    assert totals(books.spend(*JANUARY, budget="org")) == ["key:la 2.5 1", "key:moved 40 1", "org 1 1"]
    by_model = books.spend(*QUARTER, "metadata.model", "org")
    assert totals(by_model) == ["large 35 3", "small 9.5 2", "東京 0.25 1", "None 1 1"]
    assert totals(books.spend(*JANUARY, "day", "org")) == ["2026-01-10 40 1", "2026-01-31 3.5 2"]


def test_prefixes_keep_others_figures_out(books):
    assert totals(books.spend(*QUARTER, "metadata.model", prefix="acct")) == ["large 35 2", "small 12 2", "None 4 1"]
    assert [row.category for row in books.credits(*QUARTER, prefix="acct:")] == ["plan"]
    assert books.spend(*QUARTER, prefix="%") == books.spend(*QUARTER, prefix=[]) == []


def test_a_statement_says_where_credit_went(books):
    entries = books.statement("acct")
    assert lines(entries) == [
        "01-01 grant 50 50",
        "01-01 grant 100 150",
        "01-06 charge 20 130",
        "01-15 expiry -18 112",
        "01-16 charge 5 107",
        "01-16 expiry -7 100",
        "02-04 refund -8 108",
        "02-04 expiry -8 100",
        "02-05 charge 30 70",
        "02-06 grant -20 50",
    ]
    assert [(entry.reference, entry.category) for entry in entries[3:8]] == [
        ("trial", "trial"),
        ("long job", None),
        ("trial", "trial"),
        ("ticket-2", None),
        ("trial", "trial"),
    ]
    assert entries[4].hold_id == entries[5].hold_id == books.find("acct", "long job").id
    assert (entries[3].at, entries[4].metadata) == (utc("2026-01-15 09:00"), {"model": "large"})
    assert (entries[-1].reference, entries[-1].category) == ("chargeback", None)


def test_a_statement_has_the_renewals_and_expiries_that_are_due(books):
    entries = books.statement("acct:idle")
    assert lines(entries)[2:] == [
        "02-01 expiry -16 10",
        "02-01 grant 30 40",
        "03-01 expiry -10 30",
        "03-01 expiry -20 10",
        "03-01 grant 30 40",
    ]
    assert (entries[-1].reference, entries[-1].category) == ("holdkeeper:allowance:3", "plan")


def test_an_organisations_balance_counts_the_charges_between_that_belong_to_another_day(books):
    january = ["01-01 grant 1000 1000", "01-10 charge 40 960", "01-31 charge 1 952", "01-31 charge 2.5 949.5"]
    assert lines(books.statement("org", *JANUARY)) == january
    february = books.statement("org", *FEBRUARY)
    assert lines(february) == ["02-01 charge 7 953", "02-02 refund -15 964.5", "02-03 charge 10 954.5"]
    assert (february[1].tenant, february[1].reference, february[1].note) == (
        "key:moved",
        "ticket-1",
        "=slow, and wrong",
    )


def test_a_capped_or_deleted_budget_has_a_statement_with_no_balance(books):
    entries = books.statement("key:la")
    assert lines(entries) == ["01-31 charge 2.5 None", "02-06 grant 50 None", "03-02 adjustment 0.25 None"]
    assert [(entry.reference, entry.note) for entry in entries[1:]] == [("ticket-3", None), ("storage", "No hold")]
    assert lines(books.statement("=gone")) == ["01-12 charge 3 None"]


@pytest.mark.parametrize("tenant", ["org", "acct", "acct:idle", "key:la"])
def test_any_range_in_either_order_and_any_page_size_is_a_part_of_the_whole(books, tenant):
    whole = books.statement(tenant)
    for (first, last), limit in product(RANGES, (1, 3)):
        wanted = [entry for entry in whole if (first or date.min) <= entry.day <= (last or date.max)]
        assert paged(books, tenant, first, last, limit=limit) == wanted
        assert paged(books, tenant, first, last, limit=limit, newest_first=True) == wanted[::-1]


def test_credits_roll_forward_from_month_to_month(books):
    assert [astuple(row) for row in books.credits(*JANUARY)] == [
        ("contract", 0, 1000, 48, 0, 0, 952),
        ("pack", 0, 100, 0, 0, 0, 100),
        ("plan", 0, 30, 4, 0, 0, 26),
        ("trial", 0, 50, 25, 25, 0, 0),
    ]
    assert [astuple(row) for row in books.credits(*FEBRUARY)] == [
        ("contract", 952, 0, Decimal("-2.5"), 0, 0, Decimal("954.5")),
        ("pack", 100, 0, 30, 0, 20, 50),
        ("plan", 26, 30, 0, 16, 0, 40),
        ("trial", 0, 0, -8, 8, 0, 0),
    ]
    assert [astuple(row) for row in books.credits(*MARCH, "acct")] == [("pack", 50, 0, 0, 0, 0, 50)]
    assert books.credits(*MARCH, "org")[0].used == Decimal("0.25")  # which no grant has been charged with yet


def test_debt_counts_as_used_when_a_grant_repays_it(ledger):
    set_clock(ledger, utc("2026-01-10"))
    ledger.set_budget("acct", prepaid=True)
    ledger.grant("acct", 10)
    ledger.adjust("acct", 15)
    set_clock(ledger, utc("2026-02-10"))
    ledger.grant("acct", 20)
    assert [astuple(row) for row in ledger.credits(*JANUARY)] == [(None, 0, 10, 10, 0, 0, 0)]
    assert [astuple(row) for row in ledger.credits(*FEBRUARY)] == [(None, 0, 20, 5, 0, 0, 15)]
    assert [entry.balance for entry in ledger.statement("acct")] == [10, -5, 15]


def test_no_later_change_alters_a_closed_month(ledger, url):
    holds = keep_books(ledger)

    def closed():
        return [
            [ledger.spend(*days, by) for by in ("tenant", "budget", "day", "metadata.model")]
            + [ledger.statement(name, *days) for name in BUDGETS]
            + [ledger.credits(*days)]
            for days in (JANUARY, FEBRUARY)
        ]

    before, cursor = closed(), ledger.statement("acct:idle")[4].cursor
    rest = ledger.statement("acct:idle", after=cursor)
    sql(url, "SELECT holdkeeper.bring_up_to_date(budget, holdkeeper.clock(), false) FROM holdkeeper.budget")
    assert ledger.statement("acct:idle", after=cursor) == rest
    ledger.refund(holds.refunded.id)
    ledger.set_allowance("acct:idle", 5, category="small plan")
    ledger.set_budget("key:tokyo", also=["team:b"])
    for name in ("org", "acct", "acct:idle", "key:tokyo", "key:la"):
        ledger.set_budget(name, timezone="Pacific/Kiritimati")
    assert closed() == before
    for name in BUDGETS:
        assert_totals_give_the_same_days(ledger, url, name)
    assert problems(url) == []


def test_entries_of_one_instant_keep_their_order_over_pages(ledger):
    set_clock(ledger, utc("2026-01-10"))
    ledger.set_budget("acct", prepaid=True)
    ledger.grant("acct", 100, reference="pack")
    first = spend(ledger, 1, "acct")
    ledger.adjust("acct", 2, reference="z")
    ledger.adjust("acct", 3, reference="a")
    ledger.refund(first.id)
    ledger.end_grant("acct", "pack")
    entries = paged(ledger, "acct", limit=2)
    assert [entry.balance for entry in entries] == [100, 99, 97, 94, 95, 0]
    assert paged(ledger, "acct", limit=4, newest_first=True) == entries[::-1]


def test_a_charge_is_on_the_statement_of_each_of_its_eight_budgets(ledger):
    set_clock(ledger, utc("2026-01-10"))
    ledger.set_default("b", cap=None)
    names = [f"b{number}" for number in range(8)]
    spend(ledger, 2, names[0], also=names[1:])
    for name in names:
        assert lines(ledger.statement(name)) == ["01-10 charge 2 None"]
        assert totals(ledger.spend(*JANUARY, budget=name)) == ["b0 2 1"]
    assert ledger.statement("b unused") == []


def test_the_zones_that_are_furthest_apart_lose_no_charge(ledger, url):
    start = utc("2026-01-30")
    set_clock(ledger, start)
    ledger.set_budget("org", prepaid=True)
    for name, zone in {"east": "Pacific/Kiritimati", "west": "Etc/GMT+12"}.items():
        ledger.set_budget(name, cap=None, timezone=zone, also=["org"])
    for hour in range(0, 96, 5):
        set_clock(ledger, start + timedelta(hours=hour))
        ledger.adjust("east", 1)
        ledger.adjust("west", 1)
    whole = ledger.statement("org")
    assert [entry.balance for entry in whole] == list(range(-1, -41, -1))
    assert_each_day_is_a_part_of(whole, ledger, "org")
    for zone in ("Asia/Kathmandu", "Etc/GMT+12", "Pacific/Kiritimati"):
        ledger.set_budget("org", timezone=zone)
        assert_totals_give_the_same_days(ledger, url, "org")


def test_the_books_of_0_1_have_statements_that_lead_to_their_balances(postgres):
    with frozen_site(postgres, "0.1") as site, Ledger(migrated(site.owner), timeout=60) as ledger:
        set_clock(ledger, site.before.now)
        prepaid = [budget for budget in ledger.budgets() if budget.prepaid]
        assert prepaid
        for budget in prepaid:
            whole = ledger.statement(budget.tenant)
            assert whole[-1].balance == budget.balance.cap - budget.balance.spent
            assert_each_day_is_a_part_of(whole, ledger, budget.tenant)
            assert_totals_give_the_same_days(ledger, site.owner, budget.tenant)


def test_a_misspelt_budget_is_an_error_and_not_an_empty_report(books):
    for report in (
        lambda: books.statement("nobody"),
        lambda: books.spend(*QUARTER, budget="nobody"),
        lambda: books.credits(*QUARTER, "nobody"),
    ):
        with pytest.raises(UnknownTenant, match="nobody"):
            report()


@pytest.mark.parametrize(
    ("report", "arguments", "words"),
    [
        ("spend", {"by": "model"}, "by must be"),
        ("spend", {"by": "metadata."}, "by must be"),
        ("spend", {"first": None}, "first must be a date"),
        ("spend", {"last": utc("2026-03-01")}, "last must be a date"),
        ("spend", {"prefix": 3}, "prefix must be text"),
        ("credits", {"first": "2027-01-01"}, "is after the last"),
        ("credits", {"last": "2026-02-30"}, "last must be a date"),
        ("statement", {"tenant": "acct", "first": ""}, "first must be a date"),
        ("statement", {"tenant": "acct", "limit": 0}, "limit must be"),
        ("statement", {"tenant": "acct", "after": "1_1_'"}, "after must be"),
        ("statement", {"tenant": ""}, "tenant"),
    ],
)
def test_bad_arguments_are_named(books, report, arguments, words):
    with pytest.raises(InvalidInput, match=words):
        getattr(books, report)(**{"first": QUARTER[0], "last": QUARTER[1]} | arguments)


def test_a_cursor_that_is_cut_short_or_of_another_budget_gives_no_wrong_balance(books):
    cursor = books.statement("org")[3].cursor
    for tenant, after in [("acct", cursor), *(("org", cursor[:length]) for length in range(len(cursor)))]:
        with pytest.raises(InvalidInput, match="after must be an entry of this statement"):
            books.statement(tenant, after=after)


def test_the_widest_range_of_days_is_the_whole(books):
    assert books.statement("org", date.min, date.max) == books.statement("org")
    assert books.spend(date.min, date.max, budget="org") == books.spend(*QUARTER, budget="org")
