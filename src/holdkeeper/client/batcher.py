"""Calls that are in flight together share a round trip and a commit.

A lane sends one batch at a time: whatever has queued, at once, so a lone call waits for nobody. The main lane never
waits for a lock. A call that finds its budget locked moves to a lane that waits for that budget alone, so it delays
no other. Every call is safe to send again, so an unknown outcome is simply retried.
"""

import asyncio
import copy
import json
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any
from uuid import UUID

from holdkeeper.db.connection import Database, retry_pause
from holdkeeper.db.results import MESSAGE, STATUS, Result
from holdkeeper.db.threads import Patrol, start_thread
from holdkeeper.errors import HoldkeeperError, Unavailable

MOST_QUEUED = 10_000  # on each lane
_MOST_IN_BATCH = 256
_WAITING_LANES = 4
# While a lane waits for a busy budget it may hold others, so it soon gives up; for a stuck one it holds nothing.
_BUSY_PATIENCE_MS = 50
_STUCK_PATIENCE_MS = 250
_POLL_SECONDS = 0.02
_RENEWAL_SECONDS = 2
_IDLE_SECONDS = 5

_APPLY = "SELECT * FROM holdkeeper.apply(%s::json, %s::integer, %s::text)"
_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode


class Ticket:
    """One call, from being queued until it has a result or an error."""

    __slots__ = (
        "_latch",
        "call",
        "deadline",
        "error",
        "future",
        "is_done",
        "is_unwanted",
        "on_done",
        "result",
        "trouble",
    )

    def __init__(
        self,
        call: dict[str, Any],
        future: asyncio.Future[None] | None = None,
        on_done: Callable[["Ticket"], None] | None = None,
    ) -> None:
        self.call = call
        self.future = future
        self.on_done = on_done
        self.deadline = 0.0
        self.is_done = False
        self.is_unwanted = False  # drop it, unless it may have been applied already
        self.trouble: str | None = None  # why an attempt's outcome is unknown
        self.result: Result = ()
        self.error: Exception | None = None
        self._latch = threading.Lock()
        self._latch.acquire()

    def wait(self) -> Result:
        if not self.is_done:
            with self._latch:
                pass
        if self.error:
            raise self.error
        return self.result


class _Lane:
    def __init__(self, lock: threading.Lock, attempt_seconds: float, patience_ms: int = 0, pause: float = 0) -> None:
        self.attempt_seconds = attempt_seconds
        self.patience_ms = patience_ms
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
        self._open = Patrol("deadlines", 0.05, self._fail_if_late)
        # Half the time, so that a call whose connection goes silent can try another.
        attempt_seconds = max(database.timeout / 2, 1)
        self._main = _Lane(self._lock, attempt_seconds)
        self._renewals = _Lane(self._lock, _RENEWAL_SECONDS)
        self._waiting = [_Lane(self._lock, attempt_seconds, _BUSY_PATIENCE_MS) for _ in range(_WAITING_LANES)]
        # For calls whose hold is locked, or for which no waiting lane is free.
        self._polling = _Lane(self._lock, attempt_seconds, pause=_POLL_SECONDS)

    def submit(self, ticket: Ticket, *, is_renewal: bool = False) -> Ticket:
        ticket.deadline = time.monotonic() + (_RENEWAL_SECONDS if is_renewal else self._database.timeout)
        self._open.add(ticket)
        with self._lock:
            is_queued = self._queue(self._renewals if is_renewal else self._main, ticket)
        if not is_queued:
            self._turn_away([ticket])
        return ticket

    def close(self) -> None:
        """Let the calls in flight finish."""
        for ticket in list(self._open.members):
            with suppress(Exception):
                ticket.wait()
        with self._lock:
            self._is_closed = True
            for lane in (self._main, self._renewals, self._polling, *self._waiting):
                lane.has_tickets.notify()

    def _queue(self, lane: _Lane, ticket: Ticket) -> bool:
        if len(lane.tickets) >= MOST_QUEUED:
            return False
        lane.tickets.append(ticket)
        if not lane.has_thread:
            start_thread("lane", lambda: self._serve(lane))
            lane.has_thread = True
        elif len(lane.tickets) == 1:
            lane.has_tickets.notify()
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
            unwanted = [ticket for ticket in taken if ticket.is_unwanted and not ticket.trouble]
            self._fail(unwanted, HoldkeeperError("The call was withdrawn."))
            if batch := [ticket for ticket in taken if not ticket.is_done]:
                self._send(lane, batch)
                if pause := max(lane.pause, retry_pause(lane.failures)):
                    time.sleep(pause)

    def _send(self, lane: _Lane, batch: list[Ticket]) -> None:
        waiting = (_STUCK_PATIENCE_MS, lane.budget) if lane.is_stuck else (lane.patience_ms, None)
        try:
            calls = _encode([ticket.call for ticket in batch])
            with self._database.connection(lane.attempt_seconds, "ledger") as connection:
                results = connection.execute(_APPLY, (calls, *waiting), binary=True).fetchall()
        except Unavailable as error:
            lane.failures += 1
            for ticket in batch:
                ticket.trouble = str(error)
            with self._lock:
                lane.tickets.extendleft(reversed(batch))
            return
        except Exception as error:
            if len(batch) > 1 and (error.__cause__ or not isinstance(error, HoldkeeperError)):
                # The statement failed, perhaps for one call's sake. Halving finds it.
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
            elif self._open.discard(ticket):
                ticket.result = result
                answered.append(ticket)
        _announce(answered)
        lane.is_stuck = lane.budget is not None and any(budget == lane.budget for _, budget in busy)
        if busy:
            with self._lock:
                refused = [ticket for ticket, budget in busy if not self._queue(self._lane_for(budget), ticket)]
            self._turn_away(refused)

    def _lane_for(self, budget: str | None) -> _Lane:
        if budget is not None:
            for wanted in (budget, None):
                for lane in self._waiting:
                    if lane.budget == wanted:
                        lane.budget = budget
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
            if isinstance(ticket.error, Unavailable):
                call = ticket.call
                ticket.error.reference = call.get("reference") if call["op"] != "resize" else None
                ticket.error.hold_id = None if "tenant" in call else UUID(call["hold_id"])
        _announce(failed)


def _announce(tickets: list[Ticket]) -> None:
    futures: defaultdict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = defaultdict(list)
    for ticket in tickets:
        ticket.is_done = True
        ticket._latch.release()
        if ticket.future:
            futures[ticket.future.get_loop()].append(ticket.future)
        elif ticket.on_done:
            ticket.on_done(ticket)
    # Waking an event loop is a system call, so each loop is woken once for a batch.
    for loop, waiting in futures.items():
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(_wake, waiting)


def _wake(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)
