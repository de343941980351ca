"""Holds that are inserted with plain SQL."""

from decimal import Decimal

import psycopg
import pytest
from support import sql
from support.holds import seed
from support.sweeping import assert_expired_once, chain, counts, tick

from holdkeeper import Ledger, OverBudget, UnknownTenant

INSERT = "INSERT INTO cost_ledger_hold (tenant_id, estimated_usd, expires_at)"


@pytest.fixture
def ledger(url):
    with Ledger(url) as ledger:
        yield ledger


def test_a_hold_for_a_tenant_without_a_budget_is_audited_and_swept(url, ledger):
    [(id,)] = sql(url, f"{INSERT} VALUES ('stranger', 0.0085, now() - interval '10 s') RETURNING id")
    assert counts(tick(url)) == (1, 1, 0)
    assert_expired_once(url, [id])
    reserved = chain(url)[0]["extra"]
    assert (reserved["kind"], reserved["hold_id"], reserved["amount_usd"]) == ("ai.hold_reserved", str(id), "0.0085")
    with pytest.raises(UnknownTenant):
        ledger.reserve("stranger", 1, ttl=60)


def test_it_counts_against_a_budget_that_is_made_later(url, ledger):
    seed(url, 2, tenant="acme", amount=4, lapsed=-600)
    ledger.set_budget("acme", cap=10)
    with pytest.raises(OverBudget) as refusal:
        ledger.reserve("acme", 3, ttl=60)
    assert refusal.value.held == 8


def test_it_counts_against_linked_budgets_past_their_caps_and_can_be_settled(url, ledger):
    ledger.set_budget("team", cap=5)
    ledger.set_budget("key", cap=5, also=["team"])
    [(id,)] = sql(url, f"{INSERT} VALUES ('key', 7, NULL) RETURNING id")
    assert counts(tick(url)) == (0, 0, 0)
    assert [ledger.balance(name).available for name in ("key", "team")] == [-2, -2]
    ledger.settle(id, 1)
    assert [ledger.balance(name).available for name in ("key", "team")] == [4, 4]


def test_copy_counts_each_hold_and_a_rollback_counts_none(url, ledger):
    ledger.set_budget("acme", cap=10)
    with psycopg.connect(url) as connection:
        connection.execute(f"{INSERT} VALUES ('acme', 5, now())")
        connection.rollback()
        with connection.cursor().copy("COPY holdkeeper.hold (tenant_id, estimated_usd, state) FROM STDIN") as copy:
            copy.write("acme\t1\theld\nacme\t0.0000000000005\theld\nacme\t3\trefunded\n")
    assert ledger.balance("acme").held == Decimal("1.000000000001")
    assert len(chain(url, "ai.hold_reserved", seal=True)) == 2


def test_a_bad_value_is_refused_by_its_columns_name(url):
    bad_values = {
        "tenant_id": ["", "x" * 256, None],
        "idempotency_key": [""],
        "estimated_usd": ["-1", "NaN", "Infinity", "1e15", None],
        "state": ["open"],
        "charged": ["500"],
        "expires_at": ["infinity", "-infinity"],
        "created_at": ["-infinity"],
    }
    for column, values in bad_values.items():
        for value in values:
            row = {"tenant_id": "acme", "estimated_usd": "1", column: value}
            insert = f"INSERT INTO cost_ledger_hold ({', '.join(row)}) VALUES ({', '.join(['%s'] * len(row))})"
            with pytest.raises(psycopg.IntegrityError, match=f"^{column}"):
                sql(url, insert, *row.values())
    assert chain(url, seal=True) == []


def test_a_hold_that_was_updated_by_hand_is_still_swept(url):
    ids = seed(url, lapsed=-600)
    sql(url, "UPDATE cost_ledger_hold SET expires_at = '-infinity', tenant_id = 'renamed'")
    assert list(tick(url).expired_hold_ids) == ids
    assert len(chain(url, "ai.hold_expired")) == 1
