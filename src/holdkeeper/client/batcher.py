"""Calls that are in flight together share a round trip and a commit.

A lane sends one batch at a time: whatever has queued, at once, so a lone call waits for nobody. The main lane never
waits for a lock. A call that finds its budget locked moves to a lane that waits for that budget alone, so it delays
no other. Every call is safe to send again, so an unknown outcome is simply retried.
"""

import copy
import json
import logging
import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence

from psycopg.rows import tuple_row

from holdkeeper.client.tickets import Ticket, announce
from holdkeeper.db import schema
from holdkeeper.db.connection import Database, retry_pause
from holdkeeper.db.results import MESSAGE, STATUS, SUCCESSES, Result
from holdkeeper.db.threads import PolledSet, start_thread
from holdkeeper.errors import HoldkeeperError, Unavailable

_log = logging.getLogger("holdkeeper")

MOST_QUEUED = 10_000  # on each lane; beyond that, it takes no estimates
ESTIMATES = ("reserve", "resize")
_MOST_IN_BATCH = 256
_WAITING_LANES = 4
# A lane may hold other budgets' locks while it waits, so its first wait is short. A budget that is still locked after
# that is called stuck. The lane then waits for it before it takes any other lock, and so can wait longer.
_BUSY_WAIT_MS = 50
_STUCK_WAIT_MS = 250
_POLL_SECONDS = 0.02
_GIVE_WAY_SECONDS = 1  # how long a stuck budget goes without a lane when they are scarce
_RENEWAL_SECONDS = 2
_FIRST_ATTEMPT_SECONDS = 5
_IDLE_SECONDS = 5
# Calls that may be refused now and granted a moment later. Each attempt at one is void after its deadline.
_REFUSABLE = ("reserve", "resize", "refund")
# Answers that no earlier attempt can overturn by arriving late.
_FINAL = (*SUCCESSES, "hold_closed", "invalid_input")

_APPLY = f"SELECT * FROM holdkeeper.apply(%s::json, %s::integer, %s::text, {schema.VERSION})"
_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode


class _Lane:
    def __init__(self, lock: threading.Lock, attempt_seconds: float, lock_wait_ms: int = 0, pause: float = 0) -> None:
        self.attempt_seconds = attempt_seconds
        self.lock_wait_ms = lock_wait_ms
        self.pause = pause
        self.tickets: deque[Ticket] = deque()
        self.has_tickets = threading.Condition(lock)
        self.has_thread = False
        self.failures = 0
        self.budget: str | None = None  # that it waits for
        self.is_stuck = False


class Batcher:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._lock = threading.Lock()
        self._is_closed = False
        self._open = PolledSet("deadlines", 0.05, self._fail_if_late)
        # Half the time, so that a call whose connection goes silent can try another.
        attempt_seconds = max(database.timeout / 2, 1)
        self._main = _Lane(self._lock, attempt_seconds)
        self._renewals = _Lane(self._lock, _RENEWAL_SECONDS)
        self._waiting = [_Lane(self._lock, attempt_seconds, _BUSY_WAIT_MS) for _ in range(_WAITING_LANES)]
        # For calls whose hold is locked, or for which no waiting lane is free.
        self._polling = _Lane(self._lock, attempt_seconds, pause=_POLL_SECONDS)
        self._gave_way_at: dict[str, float] = {}  # by stuck budget

    def submit(self, ticket: Ticket, *, is_renewal: bool = False) -> Ticket:
        ticket.deadline = time.monotonic() + (_RENEWAL_SECONDS if is_renewal else self._database.timeout)
        self._open.add(ticket)
        with self._lock:
            is_queued = self._queue(self._renewals if is_renewal else self._main, ticket)
        if not is_queued:
            self._turn_away([ticket])
        return ticket

    def drain(self) -> None:
        """Let the calls in flight finish."""
        for ticket in list(self._open.members):
            ticket.join(max(ticket.deadline - time.monotonic(), 0) + 1)

    def close(self) -> None:
        """End each lane's thread as soon as it is idle. A call that comes later is still sent."""
        with self._lock:
            self._is_closed = True
            for lane in (self._main, self._renewals, self._polling, *self._waiting):
                lane.has_tickets.notify()

    def _queue(self, lane: _Lane, ticket: Ticket) -> bool:
        if len(lane.tickets) >= MOST_QUEUED and ticket.call["op"] in ESTIMATES:
            return False
        if not lane.has_thread:
            start_thread("lane", lambda: self._serve(lane))
            lane.has_thread = True
        elif not lane.tickets:
            lane.has_tickets.notify()
        lane.tickets.append(ticket)
        return True

    def _serve(self, lane: _Lane) -> None:
        while True:
            with self._lock:
                if not lane.tickets:
                    lane.budget, lane.is_stuck = None, False
                    if self._is_closed or not lane.has_tickets.wait(_IDLE_SECONDS):
                        lane.has_thread = bool(lane.tickets)
                    if not lane.has_thread:
                        return
                taken = [lane.tickets.popleft() for _ in range(min(len(lane.tickets), _MOST_IN_BATCH))]
            try:
                self._fail([t for t in taken if t.is_unwanted], HoldkeeperError("The call was withdrawn."))
                if batch := [ticket for ticket in taken if not ticket.is_done]:
                    self._send(lane, batch)
                    if pause := max(lane.pause, retry_pause(lane.failures)):
                        time.sleep(pause)
            except Exception:  # this batch's callers time out, but the thread must go on for later ones
                _log.exception("A batch of calls met an error.")

    def _send(self, lane: _Lane, batch: list[Ticket]) -> None:
        sent_at = time.monotonic()
        try:
            results = self._attempt(lane, batch)
        except Unavailable:
            lane.failures += 1
            with self._lock:
                lane.tickets.extendleft(reversed(batch))
            return
        except Exception as error:
            if len(batch) > 1 and (error.__cause__ or not isinstance(error, HoldkeeperError)):
                # One call may have made the whole statement fail. Sending each half separately finds it.
                self._send(lane, batch[: len(batch) // 2])
                self._send(lane, batch[len(batch) // 2 :])
            else:
                self._fail(batch, error)
            return

        lane.failures = 0
        answered, busy = [], []
        for ticket, result in zip(batch, results, strict=True):
            if result[STATUS] == "busy":
                busy.append((ticket, result[MESSAGE]))
            elif sent_at < ticket.may_apply_until and result[STATUS] not in _FINAL:
                busy.append((ticket, None))
            elif self._open.discard(ticket):
                ticket.result = result
                answered.append(ticket)
            else:
                ticket.unconfirmed += 1
        if busy:
            self._send_again(lane, busy)
        else:
            lane.is_stuck = False
        announce(answered)

    def _attempt(self, lane: _Lane, batch: list[Ticket]) -> Sequence[Result]:
        waiting = (_STUCK_WAIT_MS, lane.budget) if lane.is_stuck else (lane.lock_wait_ms, None)
        # Longer each time, in case the database is not silent but slow.
        seconds = min(lane.attempt_seconds, _FIRST_ATTEMPT_SECONDS * (1 + batch[0].unconfirmed))
        session, given_up_at = None, time.monotonic() + seconds
        try:
            with self._database.session(seconds, "ledger") as session:
                if lane is self._polling:
                    session.check_schema()  # which reads the server's clock again, in case a call only seemed late
                for ticket in batch:
                    if ticket.call["op"] in _REFUSABLE:
                        ticket.call["not_after"] = session.server_time(min(given_up_at, ticket.deadline))
                calls = _encode([ticket.call for ticket in batch])
                return session.fetch(_APPLY, (calls, *waiting), tuple_row)
        except Unavailable as error:
            for ticket in batch:
                ticket.trouble = str(error)
                ticket.unconfirmed += session is not None
                if session and "not_after" in ticket.call:
                    ticket.may_apply_until = max(ticket.may_apply_until, given_up_at)
            raise

    def _send_again(self, lane: _Lane, busy: list[tuple[Ticket, str | None]]) -> None:
        with self._lock:
            was_stuck = lane.is_stuck
            lane.is_stuck = lane.budget is not None and any(budget == lane.budget for _, budget in busy)
            if was_stuck and lane.is_stuck and all(other.budget for other in self._waiting):
                self._give_way(lane)
            refused = [ticket for ticket, budget in busy if not self._queue(self._lane_for(budget), ticket)]
        self._turn_away(refused)

    def _give_way(self, lane: _Lane) -> None:
        """Free this lane for another budget, and poll for its stuck one meanwhile.

        A poll is enough to find that a long transaction has ended. A budget that short transactions queue for is never
        found free, so it needs a lane that waits in that queue.
        """
        assert lane.budget is not None
        now = time.monotonic()
        self._gave_way_at = {name: at for name, at in self._gave_way_at.items() if now < at + _IDLE_SECONDS}
        self._gave_way_at[lane.budget] = now
        lane.budget, lane.is_stuck = None, False

    def _lane_for(self, budget: str | None) -> _Lane:
        gave_way_at = self._gave_way_at.get(budget or "")
        if budget is None or (gave_way_at and time.monotonic() < gave_way_at + _GIVE_WAY_SECONDS):
            return self._polling
        for lane in self._waiting:
            if lane.budget == budget:
                return lane
        for lane in self._waiting:
            if lane.budget is None:
                lane.budget, lane.is_stuck = budget, self._gave_way_at.pop(budget, None) is not None
                return lane
        return self._polling

    def _turn_away(self, tickets: list[Ticket]) -> None:
        self._fail(
            tickets,
            Unavailable(f"{MOST_QUEUED} calls are waiting for the database already; try again later."),
        )

    def _fail_if_late(self, ticket: Ticket, now: float) -> None:
        if now > ticket.deadline:
            cause = (
                ticket.trouble or "No answer came in time: the database is slow, or another transaction has the lock."
            )
            self._fail([ticket], Unavailable(f"{cause} The outcome is unknown, and repeating the call is safe."))

    def _fail(self, tickets: Iterable[Ticket], error: Exception) -> None:
        failed = [ticket for ticket in tickets if self._open.discard(ticket)]
        for ticket in failed:
            ticket.error = copy.copy(error)  # each caller adds its own details and traceback
            ticket.error.__cause__ = error.__cause__
            if ticket.future and ticket.future.cancelled() and not ticket.is_unwanted and not ticket.on_done:
                _log.error("A call failed after its task was cancelled: %s To repeat: %s.", error, ticket.call)
        announce(failed)
