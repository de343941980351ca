"""Linking budgets that have many neighbours, or budgets beneath them."""

import pytest
from support import sql

from holdkeeper import InvalidInput

BUFFERS_READ = """
    SELECT sum(pg_stat_get_xact_blocks_fetched(oid)) FROM pg_class
    WHERE oid = 'holdkeeper.budget'::regclass
       OR oid IN (SELECT indexrelid FROM pg_index WHERE indrelid = 'holdkeeper.budget'::regclass)"""


def test_a_link_beside_50000_linked_budgets_reads_only_those_concerned(ledger, url, connect):
    for name, also in [("org", []), ("team", []), ("key", ["team"])]:
        ledger.set_budget(name, cap=None, also=also)

    def buffers_to_link(connection):
        [(before,)] = connection.execute(BUFFERS_READ)
        ledger.using(connection).set_budget("team", also=["org"])
        [(after,)] = connection.execute(BUFFERS_READ)
        connection.rollback()
        return after - before

    sql(url, "ALTER TABLE holdkeeper.budget SET (autovacuum_enabled = off); ANALYZE holdkeeper.budget")
    planned_when_small = connect()
    for _ in range(7):
        buffers_to_link(planned_when_small)
    neighbours = "SELECT 'key' || n, true, '{acme}' FROM generate_series(1, 50000) n"
    sql(url, f"INSERT INTO holdkeeper.budget (tenant_id, defined, also) {neighbours}")
    counts = [buffers_to_link(planned_when_small), buffers_to_link(connect())]
    sql(url, "ANALYZE holdkeeper.budget")
    counts.append(buffers_to_link(connect()))
    assert 0 < min(counts) <= max(counts) < 150, counts


def test_the_limit_and_the_refusal_of_cycles_hold_for_the_budgets_beneath(ledger):
    pots = [f"pot{number}" for number in range(6)]
    for pot in pots:
        ledger.set_budget(pot, cap=None)
    ledger.set_budget("team", cap=None, also=["acme"])
    ledger.set_budget("key", cap=None, also=["team", pots[0]])
    with pytest.raises(InvalidInput, match="cycle"):
        ledger.set_budget("acme", also=["key"])
    with pytest.raises(InvalidInput, match="8"):
        ledger.set_budget("acme", also=pots[1:])
    ledger.set_budget("acme", also=pots[:5])  # the key has the first already
    assert len(ledger.reserve("key", 1, ttl=60).also) == 7
    ledger.set_budget("acme", also=[pots[0], *pots[2:]])  # a link that it loses does not count
