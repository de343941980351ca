"""Calls that are in flight together share a round trip and a commit. This sends each call the way that suits it."""

import math
import time

from holdkeeper.client.lane import Lane
from holdkeeper.client.locked_budgets import LockedBudgets
from holdkeeper.client.outage import OutageWatch
from holdkeeper.client.sender import Sender
from holdkeeper.client.tickets import RENEWAL_SECONDS, OpenTickets, Ticket, is_estimate
from holdkeeper.db.connection import Database
from holdkeeper.errors import HoldkeeperError, Unavailable

MOST_QUEUED = 10_000  # in the lane, and again for locked budgets; beyond that, no estimate is taken
_MOST_RENEWALS_IN_BATCH = 2048  # so that thousands of short leases are kept alive over a slow network


class Batcher:
    def __init__(self, database: Database, outages: OutageWatch) -> None:
        self._database = database
        self._open = OpenTickets(database.timeout, outages)
        self._locked = LockedBudgets(self._new_sender, self._queue, self._admit)
        self._callers_own = self._new_sender(database.timeout)
        self._calls = Lane(self._new_sender().send, self._new_sender().send)
        # A lane of their own, so that no queue of calls and no wait for a budget makes a lease lapse.
        self._renewals = Lane(self._new_sender(RENEWAL_SECONDS).send, most_in_batch=_MOST_RENEWALS_IN_BATCH)
        self._sent_by_caller: Ticket | None = None

    def submit(self, ticket: Ticket) -> Ticket:
        self._open.add(ticket)
        queued = len(self._calls.tickets)
        if queued < MOST_QUEUED or self._admit([ticket], queued):
            self._queue(ticket)
        return ticket

    def submit_from_blocking_caller(self, ticket: Ticket) -> Ticket:
        """A call that has no other to share a batch with is sent by its own thread, which saves two hand-overs.

        It needs an idle connection: a signal's handler that interrupted a wait for one would queue behind that wait.
        """
        if self._open or not self._database.pool.idle:
            return self.submit(ticket)
        try:
            self._sent_by_caller = ticket
            self._open.add(ticket)
            self._callers_own.attempt([ticket])
        except Unavailable:
            self._queue(ticket)
        except HoldkeeperError as error:
            self._open.fail([ticket], error)
        except BaseException:  # such as Ctrl-C; the lane finishes the call, if it is still wanted
            ticket.abandon()
            self._queue(ticket)
            raise
        finally:
            self._sent_by_caller = None
        return ticket

    def drain(self) -> None:
        """Let the calls in flight finish."""
        tickets = list(self._open)
        # A signal's handler may be running on the thread that was sending this one.
        if (interrupted := self._sent_by_caller) and interrupted in tickets:
            interrupted.unconfirmed += 1
            self._queue(interrupted)
        for ticket in tickets:
            ticket.join(max(ticket.deadline - time.monotonic(), 0) + 1)

    def close(self) -> None:
        self._calls.close()
        self._renewals.close()

    def _new_sender(self, most_seconds: float = math.inf) -> Sender:
        return Sender(self._database, self._open, lambda busy: self._locked.take(busy), most_seconds=most_seconds)

    def _queue(self, ticket: Ticket) -> None:
        (self._renewals if ticket.is_renewal else self._calls).put(ticket)

    def _admit(self, tickets: list[Ticket], waiting: int) -> list[Ticket]:
        """Fail the new estimates that find no room behind so many others, and return the rest."""
        room = max(MOST_QUEUED - waiting, 0)
        refused = [ticket for ticket in tickets[room:] if is_estimate(ticket.call) and not ticket.waited_for]
        if not refused:
            return tickets
        self._open.fail(
            refused, Unavailable(f"{MOST_QUEUED} calls are waiting for the database already; try again later.")
        )
        return [ticket for ticket in tickets if not ticket.is_done]
