"""The main flows under the two granted roles, with an owner that is no superuser."""

import asyncio
import json
import shlex
from collections import Counter
from decimal import Decimal

import psycopg
import pytest
from support import Daemon, holdkeeper, holdkeeper_json, sql, wait_until
from support.holds import seed, states
from support.roles import Site, administer

from holdkeeper import AsyncLedger, Ledger, OverBudget, Settle


@pytest.fixture
def site(postgres):
    with Site(postgres) as site:
        yield site.grant()


def test_every_ledger_call_from_python(site):
    async def settle_in_a_block():
        async with AsyncLedger(site.app) as ledger, ledger.hold("acme", 1) as block:
            await block.settle(1)

    with Ledger(site.app) as ledger:
        ledger.migrate()  # with nothing to do, as an application may at its start
        ledger.set_budget("team", prepaid=True)
        ledger.grant("team", 100, reference="invoice")
        ledger.set_budget("acme", cap=50, also=["team"])
        ledger.adjust("acme", 1, reference="ticket")
        hold = ledger.reserve("acme", 2, ttl=60, reference="job", metadata={"a": 1})
        ledger.heartbeat(hold.id)
        ledger.resize(hold.id, 3)
        ledger.progress(hold.id, 1)
        ledger.settle(hold.id, 3)
        ledger.refund(hold.id, 2, reference="sorry")
        assert ledger.get(hold.id).state == ledger.find("acme", "job").state == "reconciled"
        ledger.release(ledger.reserve("acme", 2, ttl=None).id)
        with pytest.raises(OverBudget):
            ledger.reserve("acme", 51, ttl=60)
        with ledger.hold("acme", 2) as block:
            block.note(1)
        with ledger.attach(ledger.reserve("acme", 2, ttl=60).id) as block:
            block.settle(1)
        asyncio.run(settle_in_a_block())
        with psycopg.connect(site.app) as connection:
            ledger.using(connection).reserve("acme", 2, ttl=None)
        assert len(ledger.pending_holds(older_than=0)) == 1
        for dry_run in (True, False):
            assert ledger.reconcile_holds(older_than=0, reconciler=lambda _: Settle(1), dry_run=dry_run).settled == 1
        assert (ledger.balance("acme").spent, ledger.balance("team").available) == (6, 94)
    holdkeeper(site.app, "check")
    roles = "SELECT DISTINCT extra ->> 'role' FROM holdkeeper.audit"
    assert sql(site.app, roles) == [(site.names["app"],)]


def test_every_ledger_call_from_sql(site):
    with Ledger(site.app) as ledger:
        ledger.set_budget("acme", cap=10)
    reserve = "SELECT hold_id FROM holdkeeper.reserve('acme', 2, '60 s', %s)"
    [(first,)], [(second,)] = sql(site.app, reserve, "first"), sql(site.app, reserve, "second")
    for call in ("heartbeat(%s)", "progress(%s, 1)", "resize(%s, 3)", "settle(%s, 2.5)"):
        assert sql(site.app, f"SELECT status FROM holdkeeper.{call}", first) == [("ok",)]
    assert sql(site.app, "SELECT status FROM holdkeeper.release(%s)", second) == [("ok",)]
    for spent in (
        "spent FROM holdkeeper.balance('acme')",
        "sum(amount) FROM holdkeeper.charges",
        "sum(spent_usd) FROM cost_ledger",
        "sum(actual_usd) FROM cost_ledger_hold",
    ):
        assert sql(site.app, f"SELECT {spent}") == [(Decimal("2.5"),)]


@pytest.mark.parametrize("role", ["app", "daemon"])
def test_the_read_commands(site, role):
    with Ledger(site.app) as ledger:
        ledger.set_budget("team", cap=10)
        ledger.set_budget("acme", cap=10, also=["team"])
        ledger.progress(ledger.reserve("acme", 2, ttl=60, reference="job").id, 1)
    url = getattr(site, role)
    for command in (
        "budget show acme",
        "budget list",
        "holds list --tenant acme",
        "holds show job",
        "spend --from 2000-01-01 --to 2999-01-01",
        "audit export",
    ):
        assert "acme" in holdkeeper(url, *command.split()).stdout
    holdkeeper(url, "policy", "list")
    assert holdkeeper_json(url, "audit", "verify", "--head", holdkeeper(url, "audit", "head").stdout.strip())["ok"]
    assert holdkeeper_json(url, "check")["ok"]


@pytest.mark.parametrize("kind", ["ledger", "gateway"])
def test_the_daemon_with_its_relay_and_a_policy(postgres, kind, tmp_path):
    rows, policy, arguments = tmp_path / "rows", tmp_path / "jobs.sql", []
    with Site(postgres, kind) as site:
        seed(site.grant().owner, 3)
        expected = {"expired": 3}
        if kind == "ledger":
            jobs = "CREATE TABLE jobs AS SELECT 'job:1' AS reference, 0.5 AS cost; GRANT SELECT ON jobs TO {}"
            administer(site.owner, jobs, site.names["daemon"])
            policy.write_text("SELECT 'settle' AS decision, cost AS amount FROM jobs WHERE reference = %(reference)s")
            with Ledger(site.app) as ledger:
                ledger.set_budget("acme", cap=10)
                ledger.reserve("acme", 1, ttl=None, reference="job:1")
            arguments, expected["reconciled"] = ["--policy", f"job:={policy}", "--older-than", "0"], 1

        relay = {"HOLDKEEPER_AUDIT_RELAY": shlex.join(["tee", "-a", str(rows)])}
        with Daemon(site.daemon, *arguments, env=relay) as daemon:
            daemon.wait_for("expiry_tick_complete")
            wait_until(lambda: Counter(states(site.owner)) == expected)
            [(head,)] = sql(site.app, "SELECT seq FROM holdkeeper.seal()")
            wait_until(lambda: sql(site.app, "SELECT position FROM holdkeeper.relay") == [(head,)])
            for url in (site.app, site.daemon):
                assert holdkeeper_json(url, "status")["healthy"]
            daemon.stop()
        assert [entry for entry in daemon.events() if entry["level"] != "info"] == []
        assert len({json.loads(row)["path"] for row in rows.read_text().splitlines()}) == head
        assert sql(site.app, "SELECT FROM holdkeeper.daemon") == []

        with Daemon(site.daemon):
            wait_until(lambda: sql(site.app, "SELECT FROM holdkeeper.relay WHERE leased_until IS NULL"))
        if kind == "ledger":
            holdkeeper(site.daemon, "policy", "drop", "job:")
        holdkeeper(site.daemon, "check")
