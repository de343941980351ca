"""Calls that are in flight together share a round trip and a commit. This sends each call the way that suits it."""

import time

from holdkeeper.client.lane import Lane
from holdkeeper.client.locked_budgets import LockedBudgets
from holdkeeper.client.sender import Sender
from holdkeeper.client.tickets import OpenTickets, Ticket
from holdkeeper.db.connection import Database
from holdkeeper.errors import HoldkeeperError, Unavailable

MOST_QUEUED = 10_000  # beyond that, it takes no estimates
ESTIMATES = ("reserve", "resize")
_RENEWAL_SECONDS = 2
_MOST_RENEWALS_IN_BATCH = 2048  # so that thousands of short leases are kept alive over a slow network


class Batcher:
    def __init__(self, database: Database) -> None:
        self._timeout = database.timeout
        self._open = OpenTickets()
        locked = LockedBudgets(lambda name: Sender(database, self._open, locked.take, wait_for=name), self._queue)
        self._callers_own = Sender(database, self._open, locked.take)
        self._calls = Lane(Sender(database, self._open, locked.take).send)
        # A lane of their own, so that no queue of calls and no wait for a budget makes a lease lapse.
        renewer = Sender(database, self._open, locked.take, most_seconds=_RENEWAL_SECONDS)
        self._renewals = Lane(renewer.send, _MOST_RENEWALS_IN_BATCH)
        self._sent_by_caller: Ticket | None = None

    def submit(self, ticket: Ticket) -> Ticket:
        self._open.add(ticket, _RENEWAL_SECONDS if ticket.is_renewal else self._timeout)
        if len(self._calls.tickets) >= MOST_QUEUED and ticket.call["op"] in ESTIMATES:
            full = Unavailable(f"{MOST_QUEUED} calls are waiting for the database already; try again later.")
            self._open.fail([ticket], full)
        else:
            self._queue(ticket)
        return ticket

    def submit_from_blocking_caller(self, ticket: Ticket) -> Ticket:
        """A call that has no other to share a batch with is sent by its own thread, which saves two hand-overs."""
        if self._open:
            return self.submit(ticket)
        self._open.add(ticket, self._timeout)
        self._sent_by_caller = ticket
        try:
            self._callers_own.attempt([ticket], self._timeout)
        except Unavailable:
            self._queue(ticket)
        except HoldkeeperError as error:
            self._open.fail([ticket], error)
        except BaseException:  # such as Ctrl-C; the lane finishes the call, unless its caller withdraws it
            self._queue(ticket)
            raise
        finally:
            self._sent_by_caller = None
        return ticket

    def drain(self) -> None:
        """Let the calls in flight finish."""
        if interrupted := self._sent_by_caller:  # a signal handler may be running on the thread that was sending it
            self._queue(interrupted)
        for ticket in self._open:
            ticket.join(max(ticket.deadline - time.monotonic(), 0) + 1)

    def close(self) -> None:
        self._calls.close()
        self._renewals.close()

    def _queue(self, ticket: Ticket) -> None:
        (self._renewals if ticket.is_renewal else self._calls).put(ticket)
