"""How a lane shares a crowd between its two senders."""

import queue
import threading

import pytest
from support import wait_until

from holdkeeper.client.lane import CROWD, Lane
from holdkeeper.client.tickets import Ticket
from holdkeeper.db import threads


@pytest.fixture
def sent():
    """Each batch that is in flight, with the event that ends it."""
    return queue.Queue()


@pytest.fixture
def lane(sent):
    def send(batch):
        sent.put(([ticket.call["hold_id"] for ticket in batch], answered := threading.Event()))
        answered.wait(60)
        for ticket in batch:
            ticket.result = {"tenant": ticket.call["hold_id"].partition(":")[0]}
        return []

    opened = Lane(send, send)
    yield opened
    opened.close()


def put(lane, hold_ids):
    for hold_id in hold_ids:
        lane.put(Ticket({"op": "settle", "hold_id": hold_id}))


def send_one_after(lane, sent, hold_ids):
    """Have these answered as one batch, and then "first" be in flight. Returns the event that ends that."""
    put(lane, ["earlier"])
    for later in (hold_ids, ["first"]):
        _, answered = sent.get(timeout=60)
        put(lane, later)
        answered.set()
    return sent.get(timeout=60)[1]


def test_a_crowd_on_one_tenant_goes_as_one_batch(lane, sent):
    first_answered = send_one_after(lane, sent, ["acme:1", "acme:2"])
    put(lane, crowd := [f"acme:{number}" for number in range(4 * CROWD)])
    first_answered.set()
    batch, answered = sent.get(timeout=60)
    answered.set()
    assert batch == crowd


def test_a_crowd_goes_beside_a_batch_in_flight_but_no_call_overtakes_one_on_its_hold(lane, sent):
    first_answered = send_one_after(lane, sent, ["acme:1", "other:2"])
    crowd = [str(number) for number in range(CROWD - 1)]
    put(lane, [*crowd, "first", *crowd, "last"])
    beside, beside_answered = sent.get(timeout=60)
    assert beside == crowd
    beside_answered.set()
    wait_until(lambda: not lane._workers[1].by_hold)
    assert sent.empty()

    first_answered.set()
    rest, rest_answered = sent.get(timeout=60)
    rest_answered.set()
    assert rest == ["first", *crowd, "last"]


def test_no_call_overtakes_one_on_its_hold_when_a_call_between_them_has_failed(lane, sent):
    first_answered = send_one_after(lane, sent, ["acme:1", "other:2"])
    crowd = [str(number) for number in range(CROWD - 2)]
    cancelled = Ticket({"op": "resize", "hold_id": "job"})
    cancelled.is_done, cancelled.error = True, Exception("The call was withdrawn.")
    put(lane, [*crowd, "job"])
    lane.put(cancelled)
    _, beside_answered = sent.get(timeout=60)
    put(lane, ["job"])
    first_answered.set()
    wait_until(lambda: not lane._workers[0].by_hold.get("first"))
    assert not lane._can_take(1) and len(lane.tickets) == 1

    beside_answered.set()
    rest, rest_answered = sent.get(timeout=60)
    rest_answered.set()
    assert rest == ["job"]


def test_a_crowd_is_sent_though_the_second_thread_cannot_be_started(lane, sent, monkeypatch):
    def refuse(*_):
        raise RuntimeError("can't start new thread")

    answered = send_one_after(lane, sent, ["acme:1", "other:2"])
    monkeypatch.setattr(threads, "start_thread", refuse)
    put(lane, crowd := [str(number) for number in range(4 * CROWD)])
    arrived = []
    while len(arrived) < len(crowd):
        answered.set()
        batch, answered = sent.get(timeout=10)
        arrived += batch
    answered.set()
    assert arrived == crowd
