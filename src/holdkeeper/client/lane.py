"""Queueing. A lane sends one batch at a time: whatever has queued, at once, so a lone call waits for nobody."""

import logging
import threading
from collections import deque
from collections.abc import Callable

from holdkeeper.client.tickets import SETTINGS, Ticket
from holdkeeper.db.threads import start_thread

_log = logging.getLogger("holdkeeper")

MOST_IN_BATCH = 256
_IDLE_SECONDS = 5


def take_batch(tickets: deque[Ticket], most: int = MOST_IN_BATCH) -> list[Ticket]:
    """The oldest tickets that can go together. A call on settings goes alone."""
    batch = [tickets.popleft()]
    if batch[0].call["op"] not in SETTINGS:
        while tickets and len(batch) < most and tickets[0].call["op"] not in SETTINGS:
            batch.append(tickets.popleft())
    return batch


class Lane:
    """A queue, and a thread that gives its batches to `send`. That returns the tickets which are to go first next."""

    def __init__(self, send: Callable[[list[Ticket]], list[Ticket]], most_in_batch: int = MOST_IN_BATCH) -> None:
        self._send = send
        self._most_in_batch = most_in_batch
        self._lock = threading.RLock()
        self._has_tickets = threading.Condition(self._lock)
        self._has_thread = False
        self._is_closed = False
        self.tickets: deque[Ticket] = deque()

    def put(self, ticket: Ticket) -> None:
        with self._lock:
            if not self._has_thread:
                start_thread("lane", self._serve)
                self._has_thread = True
            elif not self.tickets:
                self._has_tickets.notify()
            self.tickets.append(ticket)

    def close(self) -> None:
        """End the thread as soon as it is idle. A ticket that comes later is still sent."""
        with self._lock:
            self._is_closed = True
            self._has_tickets.notify()

    def _serve(self) -> None:
        unanswered: list[Ticket] = []
        while True:
            with self._lock:
                self.tickets.extendleft(reversed(unanswered))
                if not self.tickets and not self._is_closed:
                    self._has_tickets.wait(_IDLE_SECONDS)
                if not self.tickets:
                    self._has_thread = False
                    return
                batch = take_batch(self.tickets, self._most_in_batch)
            try:
                unanswered = self._send(batch)
            except Exception:  # this batch's callers time out, but the thread must go on for later ones
                _log.exception("A batch of calls met an error.")
                unanswered = []
