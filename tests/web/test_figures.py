"""The page, the commands and the views give the same figures, on books that make that hard."""

import csv
from dataclasses import astuple
from decimal import Decimal
from urllib.parse import urlencode

import pytest
from support import holdkeeper, holdkeeper_json, sql
from support.browsing import follow
from support.finance import BUDGETS, FEBRUARY, JANUARY, keep_books


@pytest.fixture(autouse=True)
def books(ledger):
    keep_books(ledger)


def cells(page, table):
    """For each row, its heading's first name, and its figures by their columns."""
    found = (
        page.get_by_role("table", name=table)
        .locator("tbody tr")
        .evaluate_all("""rows => rows.map(row => [
        row.querySelector('th bdi')?.textContent,
        [...row.querySelectorAll('.number')].map(cell => [cell.dataset.label, cell.textContent.replace(',', '')])])""")
    )
    return [(name, {label: Decimal(text) for label, text in figures}) for name, figures in found]


def visit(page, ui, path, tenant, days=("", ""), **more):
    page.goto(f"{ui.address}{path}?{urlencode({'tenant': tenant, 'from': days[0], 'to': days[1]} | more)}")


def test_balances_and_grants_are_the_views(page, ui, url):
    shown = {name: tuple(figures.values()) for name, figures in cells(page, "Budgets")}
    budgets = sql(url, "SELECT tenant, spent, held, available, cap FROM holdkeeper.budgets")
    assert shown == {tenant: tuple(figures) for tenant, *figures in budgets}

    query = "SELECT amount, used, expired, taken_back, remaining FROM holdkeeper.grants WHERE tenant = %s"
    for tenant in ("org", "acct", "acct:idle"):
        visit(page, ui, "budget", tenant)
        *grants, total = [tuple(figures.values()) for _, figures in cells(page, "Grants")]
        assert sorted(grants) == sorted(sql(url, query, tenant))
        assert total == tuple(map(sum, zip(*grants, strict=True)))


@pytest.mark.parametrize("days", [JANUARY, FEBRUARY], ids=["January", "February"])
def test_spend_is_the_commands_and_each_day_adds_up_to_its_statement(page, ui, url, days):
    def command(by):
        found = holdkeeper_json(url, "spend", "--budget", "org", "--by", by, "--from", days[0], "--to", days[1])
        return {key: (Decimal(spent), charges) for key, spent, charges in map(dict.values, found)}

    for by, unnamed in [("tenant", "org"), ("metadata.model", None)]:
        visit(page, ui, "spend", "org", days, by=by)
        shown = {name or unnamed: tuple(figures.values()) for name, figures in cells(page, "Spend by")}
        assert shown == command(by) and len(shown) > 1

    bars = dict(title.split(": ") for title in page.locator(".chart title").all_text_contents())
    assert {day: Decimal(spent) for day, spent in bars.items()} == {
        day: spent for day, (spent, _) in command("day").items()
    }
    for day, spent in bars.items():
        visit(page, ui, "statement", "org", (day, day))
        assert sum(figures.get("Cost", 0) for _, figures in cells(page, "Statement")) == Decimal(spent)


def test_where_the_credit_went_is_the_ledgers_report(page, ui, ledger):
    for tenant, days in [("acct", JANUARY), ("acct", FEBRUARY), ("acct:idle", FEBRUARY)]:
        visit(page, ui, "statement", tenant, days)
        shown = [(category, *figures.values()) for category, figures in cells(page, "Where the credit went")]
        assert shown and shown == [astuple(row) for row in ledger.credits(*days, tenant)]


def test_every_statement_is_the_ledgers_and_its_download_is_the_commands_file(page, ui, ledger, url, tmp_path):
    for tenant in BUDGETS:
        visit(page, ui, "statement", tenant)
        entries = ledger.statement(tenant, newest_first=True)
        assert entries and [tuple(figures.values()) for _, figures in cells(page, "Statement")] == [
            (entry.amount,) if entry.balance is None else (entry.amount, entry.balance) for entry in entries
        ]

    visit(page, ui, "spend", "org", FEBRUARY)
    follow(page, "Statement")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download CSV").click()
    assert download.value.suggested_filename == "statement org 2026-02-01 2026-02-28.csv"
    holdkeeper(url, "statement", "org", "--from", FEBRUARY[0], "--to", FEBRUARY[1], "--output", tmp_path / "org.csv")
    assert download.value.path().read_bytes() == (tmp_path / "org.csv").read_bytes()
    lines = csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines())
    assert [line["note"] for line in lines if line["kind"] == "refund"] == ["'=slow, and wrong"]
