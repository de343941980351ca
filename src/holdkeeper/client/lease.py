"""Keep a block's hold alive from a background thread, whatever the caller's thread or event loop is doing."""

import logging
import time
from decimal import Decimal
from uuid import UUID

from holdkeeper.client.batcher import Batcher, Ticket
from holdkeeper.db.results import STATUS, hold_from
from holdkeeper.errors import Unavailable
from holdkeeper.model import Hold

_log = logging.getLogger("holdkeeper")

# Also the longest that a noted cost stays unsent, however long the lease.
_LONGEST_INTERVAL = 20


class Lease:
    def __init__(self, batcher: Batcher, hold_id: UUID, ttl_seconds: float | None) -> None:
        self.hold_id = hold_id
        self.noted = Decimal(0)
        self.confirmed = Decimal(0)
        self.is_closing = False  # its own block has asked to close it, so finding it closed proves nothing
        self.is_closed = False
        self.is_lost = False
        self._batcher = batcher
        self._interval = min(ttl_seconds / 3, _LONGEST_INTERVAL) if ttl_seconds else _LONGEST_INTERVAL
        self._due = time.monotonic() + self._interval
        self._is_renewing = False
        self._is_reporting = False

    def renew_if_due(self, now: float) -> None:
        if now < self._due or self._is_renewing:
            return
        self._due = now + self._interval
        # Two calls, because progress needs the budgets' locks and a heartbeat must never wait for those.
        if not self.is_closed:
            self._is_renewing = True
            heartbeat = {"op": "heartbeat", "hold_id": self.hold_id.hex}
            self._batcher.submit(Ticket(heartbeat, on_done=self._on_renewed), is_renewal=True)
        if self.noted > self.confirmed and not self._is_reporting:
            self._is_reporting = True
            progress = {"op": "progress", "hold_id": self.hold_id.hex, "amount": str(self.noted)}
            self._batcher.submit(Ticket(progress, on_done=self._on_reported))

    def observe(self, hold: Hold) -> Hold:
        if hold.state != "held":
            self.found_closed(by_another=hold.state == "expired" or hold.refund_reason == "policy")
        return hold

    def found_closed(self, *, by_another: bool = False) -> None:
        if by_another or not self.is_closing:
            self.is_lost = True
        self.is_closed = True

    def _on_renewed(self, ticket: Ticket) -> None:
        if ticket.error:
            _log.warning("The lease of hold %s was not renewed, and is tried again: %s", self.hold_id, ticket.error)
            # The batcher has been retrying an outage all along, so that goes on without a pause.
            self._due = time.monotonic() + (0 if isinstance(ticket.error, Unavailable) else 1)
        elif ticket.result[STATUS] != "ok":
            self.found_closed()
        self._is_renewing = False

    def _on_reported(self, ticket: Ticket) -> None:
        if not ticket.error and ticket.result[STATUS] == "ok":
            self.confirmed = max(self.confirmed, Decimal(ticket.call["amount"]))
            self.observe(hold_from(ticket.result))
        self._is_reporting = False
