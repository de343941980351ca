"""References, late settles, refunds, and the records that they leave."""

from datetime import timedelta

import pytest
from support import sql
from support.books import audit_kinds, expire, figures, problems, spend, utc

from holdkeeper import Conflict, Hold, OverBudget
from holdkeeper.testing import set_clock


def test_a_hold_reads_the_same_from_every_call_and_renews_after_its_lapse(ledger):
    noon = utc("2026-05-15 12:00")
    set_clock(ledger, noon)
    hold = ledger.reserve("acme", 3, ttl=60, reference="job", metadata={"model": "m"})
    lease_end = noon + timedelta(seconds=60)
    assert hold == Hold(hold.id, "acme", (), "job", 3, 0, "held", noon, 0, lease_end, False, None, None, {"model": "m"})
    assert hold == ledger.get(str(hold.id)) == ledger.find("acme", "job")
    set_clock(ledger, noon + timedelta(seconds=90))
    assert (ledger.get(hold.id).lapsed, ledger.get(hold.id).age_seconds) == (True, 90)
    assert ledger.heartbeat(hold.id).expires_at == noon + timedelta(seconds=150)
    assert ledger.run_tick().holds_processed == 0


def test_no_clock_closes_a_hold_without_a_lease(ledger, caller):
    hold = caller.reserve("acme", 3, ttl=None)
    assert caller.heartbeat(hold.id).expires_at is None
    set_clock(ledger, utc("2099-01-01"))
    assert ledger.run_tick().holds_processed == 0
    assert figures(caller) == (0, 3, 97)


def test_a_reference_with_another_amount_or_other_budgets_is_a_conflict(ledger, caller):
    ledger.set_budget("other", cap=100)
    hold = caller.reserve("acme", 100, ttl=60, reference="job")
    assert caller.reserve("acme", "100.0", ttl=60, reference="job").replayed  # though there is no room
    caller.resize(hold.id, 20)
    assert caller.reserve("acme", 100, ttl=60, reference="job").amount == 20
    with pytest.raises(Conflict, match="for 100, not 20"):
        caller.reserve("acme", 20, ttl=60, reference="job")
    with pytest.raises(Conflict, match="other budgets"):
        caller.reserve("acme", 100, ttl=60, reference="job", also=["other"])
    assert (figures(caller), figures(caller, "other")) == ((0, 20, 80), (0, 0, 100))


def test_each_tenant_and_each_kind_of_call_has_its_own_references(ledger):
    for tenant in ("one", "two"):
        ledger.set_budget(tenant, prepaid=True)
        ledger.grant(tenant, 10, reference="same")
        ledger.adjust(tenant, 1, reference="same")
        ledger.refund(spend(ledger, 5, tenant, reference="same").id, 2, reference="same")
        assert figures(ledger, tenant) == (4, 0, 6)


def test_a_refused_reserve_leaves_its_reference_free(caller):
    with pytest.raises(OverBudget):
        caller.reserve("acme", 101, ttl=60, reference="job")
    assert not caller.reserve("acme", 1, ttl=60, reference="job").replayed


def test_raising_an_estimate_needs_room_for_the_difference(caller):
    hold = caller.reserve("acme", 60, ttl=60)
    with pytest.raises(OverBudget, match="too little for 41"):
        caller.resize(hold.id, 101)
    caller.resize(hold.id, 100)
    assert figures(caller) == (0, 100, 0)


def test_a_settle_after_expiry_is_recorded_once(ledger, caller):
    hold = caller.reserve("acme", 30, ttl=60)
    expire(ledger, hold)
    for replayed in (False, True):
        assert caller.settle(hold.id, 12).replayed is replayed
        assert figures(caller) == (12, 0, 88)


def test_an_adjustment_is_signed_needs_no_room_and_counts_once(ledger):
    assert ledger.adjust("acme", 120, reference="a", note="missed invoice").available == -20
    assert ledger.adjust("acme", 120, reference="a").replayed
    with pytest.raises(Conflict):
        ledger.adjust("acme", 12, reference="a")
    assert ledger.adjust("acme", -30, reference="b").spent == 90


def test_refunds_give_back_at_most_what_was_charged(ledger):
    hold, other = spend(ledger, 10), spend(ledger, 20)
    assert not ledger.refund(hold.id, 4, reference="a").replayed
    assert ledger.refund(hold.id, 4, reference="a").replayed
    for id, amount, reference in [(hold.id, 5, "a"), (other.id, 4, "a"), (hold.id, 7, "b")]:
        with pytest.raises(Conflict):
            ledger.refund(id, amount, reference=reference)
    assert figures(ledger) == (26, 0, 74)
    assert ledger.refund(hold.id, reference="b").charged == 10
    assert ledger.settle(hold.id, 10).replayed
    assert figures(ledger) == (20, 0, 80)


@pytest.mark.parametrize(("actual", "spent"), [(10, 0), (4, 0), (15, 5)])
def test_a_late_settle_neither_bills_a_refund_again_nor_takes_the_cost_below_zero(ledger, url, actual, spent):
    hold = ledger.progress(ledger.reserve("acme", 30, ttl=60).id, 10)
    expire(ledger, hold)
    ledger.refund(hold.id, reference="sorry")
    ledger.settle(hold.id, actual)
    assert figures(ledger) == (spent, 0, 100 - spent)
    assert problems(url) == []


def test_a_repeated_refund_of_everything_leaves_a_later_charge_alone(ledger):
    hold = ledger.release(ledger.reserve("acme", 30, ttl=60).id)
    ledger.refund(hold.id, reference="sorry")
    ledger.settle(hold.id, 7)
    assert ledger.refund(hold.id, reference="sorry").replayed
    assert figures(ledger) == (7, 0, 93)


def test_the_charges_view_has_each_charge_once(ledger, url):
    noon = utc("2026-05-15 12:00")
    set_clock(ledger, noon)
    ledger.set_budget("key", cap=None, also=["acme"])
    hold = ledger.reserve("key", 30, ttl=60, reference="job")
    ledger.progress(hold.id, 10)
    ledger.settle(hold.id, 7)
    ledger.refund(hold.id, 2, reference="sorry")
    ledger.adjust("acme", 4, reference="fee")
    ledger.release(ledger.reserve("key", 30, ttl=60).id)
    assert sql(
        url, "SELECT at, tenant_id, also, amount, kind, hold_id, reference FROM holdkeeper.charges ORDER BY 4"
    ) == [
        (noon, "key", ["acme"], -3, "settle", hold.id, "job"),
        (noon, "key", ["acme"], -2, "refund", hold.id, "sorry"),
        (noon, "acme", [], 4, "adjust", None, "fee"),
        (noon, "key", ["acme"], 10, "progress", hold.id, "job"),
    ]


def test_each_change_writes_one_record_and_heartbeats_and_replays_write_none(ledger, caller, url):
    hold, other = (caller.reserve(name, 1, ttl=60, reference="secret") for name in ["acme"] * 2)
    assert hold.id == other.id
    other = caller.reserve("acme", 1, ttl=60, metadata={"secret": "secret"})
    ledger.set_budget("wallet", prepaid=True)
    for call in (
        lambda: caller.heartbeat(hold.id),
        lambda: caller.resize(hold.id, 20),
        lambda: caller.progress(hold.id, 5),
        lambda: caller.settle(hold.id, 7),
        lambda: ledger.refund(hold.id, reference="secret", note="secret"),
        lambda: ledger.refund(hold.id),  # nothing is left
        lambda: caller.release(other.id, "secret"),
        lambda: ledger.adjust("acme", 1, reference="secret", note="secret"),
        lambda: ledger.grant("wallet", 1, reference="secret"),
    ):
        call()
        call()
    assert audit_kinds(url) == [
        "budget_set",
        "hold_reserved",
        "hold_reserved",
        "hold_resized",
        "hold_progressed",
        "hold_settled",
        "hold_refunded",
        "hold_released",
        "spend_adjusted",
    ]
    assert audit_kinds(url, "wallet") == ["budget_set", "credit_granted"]
    assert sql(url, "SELECT seq FROM holdkeeper.audit record WHERE record::text ~ 'secret'") == []


def test_a_hold_inserted_by_hand_counts_once_its_tenant_has_a_budget(ledger, url):
    insert = "INSERT INTO cost_ledger_hold (tenant_id, estimated_usd, expires_at) VALUES ('new', 5, NULL) RETURNING id"
    [(settled,)], _ = sql(url, insert), sql(url, insert)
    ledger.settle(settled, 2)
    assert ledger.set_budget("new", cap=10).available == 3
    assert problems(url) == []
