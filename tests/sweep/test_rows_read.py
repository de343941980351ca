"""A tick's work follows what it expires, not what has piled up."""

import pytest
from support import sql, wait_until
from support.databases import wait_until_alone
from support.holds import hold_table, is_gateway, seed
from support.sweeping import counts, tick

from holdkeeper.db.connection import Database
from holdkeeper.sweep import backlog, run_tick

CLOSED, LIVE, SEALED, LAPSED = 200_000, 5_000, 20_000, 100


def rows_read(url):
    """By table: rows from its sequential scans, and entries from its indexes."""
    wait_until_alone(url)
    return dict(
        sql(
            url,
            """SELECT replace(relname, 'cost_ledger_hold', 'hold'), seq_tup_read + (
                   SELECT coalesce(sum(idx_tup_read), 0) FROM pg_stat_user_indexes WHERE relid = tables.relid)
               FROM pg_stat_user_tables tables""",
        )
    )


def pile_up(url, count, state, expires_at):
    """Without the ledger's triggers, which would only slow this down."""
    columns, values = ("resolved_provider, resolved_model", "'p', 'm'")
    if not is_gateway(url):
        columns, values = "first_amount, by_hand", "1, false"
    sql(
        url,
        f"""INSERT INTO cost_ledger_hold
                (id, tenant_id, idempotency_key, estimated_usd, state, created_at, expires_at, {columns})
            SELECT lpad(to_hex(ascii('{state}')) || lpad(n::text, 9, '0'), 32, '0')::uuid, 'org:acme',
                   '{state}' || lpad(n::text, 9, '0'), 1, '{state}', now(), {expires_at}, {values}
            FROM generate_series(1, {count}) n""",
    )


def measure(url):
    """One tick, and the count of the backlog that a daemon takes after it."""
    seed(url, LAPSED)
    before = rows_read(url)
    with Database(url, timeout=60) as database:
        assert counts(run_tick(database).report) == (LAPSED, LAPSED, 0)
        assert backlog(database) == (0, None)
    wait_until(lambda: rows_read(url)["hold"] >= before["hold"] + LAPSED)
    return {table: read - before[table] for table, read in rows_read(url).items()}


@pytest.mark.timeout(400)
def test_a_tick_reads_about_as_many_rows_as_it_expires_beside_200000_closed_holds(any_url):
    sql(any_url, f"ALTER TABLE {hold_table(any_url)} SET (autovacuum_enabled = false); ANALYZE")
    pile_up(any_url, CLOSED, "reconciled", "now() - n * interval '1 s'")
    sql(
        any_url,
        f"""INSERT INTO holdkeeper.audit SELECT n, n, 'put', n, '{{}}', '', '' FROM generate_series(1, {SEALED}) n;
            UPDATE holdkeeper.chain_head SET seq = {SEALED}""",
    )
    found = {"statistics of an empty table": measure(any_url)}

    sql(any_url, f"VACUUM ANALYZE {hold_table(any_url)}")
    pile_up(any_url, LIVE, "held", "now() + interval '1 day' + n * interval '1 s'")
    found["statistics that know no open hold"] = measure(any_url)

    sql(any_url, "ANALYZE")
    found["fresh statistics"] = measure(any_url)

    # A hold is read to choose it, to lock it and to update it, and its dead index entry once more.
    assert not [(case, table, read) for case in found for table, read in found[case].items() if read > 8 * LAPSED]


def test_a_tick_does_not_read_the_backlog_beyond_its_500(any_url):
    sql(any_url, f"ALTER TABLE {hold_table(any_url)} SET (autovacuum_enabled = false)")
    pile_up(any_url, 1000, "reconciled", "now()")
    sql(any_url, f"VACUUM ANALYZE {hold_table(any_url)}")
    seed(any_url, lapsed=-600)  # gives the tenant its budget
    pile_up(any_url, 20_000, "held", "now() - n * interval '1 s'")
    before = rows_read(any_url)["hold"]
    assert counts(tick(any_url)) == (500, 500, 0)
    wait_until(lambda: rows_read(any_url)["hold"] >= before + 500)
    assert rows_read(any_url)["hold"] - before <= 8 * 500
