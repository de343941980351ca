"""Keep a block's hold alive from a background thread, whatever the caller's thread or event loop is doing."""

import logging
import time
from collections.abc import Callable

from holdkeeper.client.block_state import BlockState, Standing
from holdkeeper.client.outbox import Outbox
from holdkeeper.client.tickets import Call, Ticket
from holdkeeper.db.results import error_in, hold_from
from holdkeeper.errors import HoldClosed, Unavailable, UnknownHold

_log = logging.getLogger("holdkeeper")

# Also the longest that a noted cost stays unsent, however long the lease.
_LONGEST_INTERVAL = 20


def renewal_interval(ttl_seconds: float | None) -> float:
    return min(ttl_seconds / 3, _LONGEST_INTERVAL) if ttl_seconds else _LONGEST_INTERVAL


class Lease:
    def __init__(self, state: BlockState, submit: Callable[[Ticket], object], outbox: Outbox) -> None:
        self._state = state
        self._submit = submit
        self._outbox = outbox
        self._interval = renewal_interval(state.ttl_seconds)
        self._due = state.renewed_at + self._interval  # a busy event loop may have been slow to take the answer
        self._is_failing = False
        self._renewal: Ticket | None = None
        self._report: Call | None = None

    def send_if_due(self, now: float) -> None:
        if now < self._due or (self._renewal and not self._renewal.is_done):
            return
        self._due = now + self._interval
        # Two calls, because progress needs the budgets' locks and a heartbeat must never wait for those.
        if self._state.standing is Standing.OPEN:
            self._renewal = Ticket(self._state.call("heartbeat"), on_done=lambda done: self._on_renewed(done, now))
            self._renewal.is_renewal = True
            self._submit(self._renewal)
        self.report()

    def report(self) -> None:
        """Give the outbox what has been noted since the last time."""
        if (progress := self._state.unconfirmed_progress()) and progress != self._report:
            self._report = progress
            self._outbox.keep(progress)

    def _on_renewed(self, ticket: Ticket, sent_at: float) -> None:
        error = ticket.error or error_in(ticket.result)
        was_failing, self._is_failing = self._is_failing, False
        if error is None or isinstance(error, HoldClosed):
            self._state.observe(hold_from(ticket.result), sent_at)
        elif isinstance(error, UnknownHold):
            self._state.on_closed_by_another()
        else:
            self._is_failing = True
            # The batcher has been retrying an outage all along, so that goes on without a pause.
            self._due = time.monotonic() + (0 if isinstance(error, Unavailable) else min(self._interval, 1))
            if not was_failing:
                _log.warning("The lease of hold %s was not renewed, and is tried again: %s", self._state.hold_id, error)
