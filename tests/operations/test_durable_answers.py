"""No answer rests on a change that a failover could undo. A frozen standby keeps each change in that state."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from uuid import uuid4

import psycopg
import pytest
from support import PgBouncer, Standby, frozen, sql, wait_until
from support.roles import Site, administer
from support.ways import WAYS, calling

from holdkeeper import InvalidInput, Ledger
from holdkeeper.local import LocalPostgres

# The database's defaults, and whether callers go through PgBouncer.
SETUPS = [("off", "read committed", False), ("local", "repeatable read", True), ("remote_apply", "serializable", False)]


@pytest.fixture(scope="module")
def standby():
    with LocalPostgres() as primary, Standby(primary) as standby:
        yield standby


@pytest.fixture(scope="module", params=SETUPS, ids=lambda setup: setup[0])
def site(request, standby):
    """Callers have granted roles only."""
    commit, isolation, is_pooled = request.param
    with Site(standby.primary) as site, ExitStack() as stack:
        site.grant()
        administer(site.admin, f"ALTER DATABASE {{}} SET synchronous_commit = {commit}", site.database)
        administer(site.admin, f"ALTER DATABASE {{}} SET default_transaction_isolation = '{isolation}'", site.database)
        if is_pooled:
            site.app = stack.enter_context(PgBouncer(site.app)).url
        site.ledger = stack.enter_context(Ledger(site.app, timeout=60))
        yield site


@pytest.fixture
def tenant(site):
    name = uuid4().hex
    site.ledger.set_budget(name, cap=10)
    return name


@pytest.fixture
def unconfirmed(site, standby):
    """In its block the standby confirms nothing, and `start` runs a call until it waits for that."""

    @contextmanager
    def block():
        calls = []

        def start(call, *arguments, **keywords):
            calls.append(pool.submit(call, *arguments, **keywords))
            waiting = "SELECT FROM pg_stat_activity WHERE wait_event = 'SyncRep' AND datname = current_database()"
            wait_until(lambda: calls[-1].done() or len(sql(site.admin, waiting)) >= len(calls))
            assert [call.result() for call in calls if call.done()] == []
            return calls[-1]

        with ThreadPoolExecutor() as pool, frozen(standby):
            yield SimpleNamespace(start=start)

    return block


def assert_is_free(site, tenant):
    with psycopg.connect(site.admin) as connection:
        assert connection.execute(
            "SELECT FROM holdkeeper.budget WHERE tenant_id = %s FOR UPDATE NOWAIT", [tenant]
        ).rowcount
        connection.rollback()


@pytest.mark.parametrize(("reference", "status"), [("first", "replayed"), ("second", "over_budget")])
@pytest.mark.parametrize("way", [*WAYS, "transaction"])
def test_a_replay_or_a_refusal_waits_for_the_change_that_it_rests_on(site, tenant, unconfirmed, way, reference, status):
    with calling(site.app, way) as caller, unconfirmed() as window:
        first = window.start(site.ledger.reserve, tenant, 10, ttl=600, reference="first")
        assert_is_free(site, tenant)
        second = window.start(caller.reserve, tenant, 10, reference)
    assert (first.result().state, second.result()) == ("held", status)


def test_a_procedure_frees_its_budget_and_waits_beyond_a_statement_timeout(site, tenant, unconfirmed):
    url = site.url_of(site.names["app"]) + "?options=-cstatement_timeout%3D500"
    with calling(url, "procedure") as caller, unconfirmed() as window:
        call = window.start(caller.reserve, tenant, 10, "first")
        assert_is_free(site, tenant)
        overdue = "SELECT FROM pg_stat_activity WHERE wait_event = 'SyncRep' AND query_start < now() - interval '0.7 s'"
        wait_until(lambda: call.done() or sql(site.admin, overdue))
        assert not call.done()
        assert site.ledger.balance(tenant).held == 10  # a plain read sees it already
    assert call.result() == "ok"


@pytest.mark.parametrize("way", ["python", "using"])
def test_a_refused_set_budget_waits_for_the_budget_that_it_rests_on(site, unconfirmed, way):
    name = uuid4().hex
    with Ledger(site.app) as other, psycopg.connect(site.app, autocommit=True) as connection, unconfirmed() as window:
        created = window.start(site.ledger.set_budget, name, prepaid=True)
        assert_is_free(site, name)
        refused = window.start((other if way == "python" else other.using(connection)).set_budget, name, cap=5)
    assert created.result().cap == 0
    assert isinstance(refused.exception(), InvalidInput)


def test_a_verdict_frees_its_budget_and_what_rests_on_it_waits(site, tenant, unconfirmed):
    hold = site.ledger.reserve(tenant, 10, ttl=None)
    [(version,)] = sql(site.admin, "SELECT version FROM holdkeeper.hold WHERE id = %s", hold.id)
    verdict = json.dumps(
        [{"op": "settle", "hold_id": str(hold.id), "amount": 3, "seen_version": version, "policy": "p"}]
    )

    def give_verdict():
        [([answer],)] = sql(site.daemon, "CALL holdkeeper.submit('verdicts', %s, NULL, NULL, NULL)", verdict)
        return answer["status"]

    with unconfirmed() as window:
        first = window.start(give_verdict)
        assert_is_free(site, tenant)
        second = window.start(give_verdict)
        settle = window.start(site.ledger.settle, hold.id, 3)
    assert first.result() == "ok" != second.result()
    assert settle.result().charged == 3
