"""Every cell of the table of hold states. Each hold is for 30, and has been charged 5 by the time it is asked."""

import json

import pytest
from support import sql
from support.books import audit_kinds, expire, figures

from holdkeeper import Conflict, HoldClosed

WITHOUT_SETTLE = {
    "released": "refunded",
    "expired": "expired",
    "policy_released": "refunded",
    "policy_settled": "reconciled",
}
AFTER_SETTLE = {"settled": "reconciled"} | {f"{way}+settled": state for way, state in WITHOUT_SETTLE.items()}
CLOSED = WITHOUT_SETTLE | AFTER_SETTLE


@pytest.fixture
def url(module_url):
    return module_url


def version(url, hold):
    return sql(url, "SELECT version FROM holdkeeper.holds WHERE hold_id = %s", hold.id)[0][0]


def verdict(url, hold, op, amount=None, seen_version=None):
    seen = version(url, hold) if seen_version is None else seen_version
    verdicts = json.dumps(
        [{"op": op, "hold_id": str(hold.id), "amount": amount, "seen_version": seen, "policy": "test"}]
    )
    [([answer],)] = sql(url, "CALL holdkeeper.submit('verdicts', %s, NULL, NULL, NULL)", verdicts)
    return answer["status"]


@pytest.fixture
def hold(ledger, url, tenant, way):
    hold = ledger.progress(ledger.reserve(tenant, 30, ttl=600, reference="job").id, 5)
    steps = {
        "open": lambda: None,
        "released": lambda: ledger.release(hold.id),
        "expired": lambda: expire(ledger, hold),
        "policy_released": lambda: verdict(url, hold, "release"),
        "policy_settled": lambda: verdict(url, hold, "settle", 5),
        "settled": lambda: ledger.settle(hold.id, 5),
    }
    for step in way.split("+"):
        steps[step]()
    hold = ledger.get(hold.id)
    assert hold.state == CLOSED.get(way, "held")
    return hold


@pytest.fixture
def books(ledger, url, hold):
    """Reads all that a call with no effect must leave alone."""
    return lambda: (
        sql(url, "SELECT * FROM cost_ledger_hold WHERE tenant_id = %s", hold.tenant),
        figures(ledger, hold.tenant),
        audit_kinds(url, hold.tenant),
    )


@pytest.mark.parametrize("way", ["open"])
class TestOpen:
    def test_the_same_reserve_is_a_replay_and_renews(self, caller, hold, tenant):
        again = caller.reserve(tenant, 30, ttl=600, reference="job")
        assert (again.id, again.replayed) == (hold.id, True)
        assert again.expires_at > hold.expires_at
        assert figures(caller, tenant) == (5, 25, 70)

    def test_a_heartbeat_renews(self, caller, hold, tenant):
        assert caller.heartbeat(hold.id).expires_at > hold.expires_at
        assert figures(caller, tenant) == (5, 25, 70)

    @pytest.mark.parametrize(("amount", "held"), [(100, 95), (10, 5), (2, 0)])
    def test_a_resize_applies(self, caller, hold, tenant, amount, held):
        assert caller.resize(hold.id, amount).amount == amount
        assert figures(caller, tenant) == (5, held, 95 - held)

    @pytest.mark.parametrize(("total", "spent", "held"), [(12, 12, 18), (5, 5, 25), (1, 5, 25), (140, 140, 0)])
    def test_progress_charges_what_is_new_and_renews(self, caller, hold, tenant, total, spent, held):
        after = caller.progress(hold.id, total)
        assert (after.state, after.charged) == ("held", spent)
        assert after.expires_at > hold.expires_at
        assert figures(caller, tenant) == (spent, held, 100 - spent - held)

    @pytest.mark.parametrize("actual", [0, 12, 140])
    def test_a_settle_reconciles_at_any_cost(self, caller, url, hold, tenant, actual):
        after = caller.settle(hold.id, actual)
        assert (after.state, after.charged, after.replayed) == ("reconciled", actual, False)
        assert figures(caller, tenant) == (actual, 0, 100 - actual)
        stored = sql(url, "SELECT actual_usd, reconciled_at FROM cost_ledger_hold WHERE id = %s", hold.id)
        assert stored == [(actual, after.settled_at)]

    def test_a_release_keeps_only_the_progress(self, caller, hold, tenant):
        after = caller.release(hold.id, "provider down")
        assert (after.state, after.refund_reason) == ("refunded", "provider down")
        assert figures(caller, tenant) == (5, 0, 95)

    def test_a_refund_is_a_conflict(self, ledger, hold, books):
        before = books()
        with pytest.raises(Conflict, match="still open"):
            ledger.refund(hold.id, reference="r")
        assert books() == before

    @pytest.mark.parametrize(
        ("op", "amount", "state", "reason", "spent"),
        [("release", None, "refunded", "policy", 5), ("settle", 9, "reconciled", None, 9)],
    )
    def test_a_policys_decision_applies(self, ledger, url, hold, tenant, op, amount, state, reason, spent):
        assert verdict(url, hold, op, amount) == "ok"
        after = ledger.get(hold.id)
        assert (after.state, after.refund_reason) == (state, reason)
        assert figures(ledger, tenant) == (spent, 0, 100 - spent)

    def test_a_policys_decision_is_void_once_the_hold_has_changed(self, caller, url, hold, books):
        for change in (caller.heartbeat, lambda id: caller.resize(id, 31), lambda id: caller.progress(id, 6)):
            seen = version(url, hold)
            change(hold.id)
            before = books()
            assert verdict(url, hold, "release", seen_version=seen) == "changed"
            assert books() == before


@pytest.mark.parametrize("way", CLOSED)
class TestClosedInAnyWay:
    def test_reserve_heartbeat_and_resize_are_refused_and_release_changes_nothing(self, caller, hold, tenant, books):
        before = books()
        with pytest.raises(HoldClosed, match=hold.state):
            caller.reserve(tenant, 30, ttl=600, reference="job")
        with pytest.raises(HoldClosed):
            caller.heartbeat(hold.id)
        with pytest.raises(HoldClosed):
            caller.resize(hold.id, 40)
        assert caller.release(hold.id, "again").state == hold.state
        assert books() == before

    def test_a_policys_decision_finds_it_closed(self, url, hold, books):
        before = books()
        assert verdict(url, hold, "release") == verdict(url, hold, "settle", 9) == "already_closed"
        assert books() == before

    def test_a_refund_applies(self, ledger, hold, tenant):
        after = ledger.refund(hold.id, 2, reference="r")
        assert (after.state, after.charged) == (hold.state, 5)
        assert figures(ledger, tenant) == (3, 0, 97)


@pytest.mark.parametrize("way", WITHOUT_SETTLE)
class TestClosedWithoutASettle:
    def test_progress_is_charged_and_renews_nothing(self, caller, hold, tenant):
        for total in (8, 8, 6):
            after = caller.progress(hold.id, total)
            assert (after.state, after.charged, after.expires_at) == (hold.state, 8, hold.expires_at)
            assert figures(caller, tenant) == (8, 0, 92)

    @pytest.mark.parametrize("actual", [2, 40])
    def test_a_settle_is_recorded_late_and_the_state_stays(self, caller, hold, tenant, actual):
        after = caller.settle(hold.id, actual)
        assert (after.state, after.charged, after.replayed) == (hold.state, actual, False)
        assert after.settled_at is not None
        assert figures(caller, tenant) == (actual, 0, 100 - actual)


@pytest.mark.parametrize("way", AFTER_SETTLE)
def test_after_a_settle_progress_changes_nothing_and_only_the_same_settle_is_a_replay(caller, hold, books):
    before = books()
    assert caller.progress(hold.id, 20).charged == 5
    assert caller.settle(hold.id, "5.00").replayed
    with pytest.raises(Conflict, match="settled at 5, not 6"):
        caller.settle(hold.id, 6)
    assert books() == before
