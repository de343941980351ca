"""How a lane shares a crowd between its two senders."""

import queue
import threading

import pytest
from support import wait_until

from holdkeeper.client.lane import CROWD, Lane
from holdkeeper.client.tickets import Ticket


@pytest.fixture
def sent():
    """Each batch that is in flight, with the event that ends it."""
    return queue.Queue()


@pytest.fixture
def lane(sent):
    def send(batch):
        sent.put(([ticket.call["hold_id"] for ticket in batch], answered := threading.Event()))
        answered.wait(60)
        return []

    opened = Lane(send, send)
    yield opened
    opened.close()


def put(lane, hold_ids):
    for hold_id in hold_ids:
        lane.put(Ticket({"op": "settle", "hold_id": hold_id}))


def test_a_crowd_goes_beside_a_batch_in_flight_but_no_call_overtakes_one_on_its_hold(lane, sent):
    put(lane, ["first"])
    _, first_answered = sent.get(timeout=60)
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
