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

from holdkeeper.client.outbox_entry import Entry, Subject, subject_of
from holdkeeper.client.repeats import MARKER, as_python, without_marker
from holdkeeper.client.tickets import Call, Ticket
from holdkeeper.db.results import REFUSALS, error_in
from holdkeeper.db.threads import start_thread
from holdkeeper.errors import Conflict, HoldClosed, Unavailable

_log = logging.getLogger("holdkeeper")

MOST_KEPT = 100_000  # holds and adjustments
MOST_KEPT_BYTES = 64 << 20  # of their names, notes and metadata
# Far below the batcher's limit, so that new reserves still find room in its queue.
_MOST_IN_FLIGHT = 2048
_RECOUNT_SECONDS = 0.05
# The batcher paces its retries in an outage. Any other error comes back at once, so a few calls try it each second.
_IN_FLIGHT_AFTER_ERROR = 8
_PAUSE_AFTER_ERROR_SECONDS = 1


class Outbox:
    def __init__(self, submit: Callable[[Ticket], object], timeout: float) -> None:
        self._submit = submit  # never called under the lock, since answers arrive under the batcher's
        self._timeout = timeout
        self._changed = threading.Condition()
        self._entries: dict[Subject, Entry] = {}
        self._waiting: OrderedDict[Subject, Entry] = OrderedDict()  # the entries with no call in flight
        self._in_flight: set[Ticket] = set()  # without those that were found to wait for a locked budget
        self._bytes = 0
        self._has_thread = False
        self._most_in_flight = _MOST_IN_FLIGHT
        self._paused_until = 0.0
        self._closes_at = math.inf
        self._failure: Exception | None = None  # the latest, until a call is answered
        self._unsent_costs = 0
        self._unsent_cause = ""

    def __bool__(self) -> bool:
        return bool(self._entries)

    def is_full(self, share: float = 1) -> bool:
        """For callers that can be turned away. Open blocks' calls are always kept, since their number is bounded."""
        return len(self._entries) >= share * MOST_KEPT or self._bytes >= share * MOST_KEPT_BYTES

    def keep(self, call: Call, on_done: Callable[[], None] | None = None) -> bool:
        """Send `call` until it is answered, and then call `on_done`. False if it had to be given up at once."""
        is_kept = self._keep(Entry(subject_of(call), [call], None, on_done))
        if on_done and not is_kept:
            on_done()
        return is_kept

    def keep_unreserved(self, late_reserve: Call, calls: list[Call]) -> None:
        new = Entry(subject_of(late_reserve), calls, late_reserve)
        if self._keep(new) and _log.isEnabledFor(logging.DEBUG):
            _log.debug("The ledger goes on sending %s.", *new.as_python())

    def _keep(self, new: Entry) -> bool:
        with self._changed:
            entry, call = self._entries.get(new.subject) or Entry(new.subject), new.calls[0]
            if self._is_closing:
                self._give_up(new, "The ledger is closed.")
            elif call["op"] == "withdraw" and not entry.calls and self.is_full(share=0.5):
                self._give_up(new, "Too many calls are waiting for the database, and costs come first.")
            elif entry.contradicts(call):
                _log.error("Only one amount can count, and an earlier one is kept, not %s.", as_python(call))
            else:
                self._bytes -= entry.size
                entry.add(new.calls, new.late_reserve)
                self._bytes += entry.size
                entry.on_done = new.on_done or entry.on_done
                if new.subject not in self._entries:
                    self._entries[new.subject] = entry
                    self._line_up(entry)
                return True
        return False

    def keep_if_unconfirmed(self, ticket: Ticket) -> None:
        """The `on_done` of a caller's own attempt at reporting a cost."""
        failure = ticket.error or error_in(ticket.result)
        if failure is None or isinstance(failure, REFUSALS):
            return
        if self.is_full() and (subject := subject_of(ticket.call)) not in self._entries:
            cause = f"{len(self._entries)} others are waiting for the database already."
            self._give_up(Entry(subject, [ticket.call]), cause)
        elif self.keep(ticket.call):
            log_kept(ticket.call, failure)
            failure.add_note(f"The ledger goes on sending {as_python(ticket.call)}; repeating just that is safe too.")

    def send_ahead_of(self, call: Call) -> None:
        """Let what is kept for a hold go before a later call on it."""
        with self._changed:
            entry = self._waiting.pop(subject_of(call), None)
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
                self._give_up(entry, cause)
                if entry.on_done:
                    entry.on_done()
        if not self._unsent_costs:
            return None
        costs = "1 cost" if self._unsent_costs == 1 else f"{self._unsent_costs} costs"
        return Unavailable(f"{costs} could not be sent; the log has the call that repeats each. {self._unsent_cause}")

    @property
    def _is_closing(self) -> bool:
        return self._closes_at < math.inf

    def _line_up(self, entry: Entry) -> None:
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

    def _ticket(self, entry: Entry) -> Ticket:
        call = entry.next_call
        ticket = Ticket(entry.as_sent(call), on_done=lambda ticket: self._on_done(entry, call, ticket))
        self._in_flight.add(ticket)
        return ticket

    def _on_done(self, entry: Entry, call: Call, ticket: Ticket) -> None:
        error = ticket.error or error_in(ticket.result)
        with self._changed:
            self._in_flight.discard(ticket)
            if self._entries.get(entry.subject) is not entry:  # `close` has given it up
                return
            if error is None:
                self._on_answer()
                entry.on_taken(call, ticket.result)
            elif isinstance(error, HoldClosed) and entry.found_id:  # it was withdrawn, so another must be found
                entry.found_id = None
            elif isinstance(error, REFUSALS):
                self._on_answer()
                _log_refused(entry.take_refused(call), error)
            else:
                self._on_failure(entry, error)
            self._changed.notify_all()
            if entry.calls:
                self._line_up(entry)  # at the back, so that a call that always fails delays no other
                if not error:  # but no backlog keeps a hold open between two of its calls
                    self._waiting.move_to_end(entry.subject, last=False)
                return
            del self._entries[entry.subject]
            self._bytes -= entry.size
        if entry.on_done:
            entry.on_done()

    def _on_answer(self) -> None:
        self._most_in_flight = min(self._most_in_flight + 1, _MOST_IN_FLIGHT)
        if self._is_closing:
            self._closes_at = time.monotonic() + self._timeout
        else:
            self._failure = None

    def _on_failure(self, entry: Entry, failure: Exception) -> None:
        if self._failure is None and not self._is_closing:
            _log.warning("The ledger goes on sending calls that are not confirmed yet: %s", failure)
        self._failure = failure
        if isinstance(failure, Unavailable):
            return
        if self._is_closing:  # such an error does not pass by itself, so waiting would only delay the program's end
            self._give_up(entry, str(failure))
            entry.calls = []
        else:
            self._most_in_flight = _IN_FLIGHT_AFTER_ERROR
            self._paused_until = time.monotonic() + _PAUSE_AFTER_ERROR_SECONDS

    def _give_up(self, entry: Entry, cause: str) -> None:
        if entry.has_cost:
            with self._changed:
                self._unsent_costs, self._unsent_cause = self._unsent_costs + 1, cause
        _log_unsent(entry, cause)


def log_kept(call: Call, cause: object) -> None:
    """In case this process is killed before it has sent the call."""
    _log.warning("The ledger goes on sending %s. It is not confirmed yet: %s", as_python(call), cause)


def _log_refused(entry: Entry, refusal: Exception) -> None:
    if isinstance(refusal, Conflict) and entry.calls[0]["op"] == "settle":  # no repeat would ever be taken
        _log.error("Only one amount can count, so %s was refused: %s", *entry.as_python(), refusal)
    else:
        _log_unsent(entry, f"The database refused it: {refusal}")


def _log_unsent(entry: Entry, cause: str) -> None:
    if entry.subject[0] == "withdraw":
        _log.error("A cancelled reserve may have left hold %s open. %s", entry.subject[1], cause)
        return
    for line in entry.as_python():
        _log.error("A call was given up. %s %s %s", without_marker(cause), MARKER, line)
