"""Forced row-level security binds the table's owner too, and so the functions that have the owner's rights."""

import math
from collections import Counter

import psycopg
import pytest
from support import Daemon, holdkeeper, sql
from support.daemons import status
from support.holds import hold_table, seed, states
from support.roles import Site, administer
from support.sweeping import assert_expired_once, chain, counts, fail_tenant, tick

from holdkeeper import HoldkeeperError

HIDES = "USING (tenant_id = current_setting('app.tenant', true))"
RAISES = "USING (tenant_id = current_setting('app.tenant'))"


@pytest.fixture
def gateway(postgres):
    with Site(postgres, "gateway") as site:
        yield site.grant()


@pytest.fixture(params=["ledger", "gateway"])
def site(postgres, request):
    with Site(postgres, request.param) as site:
        yield site.grant()


def force(site, *policies):
    """Seed 20 lapsed holds, and put these policies, and no others, in force. Returns the holds' ids."""
    ids, table = seed(site.admin, 20, tenant=["a", "b"]), hold_table(site.admin)
    sql(site.owner, f"ALTER TABLE {table} ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY")
    for (name,) in sql(site.admin, "SELECT polname FROM pg_policy"):
        sql(site.owner, f"DROP POLICY {name} ON {table}")
    for number, policy in enumerate(policies):
        sql(site.owner, f"CREATE POLICY p{number} ON {table} {policy.format(**site.names)}")
    return ids


def let_bypass(site, role="daemon", rights="SELECT, UPDATE"):
    grant = f"ALTER ROLE {{0}} BYPASSRLS; GRANT {rights} ON {hold_table(site.admin)} TO {{0}}"
    administer(site.admin, grant, site.names[role])


def assert_tick_fails(site):
    with pytest.raises(HoldkeeperError, match=r"^Row-level security hides holds .*CREATE POLICY") as failure:
        tick(site.daemon)
    assert sql(site.admin, f"SELECT DISTINCT state FROM {hold_table(site.admin)}") == [("held",)]
    return str(failure.value)


@pytest.mark.parametrize("policy", [HIDES, RAISES], ids=["hides", "raises"])
def test_the_tick_and_status_name_the_cause_and_a_cure_that_works(site, policy):
    ids = force(site, policy)
    message = assert_tick_fails(site)
    assert ("BYPASSRLS role" in message) == (site.kind == "gateway")
    for url in (site.owner, site.app, site.daemon):
        found = status(url)
        assert found["pending"] is None
        assert any(problem.endswith(message) for problem in found["problems"])

    sql(site.owner, message.split("`")[1])
    assert status(site.app)["pending"] == 20
    assert counts(tick(site.daemon)) == (20, 20, 0)
    assert_expired_once(site.admin, ids)


def test_a_daemon_that_cannot_see_the_holds_is_unhealthy_and_shows_no_backlog_of_0(gateway):
    force(gateway, HIDES)
    with Daemon(gateway.daemon) as daemon:
        assert "Row-level security" in daemon.wait_for("expiry_tick_failed", 2)["error"]
        assert math.isnan(daemon.metrics()["cleanup_holds_pending_gauge"])
        assert "Pending holds: unknown." in holdkeeper(gateway.daemon, "status", expect=1).stdout

        let_bypass(gateway)
        assert daemon.wait_for("expiry_tick_complete")["holds_succeeded"] == 20
        assert daemon.metrics()["cleanup_holds_pending_gauge"] == 0
        assert status(gateway.daemon)["healthy"]


def test_holds_expire_when_the_owner_bypasses_row_security(site):
    ids = force(site, RAISES)
    administer(site.admin, "ALTER ROLE {} BYPASSRLS", site.names["owner"])
    tick(site.daemon)
    assert_expired_once(site.admin, ids)


def test_holds_expire_under_policies_that_show_the_owner_every_row(gateway):
    administer(gateway.admin, "GRANT {} TO {}", gateway.names["other"], gateway.names["owner"])
    for policies in [
        [RAISES, "USING (true)"],
        [HIDES, "TO {other} USING (true)"],
        ["FOR SELECT USING (true)", "FOR UPDATE TO {owner} USING (true)"],
        ["USING (true)", "AS RESTRICTIVE TO {app} USING (false)", "AS RESTRICTIVE FOR DELETE USING (false)"],
        ["USING (tenant_id = 'a' OR current_user = '{owner}')"],
        ["USING (current_setting('app.tenant', true) IS NULL OR tenant_id = current_setting('app.tenant', true))"],
    ]:
        force(gateway, *policies)
        assert counts(tick(gateway.daemon)) == (20, 20, 0), policies


def test_a_tick_fails_under_policies_that_may_hide_any_row_from_the_owner(gateway):
    for policies in [
        [],
        ["TO {daemon} USING (true)"],
        ["FOR SELECT USING (true)"],
        ["FOR UPDATE USING (true)"],
        ["USING (true)", f"AS RESTRICTIVE {HIDES}"],
        ["USING (tenant_id IS DISTINCT FROM 'b')"],
        ["USING (tenant_id = 'a' AND (state = 'held' OR true OR state = 'expired'))"],
        ["USING (tenant_id = 'a OR true OR b')"],
        ["USING (current_user = '{owner}' OR tenant_id = current_setting('app.tenant'))"],  # planning it raises
    ]:
        force(gateway, *policies)
        assert_tick_fails(gateway)


@pytest.mark.parametrize("policy", [HIDES, RAISES], ids=["hides", "raises"])
def test_a_gateways_holds_expire_when_the_daemons_own_role_bypasses_row_security(postgres, policy):
    with Site(postgres, "gateway") as site:
        sql(site.owner, "ALTER TABLE cost_ledger_hold ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY")
        ids = force(site.grant(), policy)
        site.upgrade()
        let_bypass(site)
        seed(site.admin, lapsed=-600)
        assert status(site.daemon)["pending"] == 20
        report = tick(site.daemon)
        assert status(site.daemon)["pending"] == 0
        assert_expired_once(site.admin, ids)
        extras = [record["extra"] for record in chain(site.admin, "ai.hold_expired")]
        assert Counter((extra["tenant_id"], extra["refund_amount_usd"], extra["tick_id"]) for extra in extras) == {
            (tenant, "0.0085", report.tick_id): 10 for tenant in "ab"
        }


def test_a_bypassing_daemon_remembers_failing_holds_until_they_close(gateway):
    force(gateway, RAISES)
    let_bypass(gateway)
    fail_tenant(gateway.admin, "b")
    assert [counts(tick(gateway.daemon)) for _ in range(3)] == [(20, 10, 10), (10, 0, 10), (0, 0, 0)]
    assert len(chain(gateway.admin, "ai.hold_expired")) == 10
    sql(gateway.admin, "DELETE FROM cost_ledger_hold")
    tick(gateway.daemon)
    assert not sql(gateway.admin, "SELECT FROM holdkeeper.expiry_failure")


def test_a_bypassing_daemon_is_no_cure_on_the_ledgers_own_table(postgres):
    with Site(postgres).grant() as site:
        force(site, HIDES)
        let_bypass(site)
        assert_tick_fails(site)


@pytest.mark.parametrize("rights", ["SELECT", "UPDATE", "SELECT, UPDATE (state, refunded_at, refund_reason)", None])
def test_only_a_daemon_that_can_change_every_hold_may_record_an_expiry_itself(gateway, rights):
    record = "SELECT holdkeeper.record_callers_expiry(gen_random_uuid(), 'a', -1, now() - interval '1 s', 't')"
    [hold_id, *_] = force(gateway, "TO {daemon} USING (tenant_id IN ('a', 'b'))")
    let_bypass(gateway, "app")
    if rights:
        let_bypass(gateway, rights=rights)
    else:
        administer(gateway.owner, "GRANT SELECT, UPDATE ON cost_ledger_hold TO {}", gateway.names["daemon"])

    assert_tick_fails(gateway)
    for url in (gateway.daemon, gateway.app):
        for call in (record, f"SELECT holdkeeper.expire_hold('{hold_id}', 't', now())"):
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                sql(url, call)
    assert set(states(gateway.admin)) == {"held"}
    assert chain(gateway.admin, seal=True) == []


def test_check_does_not_take_hidden_holds_for_lost_ones(postgres):
    with Site(postgres).grant() as site:
        force(site, HIDES)
        done = holdkeeper(site.app, "check", expect=1)
        assert "Row-level security hides holds" in done.stderr
        assert "lost" not in done.stdout
