"""Fairness. A budget in someone's long transaction delays only its own callers.

Their calls leave the lane for a line of that budget's own. A few threads take the lines in turn, and wait for the lock
in the server, because a budget that short transactions queue for is never found free. Between its turns, a line sends
one call through the lane now and then, to see whether the lock has gone.
"""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from holdkeeper.client.lane import MOST_IN_BATCH, take_batch
from holdkeeper.client.sender import Busy, Sender
from holdkeeper.client.tickets import Ticket
from holdkeeper.db.threads import PolledSet, start_thread

_log = logging.getLogger("holdkeeper")

MOST_WAITED_FOR = 4  # at one time
_POLL_SECONDS = 0.05


@dataclass(eq=False)
class _Line:
    budget: str
    tickets: deque[Ticket] = field(default_factory=deque)  # oldest first
    has_turn: bool = False
    last_turn_at: float = -math.inf
    probe: Ticket | None = None  # the call that is trying the lane


class LockedBudgets:
    """`admit` is given new tickets and the number that wait already, and returns those that may wait too."""

    def __init__(
        self,
        new_sender: Callable[[], Sender],
        requeue: Callable[[Ticket], None],
        admit: Callable[[list[Ticket], int], list[Ticket]],
    ) -> None:
        self._free_senders = [new_sender() for _ in range(MOST_WAITED_FOR)]
        self._requeue = requeue
        self._admit = admit
        self._lock = threading.RLock()
        self._lines: dict[str, _Line] = {}
        self._probed = PolledSet("probing", _POLL_SECONDS, self._probe)
        self._paused = PolledSet("pausing", _POLL_SECONDS, self._resume)

    def take(self, busy: Busy) -> None:
        for budget, tickets in busy.items():
            if budget is None:
                self._pause(tickets)
            else:
                self._line_up(budget, tickets)

    def _line_up(self, budget: str, tickets: list[Ticket]) -> None:
        if budget in self._lines:  # a budget that is locked only for a moment is not refused for the others' sake
            waiting = sum(len(line.tickets) for line in list(self._lines.values()))
            tickets = self._admit(tickets, waiting)
        with self._lock:
            for ticket in tickets:
                # A probe comes back to its own line, or to that of another of its budgets.
                if (earlier := self._lines.get(ticket.waited_for or "")) and earlier.probe is ticket:
                    earlier.probe = None
                ticket.waited_for = budget
            line = self._lines.setdefault(budget, _Line(budget))
            if tickets and line.tickets and tickets[0].deadline <= line.tickets[0].deadline:
                line.tickets.extendleft(reversed(tickets))
            else:
                line.tickets.extend(tickets)
            self._probed.add(line)
            if self._free_senders and not line.has_turn:
                with suppress(RuntimeError):  # with no thread to be had, the probes still serve the line
                    start_thread("waiting", partial(self._serve, self._free_senders[-1]))
                    self._free_senders.pop()

    def _serve(self, sender: Sender) -> None:
        while True:
            with self._lock:
                lines = [line for line in self._lines.values() if line.tickets and not line.has_turn]
                if not lines:
                    self._free_senders.append(sender)
                    return
                line = min(lines, key=lambda line: line.last_turn_at)
                # Most locks are soon gone, so one first turn at a time does without a connection of its own.
                is_extra = line.last_turn_at > -math.inf or any(other.has_turn for other in self._lines.values())
                line.has_turn, line.last_turn_at = True, time.monotonic()
                batch = take_batch(line.tickets)
            try:
                self._pause(sender.send(batch, line.budget, is_extra=is_extra))
            except Exception:  # this batch's callers time out, but the other lines need this sender
                _log.exception("A batch of calls met an error.")
            with self._lock:
                line.has_turn = False
                self._drop_if_empty(line)

    def _probe(self, line: _Line, now: float) -> None:
        with self._lock:
            while line.tickets and line.tickets[0].is_done:
                line.tickets.popleft()
            self._drop_if_empty(line)
            if line.has_turn or not line.tickets or (line.probe and not line.probe.is_done):
                return
            batch = take_batch(line.tickets, MOST_IN_BATCH if line.probe and line.probe.result else 1)
            line.probe = batch[-1]
        for ticket in batch:
            self._requeue(ticket)

    def _drop_if_empty(self, line: _Line) -> None:
        is_empty = not line.tickets and not line.has_turn and (not line.probe or line.probe.is_done)
        if is_empty and self._probed.take(line):
            del self._lines[line.budget]

    def _pause(self, tickets: list[Ticket]) -> None:
        for ticket in tickets:
            ticket.busy_at = time.monotonic()
            self._paused.add(ticket)

    def _resume(self, ticket: Ticket, now: float) -> None:
        self._paused.take(ticket)
        self._requeue(ticket)
