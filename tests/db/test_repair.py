"""`migrate` puts back what holds no data, and names the rest."""

import pytest
from support import holdkeeper, holdkeeper_json, migrated, sql
from support.books import expire, figures, problems, spend
from support.holds import seed
from support.roles import Site

from holdkeeper import Ledger, SchemaError
from holdkeeper.db.scripts import numbered_files

TABLES = "SELECT tablename FROM pg_tables WHERE schemaname = 'holdkeeper' ORDER BY 1"
CATALOG = """
    SELECT format('%s %s %s', attrelid::regclass, attname, (atttypid::regtype, attnotnull, atthasdef, attcollation))
    FROM pg_attribute JOIN pg_class ON oid = attrelid
    WHERE relnamespace::regnamespace::text IN ('holdkeeper', 'public') AND NOT attisdropped
    UNION ALL SELECT indexdef FROM pg_indexes WHERE schemaname = 'holdkeeper'
    UNION ALL SELECT pg_get_triggerdef(oid) || tgenabled::text FROM pg_trigger
    UNION ALL SELECT conname FROM pg_constraint WHERE connamespace = 'holdkeeper'::regnamespace
    UNION ALL SELECT pg_get_functiondef(oid) FROM pg_proc WHERE pronamespace = 'holdkeeper'::regnamespace
    ORDER BY 1"""


def use_every_table(url):
    with Ledger(url) as ledger:
        ledger.set_budget("team", prepaid=True)
        ledger.grant("team", 50)
        ledger.set_budget("acme", cap=10)
        ledger.set_budget("acme", also=["team"])
        ledger.adjust("acme", 1)
        ledger.refund(spend(ledger, 3).id, 1)
        expire(ledger, ledger.reserve("acme", 5, ttl=60))
        [by_hand] = seed(url, tenant="acme", amount=2, lapsed=None)
        sql(url, "SELECT holdkeeper.note_expiry_failure(%s, 'no'), holdkeeper.cover_prefix('job:', 'p')", by_hand)
        sql(url, "SELECT holdkeeper.touch_daemon(gen_random_uuid(), 'host', 1, 30, NULL, 0, NULL)")
        assert figures(ledger) == (3, 2, 5)
    assert problems(url) == []


@pytest.mark.parametrize(
    "damage",
    [
        "DROP VIEW cost_ledger, cost_ledger_hold",
        "DROP SCHEMA public CASCADE",
        "DROP FUNCTION holdkeeper.apply",
        "DROP FUNCTION holdkeeper.clock, holdkeeper.reserved CASCADE",
        "DROP TYPE holdkeeper.result, holdkeeper.call CASCADE",
        "DROP TRIGGER append_only ON holdkeeper.audit",
        "ALTER TABLE holdkeeper.hold DISABLE TRIGGER USER",
        "DROP INDEX holdkeeper.hold_by_lease_end, holdkeeper.audit_by_hold",
        "ALTER TABLE holdkeeper.hold DROP CONSTRAINT hold_by_reference",
        "DROP TABLE holdkeeper.daemon, holdkeeper.expiry_failure, holdkeeper.budget_links",
    ],
)
def test_what_holds_no_data_is_put_back(url, damage):
    whole = sql(url, CATALOG)
    sql(url, damage)
    assert sql(url, CATALOG) != whole
    assert sql(migrated(url), CATALOG) == whole
    use_every_table(url)


def test_each_table_with_data_is_named_when_it_is_gone(postgres, fresh_template):
    for (table,) in sql(fresh_template, TABLES):
        if table not in ("daemon", "expiry_failure", "budget_links", "turn", "webhook"):
            url = postgres.create_database(fresh_template)
            sql(url, f"DROP TABLE holdkeeper.{table} CASCADE")
            with pytest.raises(SchemaError, match=rf"lost the (row of the )?table holdkeeper.{table}, and .* backup"):
                migrated(url)
            postgres.drop_database(url)


def test_a_lost_column_fails_the_command_by_its_name(any_url):
    sql(any_url, "ALTER TABLE holdkeeper.relay DROP position")
    assert "the column position of the table holdkeeper.relay" in holdkeeper(any_url, "migrate", expect=1).stderr


def test_the_ledger_needs_nothing_outside_its_schema_and_migrate_gives_the_views_and_their_rights_back(postgres):
    with Site(postgres).grant() as site, Ledger(site.app) as ledger:
        ledger.set_budget("acme", cap=10)
        hold = ledger.reserve("acme", 4, ttl=60)
        sql(site.owner, "DROP VIEW cost_ledger, cost_ledger_hold")
        ledger.settle(hold.id, 3)
        with Ledger(site.owner) as owner:
            expire(owner, ledger.reserve("acme", 4, ttl=60))
        assert (figures(ledger), problems(site.app)) == ((3, 0, 7), [])
        assert holdkeeper_json(site.owner, "migrate")["changed"]
        assert sql(site.app, "SELECT (SELECT count(*) FROM cost_ledger_hold), spent_usd FROM cost_ledger") == [(2, 3)]


def test_a_hosts_own_index_may_come_and_go(url):
    for statement in ("CREATE INDEX mine ON holdkeeper.hold (tenant_id)", "DROP INDEX holdkeeper.mine"):
        sql(url, statement)
        indexes = sql(url, CATALOG)
        assert sql(migrated(url), CATALOG) == indexes


def test_a_new_column_in_every_table_breaks_no_call(url):
    for (table,) in sql(url, TABLES):
        sql(url, f"ALTER TABLE holdkeeper.{table} ADD next_releases integer NOT NULL DEFAULT 7")
    use_every_table(migrated(url))


def test_sql_files_run_in_numeric_order_and_nothing_else_runs(tmp_path):
    for name in (
        "100_last.sql",
        "9_first.sql",
        "10_next.sql",
        "10_next.sql~",
        ".10_next.sql.swp",
        "notes.sql",
        "README",
    ):
        (tmp_path / name).touch()
    assert [file.name for file in numbered_files(tmp_path)] == ["9_first.sql", "10_next.sql", "100_last.sql"]


@pytest.mark.parametrize(
    "part",
    ["FUNCTION holdkeeper.decide", "PROCEDURE holdkeeper.submit", "VIEW holdkeeper.holds", "TYPE holdkeeper.effect"],
)
def test_a_call_that_meets_a_dropped_part_names_the_cure(url, part):
    sql(url, f"DROP {part} CASCADE")
    with Ledger(url, timeout=60) as ledger:
        with pytest.raises(SchemaError, match=r"is missing .*run `holdkeeper migrate`"):
            ledger.set_budget("acme", cap=10)
            ledger.get(ledger.reserve("acme", 1, ttl=None).id)
        ledger.migrate()
        ledger.set_budget("acme", cap=10)
        assert ledger.get(ledger.reserve("acme", 1, ttl=None).id).state == "held"


def test_the_command_says_whether_it_installed_or_put_back(empty_url):
    assert holdkeeper(empty_url, "migrate").stdout.startswith("Installed the ledger")
    assert holdkeeper(empty_url, "migrate").stdout.startswith("Up to date")
    sql(empty_url, "DROP VIEW cost_ledger")
    assert holdkeeper(empty_url, "migrate").stdout.startswith("Refreshed the ledger")


def test_migrate_brings_row_security_that_was_switched_on_later_to_the_outside_view(postgres):
    with Site(postgres).grant() as site:
        if sql(site.owner, "SELECT current_setting('server_version_num')::int < 150000") == [(True,)]:
            pytest.skip("a view cannot have its reader's rights")
        seed(site.owner)
        sql(site.owner, "ALTER TABLE holdkeeper.hold ENABLE ROW LEVEL SECURITY")
        migrated(site.owner)
        assert sql(site.app, "SELECT count(*) FROM cost_ledger_hold") == [(0,)]
