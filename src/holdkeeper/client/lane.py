"""Queueing. A lane sends whatever has queued, at once, so a lone call waits for nobody."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TypeAlias

from holdkeeper.client.tickets import SETTINGS, Ticket
from holdkeeper.db.threads import OnDemandThread

_log = logging.getLogger("holdkeeper")

Send: TypeAlias = Callable[[list[Ticket]], list[Ticket]]  # returns the tickets which are to go first next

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
    """A queue, and a thread that sends it in order, one batch at a time. The thread stays a while for more."""

    def __init__(self, send: Send, most_in_batch: int = MOST_IN_BATCH) -> None:
        self.tickets: deque[Ticket] = deque()
        self._send = send
        self._most_in_batch = most_in_batch
        self._asleep = threading.Lock()  # released to wake the thread; unlike a condition, no caller ever holds it
        self._is_closed = False
        self._thread = OnDemandThread("lane", self.tickets.__len__, self._serve)

    def put(self, ticket: Ticket) -> None:
        self.tickets.append(ticket)
        self._end_sleep()
        self._thread.wake()

    def close(self) -> None:
        """End the thread as soon as it is idle. A ticket that comes later is still sent."""
        self._is_closed = True
        self._end_sleep()

    def _end_sleep(self) -> None:
        if self._asleep.locked():
            with suppress(RuntimeError):  # another caller was first
                self._asleep.release()

    def _serve(self) -> None:
        while self.tickets or (not self._is_closed and self._asleep.acquire(timeout=_IDLE_SECONDS)):
            if not self.tickets:
                continue
            try:
                self.tickets.extendleft(reversed(self._send(take_batch(self.tickets, self._most_in_batch))))
            except Exception:  # this batch's callers time out, but the thread must go on for later ones
                _log.exception("A batch of calls met an error.")
