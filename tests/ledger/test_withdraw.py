"""The call by which a client takes back a reserve whose caller has gone."""

from uuid import uuid4

import pytest
from support.books import apply, expire, figures, problems


@pytest.fixture
def send(ledger, connect, url):
    """Sends calls about the reference `job` as one batch. By default they have the id that its reserve chose."""
    connection, chosen = connect(autocommit=True), uuid4()
    common = {"tenant": "acme", "reference": "job", "hold_id": chosen}
    fields = {"reserve": common | {"amount": 7, "ttl_seconds": 60}, "withdraw": common}

    def sent(*ops, **changed):
        return apply(connection, [{"op": op} | fields[op] | changed for op in ops])

    yield sent
    assert problems(url) == []


@pytest.mark.parametrize("has_expired", [False, True])
def test_it_frees_the_money_and_the_reference_and_is_safe_to_repeat(ledger, send, has_expired):
    ledger.set_budget("team", cap=10)
    ledger.set_budget("acme", also=["team"])
    send("reserve", "reserve")
    first = ledger.find("acme", "job")
    if has_expired:
        expire(ledger, first)
    ledger.set_budget("acme", also=[])
    assert [result["status"] for result in send("withdraw", "withdraw")] == ["ok", "ok"]
    closed = ledger.get(first.id)
    assert (closed.state, closed.refund_reason) == (
        ("expired", "tick_expired") if has_expired else ("refunded", "cancelled")
    )

    fresh = ledger.reserve("acme", 3, ttl=60, reference="job")
    send("withdraw")
    assert (fresh.replayed, ledger.get(fresh.id).state) == (False, "held")
    assert (figures(ledger), figures(ledger, "team")) == ((0, 3, 97), (0, 0, 10))


def test_a_reserve_later_in_its_batch_takes_a_fresh_hold(ledger, connect, send):
    [first] = send("reserve")
    named = {"tenant": "acme", "reference": "job"}
    calls = [named | {"op": "withdraw", "hold_id": first["hold_id"]}, named | {"op": "reserve", "amount": 2}]
    _, fresh = apply(connect(autocommit=True), calls)
    assert (fresh["status"], fresh["hold_id"]) == ("ok", str(ledger.find("acme", "job").id))
    assert figures(ledger) == (0, 2, 98)


@pytest.mark.parametrize("use", ["reserve", "heartbeat", "progress"])
def test_a_hold_that_another_caller_has_used_stays(ledger, send, use):
    [first] = send("reserve")
    {
        "reserve": lambda: ledger.reserve("acme", 7, ttl=60, reference="job"),
        "heartbeat": lambda: ledger.heartbeat(first["hold_id"]),
        "progress": lambda: ledger.progress(first["hold_id"], 0),
    }[use]()
    send("reserve", "withdraw")
    assert ledger.find("acme", "job").state == "held"


def test_a_reserve_that_never_applied_leaves_nothing_to_withdraw(ledger, send):
    assert [result["status"] for result in send("withdraw")] == ["ok"]
    assert figures(ledger) == (0, 0, 100)
