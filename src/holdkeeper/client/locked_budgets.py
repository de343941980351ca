"""Fairness. A budget in someone's long transaction delays only its own callers.

Their calls step out of the lane, and wait for that budget on a thread and a connection of their own. Polling would do
for one long transaction, but a budget that short transactions queue for is never found free, so they join that queue.
"""

import threading
from collections import deque
from collections.abc import Callable

from holdkeeper.client.lane import take_batch
from holdkeeper.client.sender import Busy, Sender
from holdkeeper.client.tickets import Ticket
from holdkeeper.db.threads import PolledSet, start_thread

MOST_WAITED_FOR = 4  # beyond that, budgets take turns, and are polled in between
_POLL_SECONDS = 0.05


class LockedBudgets:
    def __init__(self, sender_for: Callable[[str], Sender], requeue: Callable[[Ticket], None]) -> None:
        self._sender_for = sender_for
        self._requeue = requeue
        self._lock = threading.RLock()
        self._waiting: dict[str, deque[Ticket]] = {}
        self._is_turn_wanted = False
        self._polled = PolledSet("polling", _POLL_SECONDS, self._poll)

    def take(self, busy: Busy) -> None:
        for budget, tickets in sorted(busy.items(), key=lambda item: item[1][0].turns):
            if budget is None or not self._wait_for(budget, tickets):
                self._poll_for(tickets)

    def _wait_for(self, budget: str, tickets: list[Ticket]) -> bool:
        with self._lock:
            if budget not in self._waiting:
                if len(self._waiting) == MOST_WAITED_FOR:
                    self._is_turn_wanted = True
                    return False
                start_thread("waiting", lambda: self._serve(budget))
                self._waiting[budget] = deque()
            self._waiting[budget].extend(tickets)
            return True

    def _serve(self, budget: str) -> None:
        sender = self._sender_for(budget)
        while True:
            with self._lock:
                batch = take_batch(self._waiting[budget])
            for ticket in batch:
                ticket.turns += 1
            # A server that is full gives no extra connection, but the lane's may still work.
            self._poll_for(sender.send(batch))
            with self._lock:
                if self._is_turn_wanted or not self._waiting[budget]:
                    self._is_turn_wanted = False
                    left = list(self._waiting.pop(budget))
                    break
        self._poll_for(left)

    def _poll_for(self, tickets: list[Ticket]) -> None:
        for ticket in tickets:
            ticket.was_busy = True
            self._polled.add(ticket)

    def _poll(self, ticket: Ticket, now: float) -> None:
        self._polled.discard(ticket)
        self._requeue(ticket)
