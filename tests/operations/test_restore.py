"""A database goes through pg_dump and a restore, as an owner that is no superuser, and carries on."""

import subprocess
from collections import Counter
from decimal import Decimal

import pytest
from support import holdkeeper, sql
from support.holds import seed, states
from support.roles import Site, administer

from holdkeeper import HoldkeeperError, Ledger, OverBudget
from holdkeeper.local.binaries import find_binaries

RESTORERS = {"plain": ["psql", "--no-psqlrc", "--set=ON_ERROR_STOP=1", "--file"], "custom": ["pg_restore"]}
CHAIN = "SELECT * FROM holdkeeper.audit ORDER BY seq"
UNSEALED = "SELECT * FROM holdkeeper.audit_pending ORDER BY id"


def run(program, *arguments):
    subprocess.run([find_binaries() / program, *arguments], check=True, stdout=subprocess.DEVNULL)


def dump_drop_and_restore(site, form, file):
    """Return the head that was sealed before."""
    chain, unsealed = sql(site.app, CHAIN), sql(site.app, UNSEALED)
    assert chain
    assert unsealed
    run("pg_dump", f"--format={form}", f"--file={file}", site.owner)
    site.server.drop_database(site.admin)
    administer(site.server.url_for("postgres"), "CREATE DATABASE {} OWNER {}", site.database, site.names["owner"])
    run(*RESTORERS[form], file, f"--dbname={site.owner}")
    assert (sql(site.app, CHAIN), sql(site.app, UNSEALED)) == (chain, unsealed)
    return f"{chain[-1][0]}:{chain[-1][-1]}"


@pytest.mark.parametrize("form", RESTORERS)
def test_a_ledger_carries_on_with_its_open_holds_and_unsealed_records(postgres, form, tmp_path):
    tenant = 'ä\t"組織"\\\n'
    with Site(postgres) as site:
        with Ledger(site.grant().app) as ledger:
            ledger.set_budget("team", prepaid=True)
            ledger.grant("team", 10, reference="invoice")
            ledger.set_budget(tenant, cap=100, also=["team"])
            ledger.settle(ledger.reserve(tenant, 1, ttl=60).id, "0.000000000001")
            sql(site.app, "SELECT holdkeeper.seal()")
            open_hold = ledger.reserve(tenant, 4, ttl=600, reference="job", metadata={"a": [1]})
            ledger.progress(open_hold.id, 1)
            seed(site.owner, 2)
            balance = ledger.balance("team")

        head = dump_drop_and_restore(site, form, tmp_path / "dump")

        with Ledger(site.app) as ledger, Ledger(site.daemon) as sweeper:
            assert ledger.balance("team") == balance
            with pytest.raises(OverBudget):
                ledger.reserve(tenant, 6, ttl=60)
            ledger.grant("team", 10, reference="invoice")
            assert ledger.reserve(tenant, 4, ttl=600, reference="job").replayed
            ledger.settle(open_hold.id, 3)
            assert ledger.balance("team").available == Decimal("6.999999999999")
            seed(site.owner, 1)
            assert sweeper.run_tick().holds_succeeded == 3
        with Ledger(site.other) as stranger, pytest.raises(HoldkeeperError, match="lacks a right"):
            stranger.balance("team")
        with pytest.raises(Exception, match="append-only"):
            sql(site.owner, "DELETE FROM holdkeeper.audit")
        site.upgrade()
        holdkeeper(site.daemon, "audit", "verify", "--head", head)
        holdkeeper(site.reader, "check")
        adjust = "SELECT status FROM holdkeeper.adjust('team', %s, 'after')"
        assert sql(site.spender, adjust, -1) + sql(site.spender, adjust, 1) == [("forbidden",), ("ok",)]


def test_a_gateways_database_carries_on(postgres, tmp_path):
    with Site(postgres, "gateway") as site:
        seed(site.grant().owner, 1)
        with Ledger(site.daemon) as sweeper:
            sweeper.run_tick()
        seed(site.owner, 3)
        # As a sweeper leaves it that is killed after one hold.
        sql(
            site.daemon,
            """SELECT holdkeeper.expire_hold_as_owner(
                   (holdkeeper.choose_lapsed_as_owner(1, now(), now(), '{}'))[1], 't', now())""",
        )

        head = dump_drop_and_restore(site, "custom", tmp_path / "dump")

        with Ledger(site.daemon) as sweeper:
            assert sweeper.run_tick().holds_succeeded == 2
        assert Counter(states(site.owner)) == {"expired": 4}
        assert sql(site.app, "SELECT count(*) FROM holdkeeper.audit WHERE extra ->> 'kind' = 'ai.hold_expired'") == [
            (4,)
        ]
        holdkeeper(site.daemon, "audit", "verify", "--head", head)
