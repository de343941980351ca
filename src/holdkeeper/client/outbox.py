"""Calls that must reach the database though their caller has stopped waiting: costs, and the closing of holds.

Each is kept and sent again until the database takes or refuses it. That is safe beside the caller's own repeats, since
every call can be sent twice. A call that has to be given up is logged as the Python call that repeats it.
"""

import logging
import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from typing import TypeAlias

from holdkeeper.client.repeats import as_python
from holdkeeper.client.tickets import Call, Ticket
from holdkeeper.db.results import REFUSALS, error_in
from holdkeeper.db.threads import start_thread
from holdkeeper.errors import Unavailable

_log = logging.getLogger("holdkeeper")

COSTS = frozenset({"progress", "settle", "adjust"})

MOST_KEPT = 100_000  # holds and adjustments
# Far below the batcher's limit, so that new reserves still find room in its queue.
_MOST_IN_FLIGHT = 2048
_RECOUNT_SECONDS = 0.05
# The batcher paces its retries in an outage. Any other error comes back at once, so a few calls try it each second.
_IN_FLIGHT_AFTER_ERROR = 8
_PAUSE_AFTER_ERROR_SECONDS = 1

_Subject: TypeAlias = tuple[str, ...]


@dataclass(slots=True)
class _Entry:
    """What is kept for one hold, adjustment or withdrawal. Its calls are sent one at a time, in order."""

    subject: _Subject
    calls: list[Call] = field(default_factory=list)
    on_done: Callable[[], None] | None = None


class Outbox:
    def __init__(self, submit: Callable[[Ticket], object], timeout: float) -> None:
        self._submit = submit  # never called under the lock, since answers arrive under the batcher's
        self._timeout = timeout
        self._changed = threading.Condition()
        self._entries: dict[_Subject, _Entry] = {}
        self._waiting: OrderedDict[_Subject, _Entry] = OrderedDict()  # the entries with no call in flight
        self._in_flight: set[Ticket] = set()  # without those that were found to wait for a locked budget
        self._has_thread = False
        self._most_in_flight = _MOST_IN_FLIGHT
        self._paused_until = 0.0
        self._closes_at = math.inf
        self._failure: Exception | None = None  # the latest, until a call is answered
        self._unsent_costs = 0
        self._unsent_cause = ""

    def __bool__(self) -> bool:
        return bool(self._entries)

    def keep(self, call: Call, on_done: Callable[[], None] | None = None) -> bool:
        """Send `call` until it is answered, and then call `on_done`. False if it had to be given up at once."""
        subject = _subject(call)
        with self._changed:
            entry = self._entries.get(subject) or _Entry(subject)
            if self._is_closing:
                self._give_up([call], "The ledger is closed.")
            elif call["op"] == "withdraw" and not entry.calls and len(self._entries) >= MOST_KEPT // 2:
                self._give_up([call], "Too many calls are waiting for the database, and costs come first.")
            elif any(_contradicts(call, kept) for kept in entry.calls):
                _log.error("Only one amount can count, and an earlier one is kept, not %s.", as_python(call))
            else:
                entry.calls = _merged(entry.calls, call)
                entry.on_done = on_done or entry.on_done
                if subject not in self._entries:
                    self._entries[subject] = entry
                    self._line_up(entry)
                return True
        if on_done:
            on_done()
        return False

    def keep_if_unconfirmed(self, ticket: Ticket) -> None:
        """The `on_done` of a caller's own attempt at reporting a cost."""
        failure = ticket.error or error_in(ticket.result)
        if failure is None or isinstance(failure, REFUSALS):
            return
        # What blocks hand over needs no limit: no new block can be entered in an outage.
        if len(self._entries) >= MOST_KEPT and _subject(ticket.call) not in self._entries:
            self._give_up([ticket.call], f"{MOST_KEPT} others are waiting for the database already.")
        elif self.keep(ticket.call):
            # In the log too, in case this process is killed first.
            _log.warning("The ledger goes on sending %s. It is not confirmed yet: %s", as_python(ticket.call), failure)
            failure.add_note(f"The ledger goes on sending {as_python(ticket.call)}; repeating just that is safe too.")

    def send_ahead_of(self, call: Call) -> None:
        """Let what is kept for a hold go before a later call on it."""
        with self._changed:
            entry = self._waiting.pop(_subject(call), None)
            ticket = entry and self._ticket(entry)
        if ticket:
            self._submit(ticket)

    def close(self) -> Unavailable | None:
        """Send what is kept, until no answer has come for the timeout. The error counts the unsent costs."""
        try:
            with self._changed:
                self._closes_at, self._paused_until = time.monotonic() + self._timeout, 0
                self._changed.notify_all()
                while self._entries and (seconds := self._closes_at - time.monotonic()) > 0:
                    self._changed.wait(seconds)
        finally:  # after Ctrl-C too
            with self._changed:
                left, self._entries = self._entries, {}
                self._waiting.clear()
                self._changed.notify_all()
            cause = str(self._failure or "No answer came in time.")
            for entry in left.values():
                self._give_up(entry.calls, cause)
                if entry.on_done:
                    entry.on_done()
        if not self._unsent_costs:
            return None
        costs = "1 cost" if self._unsent_costs == 1 else f"{self._unsent_costs} costs"
        return Unavailable(f"{costs} could not be sent; the log has the call that repeats each. {self._unsent_cause}")

    @property
    def _is_closing(self) -> bool:
        return self._closes_at < math.inf

    def _line_up(self, entry: _Entry) -> None:
        self._waiting[entry.subject] = entry
        if not self._has_thread:
            with suppress(RuntimeError):  # with no thread to be had, the next call tries again, or `close` logs it
                start_thread("outbox", self._serve)
                self._has_thread = True

    def _serve(self) -> None:
        while tickets := self._wait_for_turn():
            for ticket in tickets:
                with suppress(RuntimeError):  # the batcher could start no thread; the call's deadline brings it back
                    self._submit(ticket)

    def _wait_for_turn(self) -> list[Ticket]:
        """The next calls to send. With none waiting, the thread ends."""
        with self._changed:
            while self._waiting:
                room = self._most_in_flight - len(self._in_flight)
                if (pause := self._paused_until - time.monotonic()) > 0:
                    self._changed.wait(pause)
                elif room <= 0:
                    if not self._changed.wait(_RECOUNT_SECONDS):
                        self._in_flight = {ticket for ticket in self._in_flight if not ticket.waited_for}
                else:
                    count = min(room, len(self._waiting))
                    return [self._ticket(self._waiting.popitem(last=False)[1]) for _ in range(count)]
            self._has_thread = False
            return []

    def _ticket(self, entry: _Entry) -> Ticket:
        ticket = Ticket(entry.calls[0], on_done=lambda ticket: self._on_done(entry, ticket))
        self._in_flight.add(ticket)
        return ticket

    def _on_done(self, entry: _Entry, ticket: Ticket) -> None:
        error = ticket.error or error_in(ticket.result)
        with self._changed:
            self._in_flight.discard(ticket)
            if self._entries.get(entry.subject) is not entry:  # `close` has given it up
                return
            if error is None or isinstance(error, REFUSALS):
                self._on_answer()
                if error:
                    _log_unsent(ticket.call, f"The database refused it: {error}")
                entry.calls = [call for call in entry.calls if call is not ticket.call]
            else:
                self._on_failure(entry, error)
            self._changed.notify_all()
            if entry.calls:
                self._line_up(entry)  # at the back, so that a call that always fails delays no other
                return
            del self._entries[entry.subject]
        if entry.on_done:
            entry.on_done()

    def _on_answer(self) -> None:
        self._most_in_flight = min(self._most_in_flight + 1, _MOST_IN_FLIGHT)
        if self._is_closing:
            self._closes_at = time.monotonic() + self._timeout
        else:
            self._failure = None

    def _on_failure(self, entry: _Entry, failure: Exception) -> None:
        if self._failure is None and not self._is_closing:
            _log.warning("The ledger goes on sending calls that are not confirmed yet: %s", failure)
        self._failure = failure
        if isinstance(failure, Unavailable):
            return
        if self._is_closing:  # such an error does not pass by itself, so waiting would only delay the program's end
            self._give_up(entry.calls, str(failure))
            entry.calls = []
        else:
            self._most_in_flight = _IN_FLIGHT_AFTER_ERROR
            self._paused_until = time.monotonic() + _PAUSE_AFTER_ERROR_SECONDS

    def _give_up(self, calls: list[Call], cause: str) -> None:
        for call in calls:
            if call["op"] in COSTS:
                with self._changed:
                    self._unsent_costs, self._unsent_cause = self._unsent_costs + 1, cause
            _log_unsent(call, cause)


def _log_unsent(call: Call, cause: str) -> None:
    if call["op"] == "withdraw":
        _log.error("A cancelled reserve may have left hold %s open. %s", call["hold_id"], cause)
    else:
        _log.error("A call was given up. %s To repeat it: %s", cause, as_python(call))


def _subject(call: Call) -> _Subject:
    if "hold_id" not in call:
        return call["op"], call.get("tenant", ""), call["reference"]
    return ("withdraw" if call["op"] == "withdraw" else "hold"), call["hold_id"]


def _contradicts(call: Call, kept: Call) -> bool:
    return call["op"] == kept["op"] in ("settle", "adjust") and Decimal(call["amount"]) != Decimal(kept["amount"])


def _merged(kept: list[Call], call: Call) -> list[Call]:
    """The fewest calls that record the same cost: for a hold, its settle, or else its highest total and its release."""
    by_op = {earlier["op"]: earlier for earlier in kept}
    if "settle" in by_op:
        return kept
    if call["op"] == "progress":
        if "progress" in by_op and Decimal(by_op["progress"]["amount"]) >= Decimal(call["amount"]):
            return kept
        return [call, *(earlier for earlier in kept if earlier["op"] != "progress")]
    if call["op"] == "release":
        return kept if "release" in by_op else [*kept, call]
    return [call]
