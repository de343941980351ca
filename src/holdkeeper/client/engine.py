"""What a ledger runs on in one process: its connections, threads and policy workers, and how it waits for them."""

import asyncio
import atexit
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from holdkeeper.client.batcher import Batcher
from holdkeeper.client.lease import Lease
from holdkeeper.client.steps import Change, Query, Request
from holdkeeper.client.tickets import Ticket
from holdkeeper.db.connection import Database
from holdkeeper.db.results import STATUS
from holdkeeper.db.threads import PolledSet, in_background
from holdkeeper.errors import HoldkeeperError, Unavailable
from holdkeeper.policy.runner import Runner

_log = logging.getLogger("holdkeeper")

# How long an interrupted reserve waits to see its hold released. After that, this goes on in the background.
_UNDO_SECONDS = 2


class Engine:
    def __init__(self, database: Database) -> None:
        self.database = database
        self.batcher = Batcher(database)
        self.leases = PolledSet("renewal", 0.1, self._tend)
        self.runner = Runner()
        # The ids that blocks chose for reserves with an unknown outcome, by tenant and reference.
        self.unconfirmed_ids: dict[tuple[str, str], str] = {}
        self._query_threads = ThreadPoolExecutor(32, "holdkeeper-query")
        self._background_writes: set[Future[None]] = set()
        self._is_ending = False
        _engines.add(self)

    def end_lease(self, lease: Lease) -> None:
        """A cost that an outage kept from the database stays in `leases`, and is sent until it is confirmed."""
        lease.has_ended = True
        if not lease.has_unsent_cost:
            self.leases.discard(lease)

    def _tend(self, lease: Lease, now: float) -> None:
        lease.renew_if_due(now)
        if lease.has_ended:
            self.end_lease(lease)

    def start_background_write(self, name: str, work: Callable[[], None]) -> Future[None]:
        """Run writes in a thread, which no cancellation reaches, and which `finish` waits for."""
        write = in_background(name, work)
        self._background_writes.add(write)
        write.add_done_callback(self._background_writes.discard)
        return write

    def finish(self) -> None:
        """Send what open blocks have noted, and wait for every write that is under way."""
        self._is_ending = True
        for lease in list(self.leases.members):
            lease.report()
        wait(list(self._background_writes))
        self.batcher.drain()

    def close(self) -> None:
        self.finish()
        for lease in list(self.leases.members):
            self.leases.discard(lease)
        self.batcher.close()
        self.runner.close()
        self._query_threads.shutdown()
        _engines.discard(self)

    def answer(self, request: Request) -> Any:
        if isinstance(request, Query):
            return self.database.rows(request.sql, request.params, needs="ledger", is_quick=True)
        if not isinstance(request, Change):
            return request.work()
        ticket = Ticket(request.call)
        try:
            return self.batcher.submit(ticket).wait()
        except BaseException as error:
            if error is not ticket.error and (undo := self._abandon(ticket)):  # such as Ctrl-C
                wait([undo], _UNDO_SECONDS)
            raise

    async def answer_async(self, request: Request) -> Any:
        if isinstance(request, Change):
            future = asyncio.get_running_loop().create_future()
            ticket = self.batcher.submit(Ticket(request.call, future))
            try:
                await future
            except asyncio.CancelledError:
                if undo := self._abandon(ticket):
                    await asyncio.wait([asyncio.wrap_future(undo)], timeout=_UNDO_SECONDS)
                raise
            return ticket.wait()
        if isinstance(request, Query):
            return await self._query_async(request)
        try:
            return await asyncio.wrap_future(in_background("task", request.work))
        except asyncio.CancelledError:
            request.abandon()
            raise

    async def _query_async(self, query: Query) -> Any:
        deadline, stop = time.monotonic() + self.database.timeout, threading.Event()

        def fetch() -> Any:
            timeout = deadline - time.monotonic()
            return self.database.rows(
                query.sql, query.params, needs="ledger", timeout=timeout, stop=stop, is_quick=True
            )

        try:
            fetching = self._query_threads.submit(fetch)
        except RuntimeError:  # pools take no work once the program is exiting
            fetching = in_background("query", fetch)
        try:
            return await asyncio.wrap_future(fetching)
        except asyncio.CancelledError:
            stop.set()  # or its retries could undo a later set_budget
            raise

    def _abandon(self, ticket: Ticket) -> Future[None] | None:
        """Its caller has gone. A cost must still be recorded, but an estimate is withdrawn."""
        ticket.is_unwanted = ticket.call["op"] in ("reserve", "resize")
        return (
            self.start_background_write("undo", lambda: self._undo(ticket)) if ticket.call["op"] == "reserve" else None
        )

    def _undo(self, reserve: Ticket) -> None:
        """Nobody will learn of this reserve's hold, so release it if it turns out to have been taken."""
        reserve.join(self.database.timeout + 1)
        attempts = [reserve]
        try:
            if not reserve.result and (reserve.unconfirmed or isinstance(reserve.error, Unavailable)):
                # An attempt may still be on its way. Once a repeat is answered, that attempt can take nothing.
                attempts += self._insist(reserve.call, reserve.may_apply_until)
            if not attempts[-1].result or attempts[-1].result[STATUS] != "ok":  # a replay is someone else's
                return
            # Each repeat raises the hold's version. Beyond ours, another caller has the reference, and needs the hold.
            release = {"op": "release", "hold_id": reserve.call["hold_id"], "note": "cancelled"}
            for version in range(1 + sum(attempt.unconfirmed for attempt in attempts)):
                if self._insist(release | {"seen_version": version})[-1].result[STATUS] != "changed":
                    break
        except HoldkeeperError as error:
            _log.error("A cancelled reserve may have left hold %s open: %s", reserve.call["hold_id"], error)

    def _insist(self, call: dict[str, Any], may_apply_until: float = 0) -> list[Ticket]:
        """Outlast any outage, until the ledger or the program ends. The last of the attempts has the answer."""
        attempts = []
        while True:
            attempt = Ticket(call)
            attempt.may_apply_until = may_apply_until
            attempts.append(self.batcher.submit(attempt))
            try:
                attempt.wait()
                return attempts
            except Unavailable:
                may_apply_until = attempt.may_apply_until
                if self._is_ending:
                    raise
                time.sleep(0.5)  # a full queue refuses at once


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()
os.register_at_fork(after_in_child=_engines.clear)


@atexit.register
def _finish_all() -> None:
    """The threads die with the program, so a ledger that was never closed would lose the costs in their hands."""
    for engine in list(_engines):
        engine.finish()


async def outlast_cancellation(work: Future[None]) -> asyncio.CancelledError | None:
    """Wait until `work` is done, and return the cancellation that came meanwhile, if any."""
    done = asyncio.wrap_future(work)
    cancellation = None
    while not done.done():
        try:
            await asyncio.wait([done])
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation and done.exception():
        cancellation.__cause__ = done.exception()
    elif not cancellation:
        done.result()
    return cancellation
