"""A call on its way through the batcher, and how its caller learns of the answer."""

import asyncio
import copy
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import MappingProxyType
from typing import Any, TypeAlias

from holdkeeper.client.outage import OutageWatch
from holdkeeper.db.results import Result
from holdkeeper.db.threads import PolledSet
from holdkeeper.errors import Unavailable

_log = logging.getLogger("holdkeeper")

Call: TypeAlias = dict[str, Any]  # as the SQL type `holdkeeper.call` has it

# These are sent one at a time, outside the batches.
SETTINGS = frozenset({"set_budget", "delete_budget", "set_default", "delete_default", "set_allowance", "end_grant"})
RENEWAL_SECONDS = 2  # the timeout of a lease's heartbeat


def is_estimate(call: Call) -> bool:
    """Whether it asks for room, for work that is yet to be done."""
    return call["op"] in ("reserve", "resize") and "after_work" not in call


def is_new_reserve(call: Call) -> bool:
    return call["op"] == "reserve" and is_estimate(call)


class Ticket:
    """One call, from being queued until it has a result or an error."""

    deadline = 0.0
    is_done = False
    is_renewal = False
    busy_at = -math.inf  # when it was last told just to try again
    waited_for: str | None = None  # the budget that it last found locked
    is_abandoned = False  # its caller has gone
    is_unwanted = False  # send it no more
    trouble: str | None = None  # why an attempt's outcome is unknown
    unconfirmed = 0  # attempts that were sent, and not answered in time
    may_apply_until = 0.0  # until then one of those can still be applied, so a refusal is not final
    result: Result = MappingProxyType({})
    error: Exception | None = None

    def __init__(
        self,
        call: Call,
        future: asyncio.Future[None] | None = None,
        on_done: Callable[["Ticket"], None] | None = None,
    ) -> None:
        self.call = call
        self.future = future
        self.on_done = on_done
        self._latch = threading.Lock()
        self._latch.acquire()

    def abandon(self) -> None:
        """A cost must still be recorded, but an estimate or a setting is sent no more."""
        self.is_abandoned = True
        self.is_unwanted = is_estimate(self.call) or self.call["op"] in SETTINGS

    def wait(self) -> Result:
        if not self.is_done:
            with self._latch:
                pass
        if self.error:
            raise self.error
        return self.result

    def join(self, timeout: float) -> None:
        if self._latch.acquire(timeout=timeout):
            self._latch.release()


class OpenTickets:
    """Those that have no result yet. Each gets just one, or an error by its deadline."""

    def __init__(self, timeout: float, outages: OutageWatch) -> None:
        self._timeout = timeout
        self._outages = outages
        # Each look wakes a thread, which adds up over many processes.
        self._tickets = PolledSet("deadlines", min(max(timeout / 50, 0.05), 0.2), self._fail_if_late)

    def __bool__(self) -> bool:
        return bool(self._tickets.members)

    def __contains__(self, ticket: Ticket) -> bool:
        return ticket in self._tickets.members

    def __iter__(self) -> Iterator[Ticket]:
        return iter(list(self._tickets.members))

    def add(self, ticket: Ticket) -> None:
        ticket.deadline = time.monotonic() + (RENEWAL_SECONDS if ticket.is_renewal else self._timeout)
        self._tickets.add(ticket)

    def answer(self, results: list[tuple[Ticket, Result]]) -> None:
        self._outages.on_answer()
        answered = []
        for ticket, result in results:
            if self._tickets.take(ticket):
                ticket.result = result
                answered.append(ticket)
            else:
                ticket.unconfirmed += 1
        _announce(answered)

    def fail(self, tickets: list[Ticket], error: Exception) -> None:
        failed = [ticket for ticket in tickets if self._tickets.take(ticket)]
        for ticket in failed:
            ticket.error = copy.copy(error)  # each caller adds its own details and traceback
            ticket.error.__cause__ = error.__cause__
            is_unheard = ticket.is_abandoned or (ticket.future and ticket.future.cancelled())
            if is_unheard and not ticket.is_unwanted and not ticket.on_done:
                _log.error("A call failed after it was cancelled: %s To repeat: %s.", error, ticket.call)
        _announce(failed)

    def _fail_if_late(self, ticket: Ticket, now: float) -> None:
        began_at = ticket.deadline - (RENEWAL_SECONDS if ticket.is_renewal else self._timeout)
        self._outages.on_write_waiting(began_at, ticket.deadline, now)
        if now > ticket.deadline:
            cause = (
                ticket.trouble or "No answer came in time: the database is slow, or another transaction has the lock."
            )
            self.fail([ticket], Unavailable(f"{cause} The outcome is unknown, and repeating the call is safe."))


def _announce(tickets: list[Ticket]) -> None:
    futures: dict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = {}
    for ticket in tickets:
        if ticket.future:
            futures.setdefault(ticket.future.get_loop(), []).append(ticket.future)
        if ticket.on_done:
            try:
                ticket.on_done(ticket)
            except Exception:  # the rest of the batch is waiting
                _log.exception("The answer to a call could not be handled.")
        ticket.is_done = True
        ticket._latch.release()
    # Waking an event loop is a system call, so each loop is woken once for a batch.
    for loop, waiting in futures.items():
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(_wake, waiting)


def _wake(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)
