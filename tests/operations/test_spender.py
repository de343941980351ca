"""A spender takes and closes holds, and has no way to make room or to act in another's name."""

import json
from uuid import uuid4

import psycopg
import pytest
from support import sql
from support.books import apply, figures, problems, spend
from support.roles import Site, administer

from holdkeeper import HoldkeeperError, Ledger
from holdkeeper.errors import Forbidden

pytestmark = pytest.mark.xdist_group("spender")


@pytest.fixture(scope="module")
def site(postgres):
    with Site(postgres) as site:
        yield site.grant()
        assert problems(site.owner) == []


@pytest.fixture(scope="module")
def app(site):
    with Ledger(site.app, timeout=60) as ledger:
        yield ledger


@pytest.fixture
def tenant(app):
    name = uuid4().hex
    app.set_budget(name, prepaid=True)
    app.grant(name, 100, reference="paid")
    return name


def test_its_calls_from_python(site, tenant):
    with Ledger(site.spender, timeout=60) as ledger:
        hold = ledger.reserve(tenant, 2, ttl=60, reference="job")
        ledger.heartbeat(hold.id)
        ledger.resize(hold.id, 3)
        ledger.progress(hold.id, 1)
        ledger.settle(hold.id, 3)
        assert ledger.get(hold.id).charged == ledger.find(tenant, "job").charged == 3
        assert ledger.get(uuid4()) is ledger.find(tenant, "other") is None
        ledger.release(ledger.reserve(tenant, 2, ttl=None).id)
        with ledger.hold(tenant, 2) as block:
            block.note(1)
        with ledger.attach(ledger.reserve(tenant, 2, ttl=60).id) as block:
            block.settle(1)
        ledger.adjust(tenant, 1)
        with psycopg.connect(site.spender) as connection:
            ledger.using(connection).reserve(tenant, 2, ttl=None)
        assert figures(ledger, tenant) == (6, 2, 92)

        with pytest.raises(Forbidden, match=f'Role "{site.names["spender"]}" may not make a grant.*--grant-app'):
            ledger.grant(tenant, 1)
        with pytest.raises(Forbidden, match="may not change budgets"):
            ledger.set_budget(tenant, mode="observe")
        with pytest.raises(HoldkeeperError, match="lacks a right"):
            ledger.budgets()


def test_its_calls_from_sql(site, app, tenant):
    settled = spend(app, 1, tenant).id
    hold = "(SELECT hold_id FROM holdkeeper.find(%(tenant)s, 'job'))"
    expected = {
        "reserve(%(tenant)s, 2, '60 s', 'job')": "ok",
        f"resize({hold}, 3)": "ok",
        f"settle({hold}, 2)": "ok",
        "adjust(%(tenant)s, 1, 'fee')": "ok",
        "balance(%(tenant)s)": "ok",
        "adjust(%(tenant)s, -1, 'back')": "forbidden",
        "grant(%(tenant)s, 1, 'more')": "forbidden",
        "grant(%(tenant)s, 100, 'paid')": "forbidden",
        "refund(%(settled)s, reference => 'back')": "forbidden",
        "set_budget(%(tenant)s, mode => 'observe')": "forbidden",
        "set_default('', cap => 'unlimited')": "forbidden",
        "delete_budget(%(tenant)s)": "forbidden",
        "delete_default('')": "forbidden",
        "set_allowance(%(tenant)s, 1)": "forbidden",
        "stop_allowance(%(tenant)s)": "forbidden",
        "end_grant(%(tenant)s, 'paid')": "forbidden",
    }
    with psycopg.connect(site.spender, autocommit=True) as connection:
        params = {"tenant": tenant, "settled": settled}
        statuses = {
            call: connection.execute(f"SELECT status FROM holdkeeper.{call}", params).fetchone()[0] for call in expected
        }
        connection.execute("CALL holdkeeper.commit_adjust(%s, 1, 'batch')", [tenant])
    assert statuses == expected
    assert figures(app, tenant) == (5, 0, 95)


WAYS_IN = [
    "SELECT holdkeeper.apply(json_build_array(%s::json), 0, NULL, NULL) -> 0",
    "SELECT holdkeeper.apply(json_build_array('{}'::json, %s::json), 0, NULL, NULL) -> 1",
    "SELECT holdkeeper.apply_one(%s::json, NULL)",
    "SELECT holdkeeper.answer_to('{\"reference\": null}' || %s::jsonb)",
    "CALL holdkeeper.commit_result(%s::json, NULL)",
    "CALL holdkeeper.submit('money', json_build_array(%s::json), NULL, NULL, NULL)",
]
WAYS_TO_SETTINGS = [
    *WAYS_IN[2:5],
    "SELECT holdkeeper.configure(%s::json, 0, NULL)",
    "CALL holdkeeper.submit('settings', json_build_array(%s::json), NULL, NULL, NULL)",
]


def statuses(connection, ways, calls):
    answers = [connection.execute(way, [json.dumps(call, default=str)]).fetchone()[0] for way in ways for call in calls]
    return {(answer[0] if isinstance(answer, list) else answer)["status"] for answer in answers}


def test_no_way_in_makes_room_or_names_another_author(site, app, tenant):
    settled, held = spend(app, 10, tenant).id, app.reserve(tenant, 5, ttl=None).id
    on_budget = {"tenant": tenant, "reference": "r", "amount": 1}
    room = [
        on_budget | {"op": "grant"},
        on_budget | {"op": "grant", "actor": "policy", "seen_version": 0, "problem": None},
        on_budget | {"op": "adjust", "amount": "-1e-12"},
        {"op": "refund", "hold_id": settled, "reference": "r"},
    ]
    posing = [
        call | forged
        for call in (on_budget | {"op": "reserve"}, on_budget | {"op": "adjust"}, {"op": "release", "hold_id": held})
        for forged in (
            {"actor": "key:ci"},
            {"policy": "p"},
            {"seen_version": 0},
            {"actor": "policy", "seen_version": 0},
        )
    ]
    settings = [
        on_budget | {"op": "set_budget", "settings": {"mode": "observe"}},
        on_budget | {"op": "set_allowance", "terms": {"amount": 5}},
        {"op": "sync", "reference": "r", "dry_run": True, "defaults": {"": {"cap": None}}},
    ]
    stray_fields = [
        on_budget | {"op": "adjust", "hold_id": held},
        on_budget | {"op": "withdraw", "hold_id": held},
        {"op": "release", "hold_id": held, "amount": "NaN"},
        {"op": "settle", "hold_id": held, "amount": 1, "reference": "another job's"},
        {"op": "heartbeat", "hold_id": held, "reference": "r"},
    ]
    records = "SELECT count(*) FROM holdkeeper.audit_pending"
    before = sql(site.owner, records)
    with psycopg.connect(site.spender, autocommit=True) as connection:
        assert statuses(connection, WAYS_IN, room + posing) == {"forbidden"}
        assert statuses(connection, WAYS_TO_SETTINGS, settings) == {"forbidden"}
        assert statuses(connection, WAYS_IN, stray_fields) == {"invalid_input"}
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            connection.execute("CALL holdkeeper.submit('verdicts', '[]', NULL, NULL, NULL)")
        assert (figures(app, tenant), sql(site.owner, records)) == ((10, 5, 85), before)

        mixed = apply(connection, [room[0], on_budget | {"op": "reserve"}])
        assert [answer["status"] for answer in mixed] == ["forbidden", "ok"]


@pytest.mark.parametrize("op", ["reserve", "adjust"])
def test_the_fields_that_the_ledger_fills_in_are_ignored(site, app, tenant, op):
    held = app.reserve(tenant, 5, ttl=None)
    call = {"op": op, "tenant": tenant, "reference": "r", "amount": 1, "target": held.id, "problem": "none"}
    with psycopg.connect(site.spender, autocommit=True) as connection:
        assert statuses(connection, WAYS_IN[1:2], [call]) == {"ok"}
        assert statuses(connection, WAYS_IN, [call]) == {"replayed"}
    assert (app.get(held.id).charged, app.balance(tenant).available) == (0, 94)


def test_calling_a_reserve_unreserved_work_gets_it_no_room(site, app, tenant):
    late = {"op": "reserve", "tenant": tenant, "reference": "r", "amount": 101, "after_work": True}
    with psycopg.connect(site.spender, autocommit=True) as connection:
        assert statuses(connection, WAYS_IN, [late]) == {"over_budget"}
        assert statuses(connection, WAYS_IN, [late | {"tenant": f"no {tenant}"}]) == {"unknown_tenant"}
        [empty] = apply(connection, [late | {"amount": 0}])
        resize = {"op": "resize", "hold_id": empty["hold_id"], "amount": 101, "after_work": True}
        assert statuses(connection, WAYS_IN, [resize]) == {"over_budget"}
    assert figures(app, tenant) == (0, 0, 100)


def test_the_role_that_is_in_force_decides(site, tenant):
    names = site.names

    def grant(url, role):
        # The role changes after PostgreSQL has checked the right to call the function.
        query = "SELECT holdkeeper.apply_one((%s || left(set_config('role', %s, true), 0))::json, NULL) ->> 'status'"
        call = {"op": "grant", "tenant": tenant, "amount": 1, "reference": uuid4().hex}
        return sql(url, query, json.dumps(call), names.get(role, role))[0][0]

    assert (grant(site.admin, "spender"), grant(site.admin, "app")) == ("forbidden", "ok")
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        grant(site.spender, "app")

    member = f"member_{uuid4().hex}"
    administer(site.admin, "CREATE ROLE {} NOLOGIN IN ROLE {}", member, names["spender"])
    assert grant(site.admin, member) == "forbidden"

    administer(site.admin, "GRANT {} TO {}", names["other"], names["spender"])
    assert grant(site.spender, "other") == "forbidden"
    administer(site.admin, "ALTER ROLE {0} NOINHERIT; GRANT {1} TO {0}", names["other"], names["app"])
    assert (grant(site.spender, "none"), grant(site.spender, "app")) == ("forbidden", "ok")
    administer(site.admin, "REVOKE {} FROM {}", names["other"], names["spender"])


def test_a_function_with_an_applications_rights_lends_them_only_for_spending(site, tenant):
    function = """CREATE FUNCTION public.charge(tenant text, amount numeric) RETURNS text SECURITY DEFINER LANGUAGE sql
                  AS 'SELECT status FROM holdkeeper.adjust(tenant, amount, amount::text)';
                  ALTER FUNCTION public.charge OWNER TO {}"""
    administer(site.admin, function, site.names["app"])
    assert sql(site.reader, "SELECT charge(%s, 1), charge(%s, -1)", tenant, tenant) == [("ok", "forbidden")]
