"""`migrate` builds the indexes of large tables while calls go on."""

import subprocess
import threading
import time
from types import SimpleNamespace

import psycopg
import pytest
from support import environment, holdkeeper_json, migrated, sql, wait_until
from support.books import SqlCaller
from support.clients import start
from support.commands import BIN
from support.pgbouncer import PgBouncer
from support.releases import frozen_site
from support.roles import administer
from support.sweeping import open_transaction

from holdkeeper import Unavailable
from holdkeeper.db import indexes

INDEXES = """SELECT pg_get_indexdef(indexrelid), indisvalid FROM pg_index
             WHERE indrelid = 'holdkeeper.charge'::regclass ORDER BY 1"""
FILL = """INSERT INTO holdkeeper.charge (at, day, tenant_id, also, amount, kind, reference)
          SELECT now(), now(), 'filler', '{}', 0, 'adjust', repeat('x', 200) FROM generate_series(1, 5000)"""
CHANGED_TIMEOUTS = "SELECT name FROM pg_settings WHERE source = 'session' AND name ~ 'timeout'"
WRITING = "LOCK holdkeeper.charge IN ROW EXCLUSIVE MODE"  # a build waits for this transaction


@pytest.fixture
def site(postgres):
    with frozen_site(postgres, "0.1") as site:
        sql(site.owner, FILL)
        yield site


def test_calls_go_on_while_two_nodes_upgrade_and_one_builds(site, fresh_template):
    administer(site.admin, "ALTER ROLE {} SET lock_timeout = '1ms'", site.names["owner"])
    with psycopg.connect(site.app, autocommit=True, options="-c lock_timeout=20s") as connection:
        with open_transaction(site.admin, WRITING):
            upgrades = [start(migrated, site.owner) for _ in range(2)]
            wait_until_building(site.admin)
            caller = SqlCaller(connection)
            assert caller.settle(caller.reserve("org", 1, ttl=60).id, 1).state == "reconciled"
            assert sql(site.admin, "SELECT version FROM holdkeeper.installation") == [(1,)]
        assert [upgrade.result() for upgrade in upgrades] == [site.owner] * 2
    assert sql(site.owner, INDEXES) == sql(fresh_template, INDEXES)


def test_a_build_that_gave_up_leaves_an_invalid_index_which_the_next_migrate_mends(site, fresh_template, monkeypatch):
    with open_transaction(site.admin, WRITING), monkeypatch.context() as patch:
        patch.setattr(indexes, "_LONGEST_WAIT", "50ms")
        with pytest.raises(Unavailable, match="open transaction keeps the index charge_by"):
            migrated(site.owner)
    assert not all(is_valid for _, is_valid in sql(site.owner, INDEXES))
    assert sql(migrated(site.owner), INDEXES) == sql(fresh_template, INDEXES)


@pytest.mark.parametrize("is_large", [False, True])
def test_an_invalid_index_is_built_again(url, is_large):
    whole = sql(url, INDEXES)
    if is_large:
        sql(url, FILL)
    sql(url, "UPDATE pg_index SET indisvalid = false WHERE indexrelid = 'holdkeeper.charge_by_also_2'::regclass")
    assert holdkeeper_json(url, "migrate")["changed"]
    assert sql(url, INDEXES) == whole
    assert not holdkeeper_json(url, "migrate")["changed"]


def test_a_member_of_the_owner_that_does_not_inherit_its_rights_can_build(site, fresh_template):
    administer(site.admin, "ALTER ROLE {} NOINHERIT", site.names["other"])
    administer(site.admin, "GRANT {} TO {}", site.names["owner"], site.names["other"])
    administer(site.admin, "GRANT USAGE ON SCHEMA holdkeeper TO {}", site.names["other"])
    administer(site.admin, "GRANT SELECT ON holdkeeper.installation TO {}", site.names["other"])
    assert sql(migrated(site.other), INDEXES) == sql(fresh_template, INDEXES)


def test_a_migrate_that_is_killed_leaves_a_build_running_which_the_next_one_waits_for(
    site, fresh_template, monkeypatch
):
    is_waiting = threading.Event()
    monkeypatch.setattr(indexes, "time", SimpleNamespace(sleep=lambda seconds: (is_waiting.set(), time.sleep(seconds))))
    with open_transaction(site.admin, WRITING):
        with subprocess.Popen([BIN / "holdkeeper", "migrate"], env=environment(site.owner)) as killed:
            wait_until_building(site.admin)
            killed.kill()
        building = "SELECT index_relid FROM pg_stat_progress_create_index WHERE datname = current_database()"
        [(index,)] = sql(site.admin, building)
        upgrade = start(migrated, site.owner)
        wait_until(is_waiting.is_set, what="the next migrate to wait for its turn")
    assert sql(upgrade.result(), INDEXES) == sql(fresh_template, INDEXES)
    assert sql(site.admin, "SELECT indisvalid FROM pg_index WHERE indexrelid = %s", index) == [(True,)]


def test_nodes_upgrade_through_a_small_pool_and_leave_no_setting_in_it(site, fresh_template):
    with PgBouncer(site.owner, pool_size=2) as pooler:
        with open_transaction(site.admin, WRITING):
            upgrades = [start(migrated, pooler.url) for _ in range(3)]
            wait_until_building(site.admin)
        assert [upgrade.result(60) for upgrade in upgrades] == [pooler.url] * 3
        with open_transaction(pooler.url, "SELECT") as one, open_transaction(pooler.url, "SELECT") as other:
            for connection in (one, other):
                assert connection.execute(CHANGED_TIMEOUTS).fetchall() == []
    assert sql(site.owner, INDEXES) == sql(fresh_template, INDEXES)


def wait_until_building(url):
    query = "SELECT FROM pg_stat_progress_create_index WHERE datname = current_database() AND phase ^@ 'waiting'"
    wait_until(lambda: sql(url, query), what="a build to wait for writers")
