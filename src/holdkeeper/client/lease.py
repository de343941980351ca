"""Keep a block's hold alive from a background thread, whatever the caller's thread or event loop is doing."""

import logging
import time
from decimal import Decimal
from uuid import UUID

from holdkeeper.client.batcher import Batcher
from holdkeeper.client.tickets import Ticket
from holdkeeper.db.results import STATUS, hold_from
from holdkeeper.errors import Unavailable
from holdkeeper.model import Hold

_log = logging.getLogger("holdkeeper")

# Also the longest that a noted cost stays unsent, however long the lease.
_LONGEST_INTERVAL = 20


class Lease:
    def __init__(self, batcher: Batcher, hold_id: UUID, ttl_seconds: float | None, asked_at: float) -> None:
        self.hold_id = hold_id
        self.noted = Decimal(0)
        self.confirmed = Decimal(0)
        self.is_closing = False  # its own block has asked to close it, so finding it closed proves nothing
        self.is_closed = False
        self.is_lost = False
        self.has_ended = False  # its block has, so it is renewed no more
        self._batcher = batcher
        self._interval = min(ttl_seconds / 3, _LONGEST_INTERVAL) if ttl_seconds else _LONGEST_INTERVAL
        self._due = asked_at + self._interval  # a busy event loop may have been slow to take the answer
        self._is_failing = False
        self._renewal: Ticket | None = None
        self._report: Ticket | None = None

    @property
    def has_unsent_cost(self) -> bool:
        return self.noted > self.confirmed

    def renew_if_due(self, now: float) -> None:
        if now < self._due or _is_in_flight(self._renewal):
            return
        self._due = now + self._interval
        # Two calls, because progress needs the budgets' locks and a heartbeat must never wait for those.
        if not self.is_closed and not self.has_ended:
            heartbeat = {"op": "heartbeat", "hold_id": self.hold_id.hex}
            self._renewal = self._batcher.submit(Ticket(heartbeat, on_done=self._on_renewed), is_renewal=True)
        if not _is_in_flight(self._report):
            self.report()

    def report(self) -> None:
        """Send what is noted, without waiting for the answer."""
        if self.has_unsent_cost:
            progress = {"op": "progress", "hold_id": self.hold_id.hex, "amount": str(self.noted)}
            self._report = self._batcher.submit(Ticket(progress, on_done=self._on_reported))

    def note(self, total: Decimal) -> None:
        if total > self.noted:  # not max(): a call is where another thread could get in between
            self.noted = total

    def confirm(self, total: Decimal) -> None:
        if total > self.confirmed:
            self.confirmed = total

    def observe(self, hold: Hold) -> Hold:
        if hold.state != "held":
            self.found_closed(by_another=hold.state == "expired" or hold.refund_reason == "policy")
        return hold

    def found_closed(self, *, by_another: bool = False) -> None:
        if by_another or not self.is_closing:
            self.is_lost = True
        self.is_closed = True

    def _on_renewed(self, ticket: Ticket) -> None:
        was_failing, self._is_failing = self._is_failing, ticket.error is not None
        if ticket.error:
            # The batcher has been retrying an outage all along, so that goes on without a pause.
            self._due = time.monotonic() + (0 if isinstance(ticket.error, Unavailable) else 1)
            if not was_failing:
                _log.warning("The lease of hold %s was not renewed, and is tried again: %s", self.hold_id, ticket.error)
        elif ticket.result[STATUS] == "hold_closed":
            self.observe(hold_from(ticket.result))
        elif ticket.result[STATUS] != "ok":
            self.found_closed(by_another=True)

    def _on_reported(self, ticket: Ticket) -> None:
        total = Decimal(ticket.call["amount"])
        if ticket.error:
            _log.warning("The cost of %s noted for hold %s is not confirmed yet: %s", total, self.hold_id, ticket.error)
        elif ticket.result[STATUS] == "ok":
            self.confirm(total)
            self.observe(hold_from(ticket.result))


def _is_in_flight(ticket: Ticket | None) -> bool:
    return ticket is not None and not ticket.is_done
