"""Linking budgets that have many neighbours, or budgets beneath them."""

import pytest
from support import sql
from support.books import spend
from support.limits import add_followers, sync

from holdkeeper import Conflict, InvalidInput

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
    neighbours = """SELECT 'key' || n, true, '{acme}', '{"also": ["acme"]}' FROM generate_series(1, 50000) n"""
    sql(url, f"INSERT INTO holdkeeper.budget (tenant_id, defined, also, own) {neighbours}")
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


POTS = [f"pot{number}" for number in range(6)]


@pytest.fixture
def pots(url):
    sync(url, budgets={pot: {"cap": None} for pot in POTS})


NINTH_BUDGETS = {
    "a link of the default": lambda ledger: ledger.set_default("user:", also=["acme", POTS[5]]),
    "a link above the default": lambda ledger: ledger.set_budget("acme", also=POTS),
    "a longer default": lambda ledger: ledger.set_default("user:1", cap=1, also=["acme", POTS[5]]),
    "a shorter default that takes over": lambda ledger: ledger.delete_default("user:"),
}


@pytest.mark.parametrize("change", NINTH_BUDGETS)
@pytest.mark.parametrize("kind", ["Budget", "Default"])
def test_a_change_is_refused_if_a_hold_beneath_a_follower_would_count_against_nine(ledger, pots, kind, change):
    ledger.set_budget("acme", also=POTS[:5])
    ledger.set_default("user", cap=1, also=["acme", POTS[5]])
    ledger.set_default("user:", cap=1, also=["acme"])
    (ledger.set_budget if kind == "Budget" else ledger.set_default)("key", cap=1, also=["user:1"])
    with pytest.raises(InvalidInput, match=f'{kind} "key": .*would be 9'):
        NINTH_BUDGETS[change](ledger)
    assert len(ledger.reserve("key", 1, ttl=60).also) == 7


def test_the_limit_holds_for_a_budget_whose_other_settings_the_same_sync_changes(ledger, url, pots):
    ledger.set_budget("team", cap=1, also=["acme"])
    ledger.set_budget("key", cap=1, also=["team"])
    assert "would be 9" in sync(url, budgets={"acme": {"also": POTS}, "key": {"cap": 2}})["message"]
    assert sync(url, budgets={"acme": {"also": POTS}, "key": {"also": ["acme"]}})["status"] == "ok"


def test_changing_a_defaults_links_or_deleting_it_reads_no_follower(ledger, url, pots, connect):
    ledger.set_default("user:", cap=1, also=["acme"])
    spend(ledger, 0, "user:0")
    add_followers(url, 1, 10_000)
    ledger.set_budget("user:1", cap=1)
    ledger.set_budget("key", cap=1, also=["user:1"])
    with connect() as connection:
        ledger.using(connection).set_default("user:", also=["acme", POTS[0]])
        ledger.using(connection).delete_default("user:")
        assert 0 < connection.execute(BUFFERS_READ).fetchone()[0] < 150


@pytest.mark.parametrize("kind", ["budget", "default"])
def test_a_default_that_a_link_needs_is_neither_deleted_nor_pruned(ledger, url, kind):
    sync(url, defaults={"team:": {"cap": 1}})
    (ledger.set_budget if kind == "budget" else ledger.set_default)("key", cap=1, also=["team:1"])
    with pytest.raises(Conflict, match=f'while {kind} "key" counts against budget "team:1"') as refusal:
        ledger.delete_default("team:")
    assert sync(url, prune=True) == {"status": "conflict", "message": str(refusal.value)}
