"""What pruning, `verify` and `check` read. Work is counted in rows and pages, never in time."""

from functools import partial

from support import holdkeeper, sql
from support.databases import work_of
from support.pruning import DAY, START, move_clock, prune

ROWS_READ = """SELECT sum(pg_stat_get_tuples_returned(oid)) FROM pg_class
               WHERE relnamespace = 'holdkeeper'::regnamespace"""
PENDING_PAGES_READ = "SELECT pg_stat_get_blocks_fetched('holdkeeper.audit_pending'::regclass)"


def fill(url, old_holds):
    """With 20 recent holds. All are settled and sealed, and nothing is vacuumed unasked."""
    for (table,) in sql(url, "SELECT tablename FROM pg_tables WHERE schemaname = 'holdkeeper'"):
        sql(url, f"ALTER TABLE holdkeeper.{table} SET (autovacuum_enabled = off)")
    for at, holds in [(START, old_holds), (START + 100 * DAY, 20)]:
        move_clock(url, at)
        sql(url, "SELECT holdkeeper.set_budget('acme', cap => 10000)")
        spend = """SELECT holdkeeper.settle((holdkeeper.reserve('acme', 1, NULL, gen_random_uuid()::text)).hold_id, 1)
                   FROM generate_series(1, %s)"""
        sql(url, spend, holds)
    sql(url, "SELECT holdkeeper.seal()")
    sql(url, "VACUUM ANALYZE")


def test_verify_and_check_read_no_more_for_a_longer_pruned_past(postgres, fresh_template):
    def rows_read(old_holds):
        url = postgres.create_database(fresh_template)
        fill(url, old_holds)
        assert prune(url).rows["hold"] == old_holds
        sql(url, "VACUUM ANALYZE")
        commands = [("audit", "verify"), ("check",)]
        read = [work_of(url, ROWS_READ, partial(holdkeeper, url, *command)) for command in commands]
        postgres.drop_database(url)
        return read

    for after_few, after_many in zip(rows_read(10), rows_read(300), strict=True):
        assert 40 <= after_many <= 1.5 * after_few


def test_a_step_does_not_read_the_empty_pages_that_sealed_changes_have_left(url):
    fill(url, 10)
    backlog = """INSERT INTO holdkeeper.audit_pending (at, kind) SELECT now(), repeat('x', 1000)
                 FROM generate_series(1, 7000); DELETE FROM holdkeeper.audit_pending"""
    sql(url, backlog)
    sql(url, "VACUUM ANALYZE holdkeeper.audit_pending")
    [(pages,)] = sql(url, "SELECT relpages FROM pg_class WHERE oid = 'holdkeeper.audit_pending'::regclass")
    assert work_of(url, PENDING_PAGES_READ, partial(prune, url, step_rows=5)) < pages
