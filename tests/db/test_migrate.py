import secrets
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest
from support import GATEWAY_SQL, holdkeeper, holdkeeper_json, migrated, sql, wait_until
from support.holds import seed
from support.sweeping import assert_expired_once, counts, open_transaction, set_default, tick

from holdkeeper import Ledger, SchemaError
from holdkeeper.db import schema
from holdkeeper.db.connection import Database
from holdkeeper.db.migrate import MigrationReport, migrate

MIGRATION_LOCK = int.from_bytes(b"holdkeep")


@pytest.fixture(params=["ledger", "gateway"])
def kind(request):
    return request.param


def prepare(url, kind):
    if kind == "gateway":
        sql(url, GATEWAY_SQL)


def catalog(url, namespace):
    """The versions of the catalog rows that describe a schema, which any change to it replaces."""
    return sql(
        url,
        """WITH relations AS (SELECT oid FROM pg_class WHERE relnamespace = %s::text::regnamespace)
           SELECT relname::text, xmin::text FROM pg_class WHERE oid IN (TABLE relations)
           UNION ALL SELECT attname, xmin::text FROM pg_attribute WHERE attrelid IN (TABLE relations)
           UNION ALL SELECT tgname, xmin::text FROM pg_trigger WHERE tgrelid IN (TABLE relations)
           UNION ALL SELECT conname, xmin::text FROM pg_constraint WHERE conrelid IN (TABLE relations)
           UNION ALL SELECT proname, xmin::text FROM pg_proc WHERE pronamespace = %s::text::regnamespace
           ORDER BY 1, 2""",
        namespace,
        namespace,
    )


def tables_outside_holdkeeper(url):
    return sql(
        url,
        """SELECT schemaname, tablename FROM pg_tables
           WHERE schemaname NOT IN ('holdkeeper', 'pg_catalog', 'information_schema') ORDER BY 2""",
    )


def assert_sweeps(url):
    ids = seed(url, 2)
    assert counts(tick(url)) == (2, 2, 0)
    assert_expired_once(url, ids)


def waiting_migrations(url):
    query = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'advisory'"
    return len(sql(url, query))


def test_a_fresh_database_gets_no_table_outside_holdkeepers_schema_and_no_extension(empty_url):
    report = holdkeeper_json(empty_url, "migrate")
    assert report == {"kind": "ledger", "version": schema.VERSION, "changed": True, "previous_version": 0}
    assert tables_outside_holdkeeper(empty_url) == []
    assert sql(empty_url, "SELECT extname FROM pg_extension") == [("plpgsql",)]
    assert_sweeps(empty_url)


def test_a_gateways_tables_are_not_altered_and_stay_its_own_to_change(empty_url):
    sql(empty_url, GATEWAY_SQL)
    before = catalog(empty_url, "public")
    assert holdkeeper_json(empty_url, "migrate")["kind"] == "gateway"
    assert catalog(empty_url, "public") == before
    sql(empty_url, "ALTER TABLE cost_ledger_hold ALTER estimated_usd TYPE numeric(20, 8), ADD region text")
    assert_sweeps(empty_url)
    sql(empty_url, "DROP TABLE cost_ledger_hold, cost_ledger")


def test_ledger_and_policy_calls_on_a_gateway_say_why_they_are_refused(gateway_url):
    with Ledger(gateway_url) as ledger:
        for call in (
            lambda: ledger.set_budget("acme", cap=1),
            lambda: ledger.reserve("acme", 1, ttl=60),
            lambda: ledger.pending_holds(older_than=0),
        ):
            with pytest.raises(SchemaError, match="belong to a gateway"):
                call()


def test_a_second_migration_changes_nothing_and_waits_for_no_table(any_url):
    before = catalog(any_url, "public"), catalog(any_url, "holdkeeper")
    with open_transaction(any_url, "LOCK TABLE cost_ledger_hold, holdkeeper.audit"), Database(any_url) as database:
        assert not migrate(database).changed
    assert (catalog(any_url, "public"), catalog(any_url, "holdkeeper")) == before


@pytest.mark.parametrize("name", ["billing", '"Bill\'s ""own"" ünit"'])
def test_tables_in_a_schema_other_than_public(empty_url, kind, name):
    sql(empty_url, f"CREATE SCHEMA {name}")
    set_default(empty_url, f"search_path = {name}")
    prepare(empty_url, kind)
    migrated(empty_url)
    assert catalog(empty_url, "public") == []
    ids = seed(empty_url, 2)
    set_default(empty_url, "search_path = public")
    with Database(empty_url) as database:
        assert migrate(database) == MigrationReport(kind, schema.VERSION, False, schema.VERSION)
    assert list(tick(empty_url).expired_hold_ids) == ids


def test_several_processes_migrate_at_once(empty_url, kind):
    prepare(empty_url, kind)
    set_default(empty_url, "default_transaction_isolation = serializable")
    with ThreadPoolExecutor() as pool, open_transaction(empty_url, "SELECT pg_advisory_xact_lock(%s)", MIGRATION_LOCK):
        runs = [pool.submit(holdkeeper_json, empty_url, "migrate") for _ in range(3)]
        wait_until(lambda: waiting_migrations(empty_url) == 3, timeout=90)
    assert sorted(run.result()["changed"] for run in runs) == [False, False, True]
    assert_sweeps(empty_url)


def test_clients_that_found_no_schema_migrate_at_once(empty_url):
    with Database(empty_url) as first, Database(empty_url) as second:
        for database in (first, second):
            with pytest.raises(SchemaError):
                database.kind()
            database.rows("SELECT to_regclass('holdkeeper.installation')", needs="nothing")
        with (
            ThreadPoolExecutor() as pool,
            open_transaction(empty_url, "SELECT pg_advisory_xact_lock(%s)", MIGRATION_LOCK),
        ):
            runs = [pool.submit(migrate, database) for database in (first, second)]
            wait_until(lambda: waiting_migrations(empty_url) == 2)
        assert sorted(run.result().changed for run in runs) == [False, True]


def test_an_owner_that_is_no_superuser_migrates_and_sweeps(postgres, empty_url, kind):
    role, name = f"owner_{secrets.token_hex(6)}", urlsplit(empty_url).path[1:]
    sql(empty_url, f"CREATE ROLE {role} LOGIN PASSWORD 'pw'; ALTER DATABASE {name} OWNER TO {role}")
    owners_url = postgres.url_for(name, role, "pw")
    prepare(owners_url, kind)
    assert_sweeps(migrated(owners_url))


def test_a_schema_that_is_too_old_names_the_cure_and_the_cure_keeps_the_data(any_url, monkeypatch):
    ids = seed(any_url, 2)
    monkeypatch.setattr(schema, "VERSION", schema.VERSION + 1)
    with pytest.raises(SchemaError, match="run `holdkeeper migrate`"):
        tick(any_url)
    assert list(tick(migrated(any_url)).expired_hold_ids) == ids
    assert sql(any_url, "SELECT version FROM holdkeeper.installation") == [(schema.VERSION,)]


def test_a_newer_schema_works_and_is_left_alone_unless_it_is_incompatible(any_url):
    sql(any_url, "UPDATE holdkeeper.installation SET version = version + 1, functions_sha256 = 'newer'")
    before = catalog(any_url, "holdkeeper")
    assert_sweeps(migrated(any_url))
    sql(any_url, "UPDATE holdkeeper.installation SET oldest_client = version")
    for call in (tick, migrated):
        with pytest.raises(SchemaError, match="upgrade holdkeeper"):
            call(any_url)
    assert catalog(any_url, "holdkeeper") == before


@pytest.mark.parametrize(
    ("setup", "cause"),
    [
        ("CREATE TABLE cost_ledger ()", "cost_ledger exists without cost_ledger_hold"),
        ("DROP SCHEMA public", "search_path"),
        (GATEWAY_SQL + "ALTER TABLE cost_ledger_hold ALTER expires_at TYPE timestamp", "expires_at .timestamp with"),
    ],
    ids=["half a gateway", "no schema", "times without a zone"],
)
def test_a_refused_migration_names_the_cause_and_leaves_nothing(empty_url, setup, cause):
    sql(empty_url, setup)
    with pytest.raises(SchemaError, match=cause):
        migrated(empty_url)
    assert sql(empty_url, "SELECT to_regnamespace('holdkeeper')") == [(None,)]


def test_a_migration_that_fails_at_its_end_leaves_nothing(empty_url):
    assert "no role 'nobody'" in holdkeeper(empty_url, "migrate", "--grant-app", "nobody", expect=2).stderr
    assert sql(empty_url, "SELECT to_regnamespace('holdkeeper'), to_regclass('cost_ledger')") == [(None, None)]
