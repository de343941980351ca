"""What a release stored opens whole after an upgrade."""

import json
import random
import re
import subprocess
from dataclasses import asdict
from datetime import timedelta
from uuid import uuid4

import psycopg
import pytest
from support import Daemon, holdkeeper, holdkeeper_json, migrated, sql, wait_until
from support.books import problems
from support.credit import parts
from support.holds import states
from support.releases import FROZEN, RELEASES, frozen_site
from support.roles import Site, administer
from upgrade.freeze import HOSTS_OWN

from holdkeeper import Conflict, HoldkeeperError, Ledger, SchemaError
from holdkeeper.db import schema
from holdkeeper.local.binaries import find_binaries
from holdkeeper.testing import set_clock

both_kinds = pytest.mark.parametrize("kind", ["ledger", "gateway"])


@pytest.fixture(params=RELEASES)
def release(request):
    return request.param


@pytest.fixture
def kind():
    return "ledger"


@pytest.fixture
def site(postgres, release, kind):
    with frozen_site(postgres, release, kind) as site:
        yield site


def upgrade(site):
    """And stop the clock where the release left it."""
    with Ledger(site.owner) as owner:
        owner.migrate()
        set_clock(owner, site.before.now)


@pytest.fixture
def ledger(site):
    upgrade(site)
    with Ledger(site.app) as app:
        yield app


def as_json(value):
    return json.loads(json.dumps(asdict(value), default=str))


def balances(site, ledger):
    """With the fields that the release had."""
    now = {name: as_json(ledger.balance(name)) for name in site.before.balances}
    return {name: {field: now[name][field] for field in old} for name, old in site.before.balances.items()}


def rows_of(site, relation, columns="*"):
    return sql(site.admin, f"SELECT chosen::text FROM (SELECT {columns} FROM {relation}) chosen ORDER BY 1")


def catalog(site):
    """As pg_dump has it, with the roles and rights."""
    dump = subprocess.check_output([find_binaries() / "pg_dump", "--schema-only", site.admin], text=True)
    for role, name in site.names.items():
        dump = dump.replace(name, role)
    return sorted(map(str.strip, re.sub(r"^(--|\\).*\n", "", dump, flags=re.MULTILINE).split(";\n")))


@both_kinds
def test_no_stored_row_changes(site):
    tables = sql(
        site.admin,
        """SELECT attrelid::bigint, string_agg(quote_ident(attname), ', ') FROM pg_attribute
           JOIN pg_class ON pg_class.oid = attrelid
           WHERE relkind = 'r' AND relnamespace::regnamespace::text IN ('holdkeeper', 'public') AND attnum > 0
             AND relname <> 'installation' AND attname NOT IN ('spent', 'first_day', 'end_day') GROUP BY 1""",
    )

    def stored():
        names = dict(sql(site.admin, "SELECT oid::bigint, oid::regclass::text FROM pg_class"))
        return [rows_of(site, names[oid], columns) for oid, columns in tables]

    before = stored()
    report = holdkeeper_json(site.owner, "migrate")
    assert (report["kind"], report["version"], report["changed"]) == (site.kind, schema.VERSION, True)
    assert stored() == before
    assert not holdkeeper_json(site.owner, "migrate")["changed"]


def test_balances_and_holds_read_the_same_but_for_room_that_was_never_there(site, ledger):
    corrected = {
        "refunded next day": {"spent": "0", "available": "100"},
        "moved zone": {"spent": "100", "available": "0"},
    }
    assert [site.before.balances[name]["available"] for name in corrected] == ["180", "100"]
    assert balances(site, ledger) == {name: old | corrected.get(name, {}) for name, old in site.before.balances.items()}
    assert [as_json(ledger.get(hold["id"])) for hold in site.before.holds] == site.before.holds
    assert problems(site.app) == []


@both_kinds
def test_the_chain_verifies_against_the_old_head_and_unsealed_changes_get_the_same_hashes(site, release):
    upgrade(site)
    verified = holdkeeper_json(site.app, "audit", "verify", "--head", site.before.head)
    assert verified["head"] == site.before.head_when_sealed != site.before.head
    export = FROZEN / release / f"{site.kind}.jsonl"
    assert holdkeeper_json(None, "audit", "verify", "--file", export, "--head", verified["head"])["ok"]


def test_prepaid_credit_becomes_grants_that_never_expire(site, ledger):
    spent = ledger.balance("wallet").spent
    assert parts(ledger, "wallet") == {
        "invoice-1": (spent, 0, 0, 100 - spent),
        "invoice-2": (0, 0, 20, 30),
        "invoice-3": (0, 0, 0, 5),
    }
    assert {(grant.expires_at, grant.priority) for grant in ledger.grants("wallet")} == {(None, 50)}
    used = "SELECT day, amount FROM holdkeeper.credit_move WHERE kind = 'used' ORDER BY 1"
    daily = "SELECT day, spent FROM holdkeeper.daily_spend WHERE tenant = 'wallet' ORDER BY 1"
    assert sql(site.app, used) == sql(site.app, daily)
    with pytest.raises(Conflict):
        ledger.grant("wallet", 100, reference="invoice-1", expires=60)
    ledger.end_grant("wallet", "invoice-1")
    ledger.adjust("wallet", -10)
    assert parts(ledger, "wallet")["invoice-1"] == (spent - 10, 106 - spent, 0, 4)  # an open hold keeps 4
    assert problems(site.app) == []


def test_credit_that_an_old_hold_kept_expires_when_the_hold_is_swept(site, ledger):
    ledger.end_grant("wallet", "invoice-1")
    assert parts(ledger, "wallet")["invoice-1"][3] == 4
    sql(
        site.admin, "UPDATE holdkeeper.hold SET expires_at = '2020-01-01' WHERE tenant_id = 'wallet' AND state = 'held'"
    )
    with Ledger(site.owner) as owner:
        sql(site.admin, "DELETE FROM holdkeeper.policy")
        owner.run_tick()
    balance = ledger.balance("wallet")
    assert (balance.held, balance.available, parts(ledger, "wallet")["invoice-1"][3]) == (0, 35, 0)


def test_any_history_of_prepaid_credit_keeps_its_balance(site):
    """Made by the release's own functions, with debts, members, refunds, and give-backs beyond all costs."""
    chance, tenants = random.Random(1), [f"random:{number}" for number in range(40)]
    figures = "SELECT cap, spent, available FROM unnest(%s::text[]) name, holdkeeper.balance(name)"
    with psycopg.connect(site.owner, autocommit=True) as connection:
        for tenant in tenants:
            connection.execute("SELECT holdkeeper.set_budget(%s, '{\"prepaid\": true}', 'r', NULL, NULL)", [tenant])
            member = ["member of " + tenant, json.dumps({"cap": None, "also": [tenant]})]
            connection.execute("SELECT holdkeeper.set_budget(%s, %s, 'r', NULL, NULL)", member)
        refunds = []
        for days in range(10):
            at = site.before.now + timedelta(days=days)
            clock = "CREATE OR REPLACE FUNCTION holdkeeper.clock() RETURNS timestamptz LANGUAGE sql"
            connection.execute(f"{clock} RETURN '{at}'::timestamptz")
            calls = [
                {"op": chance.choice(["grant", "adjust"]), "tenant": tenant, "amount": chance.randint(-12, 20)}
                | {"reference": f"{days}{turn}"}
                for tenant in tenants
                for turn in range(chance.randrange(3))
            ]
            calls, refunds = calls + refunds, []
            for tenant in chance.sample(tenants, 10):
                hold = {"hold_id": str(uuid4())}
                reserve = {"op": "reserve", "tenant": "member of " + tenant, "amount": 0, "reference": str(days)}
                calls += [hold | reserve, hold | {"op": "settle", "amount": 9}]
                refunds.append(hold | {"op": "refund", "amount": chance.randint(1, 9), "reference": str(days)})
            connection.execute("SELECT holdkeeper.apply(%s, 0)", [json.dumps(calls)])
    assert sql(site.app, "SELECT count(*) > 20 FROM holdkeeper.charge WHERE kind = 'refund'") == [(True,)]
    before = sql(site.app, figures, tenants)
    site.before.now = at
    upgrade(site)
    assert (sql(site.app, figures, tenants), problems(site.app)) == (before, [])
    with Ledger(site.app) as ledger:
        for tenant, (cap, spent, _) in zip(tenants, before, strict=True):
            assert sum(grant.remaining for grant in ledger.grants(tenant)) == max(cap - max(spent, 0), 0)
            ledger.adjust(tenant, -7)
            ledger.grant(tenant, 3)
    assert problems(site.app) == []


def test_replays_still_replay(site, ledger):
    before = balances(site, ledger)
    assert {method for method, *_ in site.before.replays} == {
        "reserve",
        "settle",
        "release",
        "refund",
        "grant",
        "adjust",
    }
    for method, args, options in site.before.replays:
        assert getattr(ledger, method)(*args, **options).replayed, (method, args)
    assert balances(site, ledger) == before


@both_kinds
def test_the_catalog_is_that_of_a_fresh_install(postgres, site):
    with Site(postgres, site.kind) as fresh:
        hosts_own = HOSTS_OWN.replace("frozen_other", fresh.names["other"])
        if site.kind == "ledger":  # what the host put on the tables has moved with them; its rights are on both
            moved = re.sub(r"\bcost_ledger\b", "holdkeeper.daily_total", hosts_own)
            grants = hosts_own[hosts_own.index("GRANT") :]
            hosts_own = f"{moved.replace('cost_ledger_hold', 'holdkeeper.hold')}; {grants}"
        sql(fresh.grant().owner, hosts_own)
        migrated(site.owner)
        site.grant(["spender", "reader"])  # which that release did not have
        assert catalog(site) == catalog(fresh)


def test_a_give_back_finds_the_charges_from_before_the_upgrade(site, ledger):
    spent = {name: ledger.balance(name).spent for name in ("key", "org", "wallet")}
    for hold in site.before.holds:
        if hold["metadata"] == {"model": "é"}:  # of 1 today, 2 yesterday, 21 this month and 46 last month
            ledger.refund(hold["id"])
    assert [round(before - ledger.balance(name).spent) for name, before in spent.items()] == [1, 24, 70]
    assert problems(site.app) == []


def test_the_hosts_key_trigger_view_and_grants_still_work(site, ledger):
    running = ledger.find("key", "running")
    ledger.settle(running.id, 4)
    assert sql(site.owner, "SELECT state FROM closings WHERE hold_id = %s", running.id) == [("reconciled",)]
    with pytest.raises(psycopg.errors.ForeignKeyViolation):
        sql(site.owner, "INSERT INTO jobs VALUES ('no such hold', gen_random_uuid())")
    assert rows_of(site, "spend_by_day") == rows_of(site, "cost_ledger")
    assert sql(site.other, "SELECT state FROM cost_ledger_hold WHERE id = %s", running.id) == [("reconciled",)]
    assert sql(site.other, "SELECT count(*) > 0 FROM cost_ledger") == [(True,)]
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        sql(site.other, "SELECT metadata FROM cost_ledger_hold")


def test_the_hosts_row_security_still_hides_rows(site):
    policy = (
        "GRANT SELECT ON cost_ledger_hold TO {0}; CREATE POLICY p ON cost_ledger_hold TO {0} USING (state = 'held')"
    )
    administer(site.owner, f"ALTER TABLE cost_ledger_hold ENABLE ROW LEVEL SECURITY; {policy}", site.names["other"])
    if sql(site.owner, "SELECT current_setting('server_version_num')::int < 150000") == [(True,)]:
        with pytest.raises(HoldkeeperError, match="needs PostgreSQL 15"):
            migrated(site.owner)
        return
    migrated(site.owner)
    assert sql(site.other, "SELECT DISTINCT state FROM cost_ledger_hold") == [("held",)]


@both_kinds
def test_the_daemon_and_the_ledger_carry_on_under_their_old_roles(site):
    upgrade(site)
    with Ledger(site.owner) as owner:
        set_clock(owner, site.before.now + timedelta(days=1))
    relayed = "SELECT position FROM holdkeeper.relay"
    assert sql(site.daemon, relayed) == [(3,)]
    if site.kind == "ledger":
        with Ledger(site.app) as app:
            app.settle(app.find("key", "running").id, 5)
            with app.hold("key", 7) as hold:
                hold.settle(6)
            assert app.balance("key").spent == 8

    def still_open():
        return [reference for reference, state in states(site.owner, by="idempotency_key").items() if state == "held"]

    with Daemon(site.daemon, env={"HOLDKEEPER_AUDIT_RELAY": "true"}):
        wait_until(lambda: still_open() == (["job:lapsed"] if site.kind == "ledger" else []))  # a policy covers it
        wait_until(lambda: sql(site.daemon, relayed) == sql(site.daemon, "SELECT seq FROM holdkeeper.chain_head"))
    holdkeeper(site.daemon, "check")


def test_an_upgrade_names_a_table_that_an_orm_has_dropped(site):
    sql(site.owner, "DROP TABLE cost_ledger CASCADE")
    with pytest.raises(SchemaError, match=r"lost .*cost_ledger.*backup"):
        migrated(site.owner)
    assert sql(site.owner, "SELECT version FROM holdkeeper.installation") == [(1,)]


def test_an_upgrade_names_the_hosts_object_that_is_in_its_way_and_then_says_that_it_upgraded(site):
    sql(site.owner, "CREATE VIEW my_links AS SELECT holdkeeper.reach('{key}')")
    with pytest.raises(SchemaError, match=r"view public.my_links depends on function holdkeeper.reach"):
        migrated(site.owner)
    sql(site.owner, "DROP VIEW my_links")
    assert holdkeeper(site.owner, "migrate").stdout.startswith("Upgraded the ledger from schema version 1 to")


def test_a_budget_that_is_moved_under_a_default_takes_the_fields_that_were_never_set_on_it(ledger):
    tenant = next(old.tenant for old in ledger.budgets() if (old.prepaid, old.timezone, old.also) == (False, "UTC", ()))
    ledger.set_budget("everyone", cap=100)
    ledger.set_default(tenant, cap=5, timezone="Asia/Tokyo", also=["everyone"])
    ledger.set_budget(tenant, unset=["caps"])
    moved = ledger.budgets(tenant)[0]
    assert (moved.balance.cap, moved.timezone, moved.also) == (5, "Asia/Tokyo", ("everyone",))
