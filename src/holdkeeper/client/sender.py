"""Sending a batch, and retrying. Every call is safe to send again, so an unknown outcome is simply retried."""

import json
import math
import secrets
import time
from collections.abc import Callable, Sequence
from typing import TypeAlias

from holdkeeper.client.tickets import SETTINGS, OpenTickets, Ticket
from holdkeeper.db.connection import Database, retry_pause
from holdkeeper.db.results import SUCCESSES, Result
from holdkeeper.db.session import Session
from holdkeeper.errors import HoldkeeperError, Unavailable

# Tickets to send again, by the budget that they found locked. Under None, it was something that is soon over.
Busy: TypeAlias = dict[str | None, list[Ticket]]

# Calls that may be refused now and granted a moment later, or undo a later one. An attempt is void after its deadline.
_TIME_LIMITED = frozenset({"reserve", "resize", "refund", *SETTINGS})
# Answers that no earlier attempt can overturn by arriving late.
_FINAL = frozenset({*SUCCESSES, "hold_closed", "invalid_input"})

_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode


class Sender:
    """Sends one batch at a time."""

    def __init__(
        self,
        database: Database,
        open_tickets: OpenTickets,
        on_busy: Callable[[Busy], None],
        *,
        most_seconds: float = math.inf,
    ) -> None:
        self._database = database
        self._open = open_tickets
        self._on_busy = on_busy
        self._most_seconds = most_seconds
        self._id = secrets.randbits(31)
        self._failures = 0

    def send(self, batch: list[Ticket], wait_for: str | None = None, *, is_extra: bool = False) -> list[Ticket]:
        """Returns the tickets that an outage left unanswered, after a pause that grows while it lasts.

        With `wait_for`, the batch waits in the server for that budget's lock. `is_extra` is as for the pool.
        """
        self._open.fail([ticket for ticket in batch if ticket.is_unwanted], HoldkeeperError("The call was withdrawn."))
        if not (batch := [ticket for ticket in batch if ticket in self._open]):
            return []
        try:
            self.attempt(batch, wait_for, is_extra)
        except Unavailable:
            self._failures += 1
            time.sleep(retry_pause(self._failures))
            return batch
        except Exception as error:
            if len(batch) > 1 and (error.__cause__ or not isinstance(error, HoldkeeperError)):
                # One call may have made the whole statement fail. Sending each half separately finds it.
                halves = batch[: len(batch) // 2], batch[len(batch) // 2 :]
                return [ticket for half in halves for ticket in self.send(half, wait_for, is_extra=is_extra)]
            self._open.fail(batch, error)
        self._failures = 0
        return []

    def attempt(self, batch: list[Ticket], wait_for: str | None = None, is_extra: bool = False) -> None:
        """Send the batch once, and hand out its answers."""
        sent_at = time.monotonic()
        seconds = min(self._database.attempt_seconds(batch[0].unconfirmed), self._most_seconds)
        answered: list[tuple[Ticket, Result]] = []
        busy: Busy = {}
        for ticket, result in zip(batch, self._exchange(batch, sent_at + seconds, wait_for, is_extra), strict=True):
            if result["status"] == "busy":
                busy.setdefault(result["message"], []).append(ticket)
            elif sent_at < ticket.may_apply_until and result["status"] not in _FINAL:
                busy.setdefault(None, []).append(ticket)
            else:
                answered.append((ticket, result))
        self._open.answer(answered)
        if busy:
            self._on_busy(busy)

    def _exchange(
        self, batch: list[Ticket], given_up_at: float, wait_for: str | None, is_extra: bool
    ) -> Sequence[Result]:
        kind, session = "settings" if batch[0].call["op"] in SETTINGS else "money", None
        try:
            with self._database.session(given_up_at, "ledger", is_extra=is_extra) as session:
                for ticket in batch:
                    if ticket.call["op"] in _TIME_LIMITED:
                        if ticket.busy_at > session.checked_at:
                            session.check_schema()  # which reads the server's clock, in case it only seemed late
                        ticket.call["not_after"] = session.server_time(min(given_up_at, ticket.deadline))
                return session.submit(kind, _encode([ticket.call for ticket in batch]), wait_for, self._id)
        except BaseException as error:
            if isinstance(error, Unavailable) or not isinstance(error, HoldkeeperError):  # an outage, or Ctrl-C
                _note_unanswered(batch, error, session, given_up_at)
            raise


def _note_unanswered(batch: list[Ticket], error: BaseException, session: Session | None, given_up_at: float) -> None:
    is_outage = isinstance(error, Unavailable)
    for ticket in batch:
        if is_outage:
            ticket.trouble = str(error)
        if session:
            ticket.unconfirmed += 1
            # An interrupted attempt usually ends at once, and leaves its connection sound.
            if "not_after" in ticket.call and (is_outage or not session.is_reusable):
                ticket.may_apply_until = max(ticket.may_apply_until, given_up_at)
