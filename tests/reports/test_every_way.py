"""Python in each of its forms, the commands and the views give the same figures, on a standby too."""

import asyncio
import csv
import io
import json
from dataclasses import asdict

import psycopg
import pytest
from support import Standby, holdkeeper, holdkeeper_json, migrated, sql, wait_until
from support.finance import BUDGETS, FEBRUARY, JANUARY, MARCH, QUARTER, keep_books
from support.pages import ROOT
from support.roles import Site

from holdkeeper import AsyncLedger, Ledger
from holdkeeper.values import json_default

KEYS = {
    "tenant": "tenant_id",
    "day": "day::text",
    "budget": "unnest(tenant_id || also)",
    "metadata.model": "metadata ->> 'model'",
}
# These may gain columns, and never lose or change one.
PUBLIC_VIEWS = {
    "charges": "at timestamptz, day date, tenant_id text, also _text, amount numeric, kind text, hold_id uuid, "
    "reference text, metadata jsonb",
    "budgets": "tenant text, label text, mode text, prepaid bool, timezone text, also _text, follows text, "
    "period text, cap numeric, spent numeric, held numeric, available numeric, period_start timestamptz, "
    "resets_at timestamptz",
    "grants": "tenant text, number int4, reference text, category text, priority int4, granted_at timestamptz, "
    "expires_at timestamptz, amount numeric, used numeric, expired numeric, taken_back numeric, remaining numeric",
    "refusals": "tenant text, day date, refused int8, observed int8",
    "events": "seq int8, id uuid, at timestamptz, type text, tenant text, data jsonb, delivery text, attempts int4, "
    "last_attempt_at timestamptz, next_attempt_at timestamptz, last_error text",
}


def every_report(calls):
    return [
        calls.spend(*QUARTER, "metadata.model", "org"),
        calls.spend(*QUARTER, "budget"),
        calls.credits(*FEBRUARY),
        *(calls.statement(name, *FEBRUARY) for name in BUDGETS),
    ]


def test_async_and_transactions_agree_with_the_ledger(books, books_url):
    async def awaited():
        async with AsyncLedger(books_url) as ledger, await psycopg.AsyncConnection.connect(books_url) as connection:
            return [[await call for call in every_report(calls)] for calls in (ledger, ledger.using(connection))]

    with psycopg.connect(books_url, options="-c TimeZone=Pacific/Chatham -c DateStyle=German") as connection:
        connection.read_only = True
        assert [*asyncio.run(awaited()), every_report(books.using(connection))] == [every_report(books)] * 3


def test_a_standby_and_a_granted_role_give_the_same_figures(books, own_postgres):
    with Site(own_postgres).grant() as site, Standby(own_postgres) as standby:
        with Ledger(site.owner, timeout=60) as ledger:
            keep_books(ledger)
            wanted = every_report(ledger)
        [(written,)] = sql(site.admin, "SELECT pg_current_wal_flush_lsn()::text")
        wait_until(lambda: sql(standby.url, "SELECT pg_last_wal_replay_lsn() >= %s::pg_lsn", written) == [(True,)])
        url = site.app.replace(f":{own_postgres.port}/", f":{standby.port}/")
        with Ledger(url, timeout=60) as reader:
            assert every_report(reader) == wanted
        assert holdkeeper_json(url, "credits", "--from", FEBRUARY[0], "--to", FEBRUARY[1]) == as_json(wanted[2])
        assert all(sql(url, f"SELECT count(v) FROM holdkeeper.{view} v") for view in PUBLIC_VIEWS)


def as_json(rows):
    fields = [{name: value for name, value in asdict(row).items() if name != "cursor"} for row in rows]
    return json.loads(json.dumps(fields, default=json_default))


def as_cell(value):
    return json.dumps(value, ensure_ascii=False) if value and isinstance(value, dict) else str(value or "")


@pytest.mark.parametrize(
    ("command", "report"),
    [
        (
            ["spend", "--by", "budget", "--prefix", "team:"],
            lambda books: books.spend(*QUARTER, "budget", prefix="team:"),
        ),
        (
            ["spend", "--by", "metadata.model", "--budget", "org "],
            lambda books: books.spend(*QUARTER, "metadata.model", "org"),
        ),
        (["statement", "org"], lambda books: books.statement("org")),
        (["statement", "acct", "--newest-first"], lambda books: books.statement("acct")[::-1]),
        (["credits", "--tenant", "acct"], lambda books: books.credits(*QUARTER, "acct")),
    ],
)
def test_each_command_agrees_with_python_as_json_and_csv(books, books_url, command, report):
    command = [*command, "--from", QUARTER[0], "--to", QUARTER[1]]
    wanted = as_json(report(books))
    assert holdkeeper_json(books_url, *command) == wanted
    rows = csv.DictReader(io.StringIO(holdkeeper(books_url, *command, "--csv").stdout))
    assert [{name: cell.removeprefix("'") for name, cell in row.items()} for row in rows] == [
        {name: as_cell(value) for name, value in row.items()} for row in wanted
    ]


@pytest.mark.parametrize("days", [JANUARY, FEBRUARY, MARCH])
def test_spend_and_statements_agree_with_the_view_of_charges(books, books_url, days):
    for budget in (None, *BUDGETS):
        for by, key in KEYS.items():
            query = f"""SELECT key, sum(amount), count(*) FROM (
                            SELECT {key} AS key, amount FROM holdkeeper.charges WHERE day BETWEEN %s AND %s
                            AND coalesce(%s = ANY (tenant_id || also), true)) chosen GROUP BY key"""
            rows = books.spend(*days, by, budget)
            assert {(row.key, row.spent, row.charges) for row in rows} == set(sql(books_url, query, *days, budget))
        if budget:
            costs = [entry.amount for entry in books.statement(budget, *days) if entry.kind not in ("grant", "expiry")]
            assert (sum(costs), len(costs)) == (sum(row.spent for row in rows), sum(row.charges for row in rows))


def test_credits_and_balances_agree_with_the_views_of_grants_and_budgets(books, books_url):
    query = """SELECT category, sum(amount), sum(used), sum(expired), sum(taken_back), sum(remaining)
               FROM holdkeeper.grants GROUP BY 1 ORDER BY 1"""
    assert sql(books_url, query) == [
        (row.category, row.granted, row.used, row.expired, row.taken_back, row.closing)
        for row in books.credits(*QUARTER)
    ]
    prepaid = sql(books_url, "SELECT tenant, cap - spent FROM holdkeeper.budgets WHERE prepaid")
    assert len(prepaid) == 3
    for tenant, balance in prepaid:
        assert books.statement(tenant)[-1].balance == balance
        assert sum(row.closing for row in books.credits(*MARCH, tenant)) == balance


@pytest.mark.parametrize("view", PUBLIC_VIEWS)
def test_a_public_view_has_its_columns_and_the_manual_names_them(books_url, view):
    query = "SELECT column_name, udt_name FROM information_schema.columns WHERE (table_schema, table_name) = (%s, %s)"
    wanted = {tuple(column.split()) for column in PUBLIC_VIEWS[view].split(", ")}
    assert wanted <= set(sql(books_url, query, "holdkeeper", view))
    section = (ROOT / "docs/views.md").read_text().split(f"\n## {view}\n")[1].split("\n## ")[0]
    assert [name for name, _ in wanted if f"`{name}`" not in section] == []


def test_a_hosts_views_on_the_public_ones_outlast_a_migration(url):
    for view in PUBLIC_VIEWS:
        sql(url, f"CREATE VIEW my_{view} AS SELECT * FROM holdkeeper.{view}")
    sql(url, "UPDATE holdkeeper.installation SET functions_sha256 = ''")
    migrated(url)
    assert [sql(url, f"SELECT * FROM my_{view}") for view in PUBLIC_VIEWS] == [[]] * len(PUBLIC_VIEWS)
