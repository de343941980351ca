"""Queueing. A lane sends whatever has queued, at once, so a lone call waits for nobody.

A crowd of callers on several tenants is split between two batches in flight. The server then works on one while the
callers of the other prepare their next calls. On one tenant, the second batch would only wait for the first.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import TypeAlias

from holdkeeper.client.tickets import SETTINGS, Ticket
from holdkeeper.db.threads import OnDemandThread

_log = logging.getLogger("holdkeeper")

Send: TypeAlias = Callable[[list[Ticket]], list[Ticket]]  # returns the tickets which are to go first next

MOST_IN_BATCH = 256
CROWD = 16  # a smaller batch gains less from going beside another than its own commit costs
_IDLE_SECONDS = 5


def take_batch(tickets: deque[Ticket], most: int = MOST_IN_BATCH, in_flight: Mapping[str, Ticket] = {}) -> list[Ticket]:
    """The oldest tickets that can go together. A call on settings goes alone."""
    batch = [tickets.popleft()]
    if batch[0].call["op"] not in SETTINGS:
        while tickets and len(batch) < most and tickets[0].call["op"] not in SETTINGS:
            if in_flight and _would_overtake(tickets[0], in_flight):
                break
            batch.append(tickets.popleft())
    return batch


def _would_overtake(ticket: Ticket, in_flight: Mapping[str, Ticket]) -> bool:
    """The calls on one hold keep their order, as when a release follows a settle that was cancelled.

    So this waits for a result of the hold's last call in flight. An error would not do: a call can fail without being
    sent, while earlier ones are still running.
    """
    earlier = in_flight.get(ticket.call.get("hold_id", ""))
    return earlier is not None and not earlier.result


class Lane:
    """A queue, and a thread for each of one or two senders. The second only helps with a crowd."""

    def __init__(self, *senders: Send, most_in_batch: int = MOST_IN_BATCH) -> None:
        self.tickets: deque[Ticket] = deque()
        self._most_in_batch = most_in_batch
        self._taking = threading.Lock()
        self._splits = False  # whether the last batch of several calls had several tenants
        self._workers = [
            _Worker(send, least, self._can_take, self._send_batch)
            for send, least in zip(senders, (1, CROWD), strict=False)
        ]

    def put(self, ticket: Ticket) -> None:
        self.tickets.append(ticket)
        self._workers[0].wake()
        if self._splits and len(self.tickets) == CROWD:
            self._wake_second()

    def close(self) -> None:
        """End the threads as soon as they are idle. A ticket that comes later is still sent."""
        for worker in self._workers:
            worker.close()

    def _wake_second(self) -> None:
        with suppress(RuntimeError):  # with no thread to be had, the first worker sends them all
            self._workers[-1].wake()

    def _in_flight(self) -> Mapping[str, Ticket]:
        """The other worker's calls, by hold. Only a worker that has no batch of its own may ask."""
        return self._workers[0].by_hold or self._workers[-1].by_hold

    def _can_take(self, least: int) -> bool:
        if least == CROWD and not self._splits:
            return False
        with suppress(IndexError):  # the other worker has just taken them
            return len(self.tickets) >= least and not _would_overtake(self.tickets[0], self._in_flight())
        return False

    def _send_batch(self, worker: "_Worker") -> None:
        with self._taking:
            if not self._can_take(worker.least):
                return
            callers = len(self.tickets) + len(self._in_flight())
            share = max(-(-callers // len(self._workers)), 2 * CROWD - 1) if self._splits else callers
            batch = take_batch(self.tickets, min(share, self._most_in_batch), self._in_flight())
            worker.by_hold = {ticket.call["hold_id"]: ticket for ticket in batch if "hold_id" in ticket.call}
        if self._splits and len(self.tickets) >= CROWD:
            self._wake_second()
        unanswered: list[Ticket] = []
        try:
            unanswered = worker.send(batch)
        except Exception:  # this batch's callers time out, but the thread must go on for later ones
            _log.exception("A batch of calls met an error.")
        with self._taking:
            if len(batch) > 1:
                self._splits = len({ticket.result.get("tenant") for ticket in batch}) > 1
            self.tickets.extendleft(reversed(unanswered))
            worker.by_hold = {}
        if self.tickets:
            self._workers[0].wake()


class _Worker:
    """A thread that sends batches while at least `least` tickets can go, and stays a while for more."""

    def __init__(
        self, send: Send, least: int, can_take: Callable[[int], bool], send_batch: Callable[["_Worker"], None]
    ) -> None:
        self.send = send
        self.least = least
        self.by_hold: dict[str, Ticket] = {}  # the last call on each hold of its batch in flight
        self._has_work = partial(can_take, least)
        self._send_batch = send_batch
        self._asleep = threading.Lock()  # released to wake the thread; unlike a condition, no caller ever holds it
        self._is_closed = False
        self._thread = OnDemandThread("lane", self._has_work, self._serve)

    def wake(self) -> None:
        self._end_sleep()
        self._thread.wake()

    def close(self) -> None:
        self._is_closed = True
        self._end_sleep()

    def _end_sleep(self) -> None:
        if self._asleep.locked():
            with suppress(RuntimeError):  # another caller was first
                self._asleep.release()

    def _serve(self) -> None:
        while self._has_work() or (not self._is_closed and self._asleep.acquire(timeout=_IDLE_SECONDS)):
            self._send_batch(self)
