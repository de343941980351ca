"""What a ledger runs on in one process: its connections, threads and policy workers, and how it waits for them."""

import asyncio
import atexit
import os
import time
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, Protocol

from holdkeeper.client.batcher import Batcher
from holdkeeper.client.block_state import BlockState
from holdkeeper.client.deadline import Deadline
from holdkeeper.client.futures import all_done
from holdkeeper.client.lease import Lease
from holdkeeper.client.outage import OutageWatch
from holdkeeper.client.outbox import Outbox
from holdkeeper.client.outbox_entry import COSTS
from holdkeeper.client.steps import Change, Query, Request, Task
from holdkeeper.client.tickets import Call, Ticket, is_new_reserve
from holdkeeper.client.withdrawals import Withdrawals, reference_of
from holdkeeper.db.connection import Database
from holdkeeper.db.results import Result
from holdkeeper.db.threads import PolledSet, in_background
from holdkeeper.errors import Unavailable
from holdkeeper.policy.runner import Runner

# How long an interrupted reserve waits to see its hold released. After that, this goes on in the background.
_WITHDRAWAL_SECONDS = 2
_CANCELLATION_SECONDS = 0.01  # for a task that has been cancelled to run


class OpenBlock(Protocol):
    def send_if_due(self, now: float) -> None: ...

    def report(self) -> None:
        """Give the outbox what has been noted."""


class Engine:
    def __init__(self, database: Database, *, keeps_costs: bool) -> None:
        self.database = database
        self.outages = OutageWatch(database)
        weakref.finalize(self, self.outages.stop)  # or a ledger that was dropped would go on probing
        self.batcher = Batcher(database, self.outages)
        self.outbox = Outbox(self._submit, database.timeout)
        self.open_blocks = PolledSet[OpenBlock]("renewal", 0.1, lambda block, now: block.send_if_due(now))
        self.deadlines = PolledSet("started", 0.1, self._end_if_due)
        self.runner = Runner()
        # The ids that blocks chose for reserves with an unknown outcome, by tenant and reference.
        self.unconfirmed_ids: dict[tuple[str, str], str] = {}
        self._on_cost_done = self.outbox.keep_if_unconfirmed if keeps_costs else None
        self._withdrawals = Withdrawals(self.outbox)
        self._awaited_references: set[tuple[str, str]] = set()  # of the reserves that tasks are waiting for
        self._query_threads = ThreadPoolExecutor(database.size, "holdkeeper-query")
        self._background_writes: set[Future[None]] = set()
        _engines.add(self)

    def _submit(self, ticket: Ticket) -> None:
        """As a method, this keeps the engine alive while its outbox has work, so that the program's exit finds it."""
        self.batcher.submit(ticket)

    def start_lease(self, state: BlockState) -> Lease:
        lease = Lease(state, self._submit, self.outbox)
        self.open_blocks.add(lease)
        return lease

    def _end_if_due(self, deadline: Deadline, now: float) -> None:
        if (cause := deadline.cause_to_end(now)) and self.deadlines.take(deadline):
            deadline.end_block(cause)

    def start_background_write(self, name: str, work: Callable[[], None]) -> Future[None]:
        """Run writes in a thread, which no cancellation reaches, and which `finish` waits for."""
        write = in_background(name, work)
        self._background_writes.add(write)
        write.add_done_callback(self._background_writes.discard)
        return write

    def finish(self) -> Unavailable | None:
        """Send what open blocks have noted, and wait for every write. The error counts the costs that were not sent."""
        self.outages.stop()
        for deadline in list(self.deadlines.members):
            self.deadlines.discard(deadline)
            deadline.end_block("its ledger is closing")
        for block in list(self.open_blocks.members):
            block.report()  # first, in case the program is killed during the waits
        wait(list(self._background_writes))
        self.batcher.drain()
        self._withdrawals.hand_over(self.database.timeout)
        for block in list(self.open_blocks.members):
            self.open_blocks.discard(block)
            block.report()
        return self.outbox.close()

    def close(self) -> None:
        unsent = self.finish()
        self.outages.join()
        self.batcher.close()
        self.runner.close()
        self._query_threads.shutdown()
        _engines.discard(self)
        if unsent:
            raise unsent

    def answer(self, request: Request) -> Any:
        if isinstance(request, Change):
            return self._change(request)
        if isinstance(request, Query):
            return self._query(request, self.database.timeout)
        return request.work()

    def answer_async(self, request: Request) -> Awaitable[Any]:
        if isinstance(request, Change):
            if self.outages.silence and (error := self._error_in_outage(request)):
                return self._fail_async(request, error)
            return self._reserve_async(request) if _may_reuse_reference(request.call) else self._change_async(request)
        return self._query_async(request) if isinstance(request, Query) else _work_async(request)

    def _error_in_outage(self, change: Change) -> Unavailable | None:
        if is_new_reserve(change.call) and (outage := self.outages.known_outage()):
            change.outage, seconds = outage, time.monotonic() - outage.began_at
            return Unavailable(
                f"The database has not answered for {seconds:.0f} s, so this reserve was not sent. {outage.cause}"
            )
        return None

    def _ticket(self, change: Change, future: asyncio.Future[None] | None = None) -> Ticket:
        if self.outbox:
            self.outbox.send_ahead_of(change.call)
        is_kept = change.call["op"] in COSTS and not change.has_minted_reference
        ticket = Ticket(change.call, future, self._on_cost_done if is_kept else None)
        ticket.unconfirmed = change.unconfirmed
        return ticket

    def _change(self, change: Change) -> Result:
        if self.outages.silence and (refusal := self._error_in_outage(change)):
            raise refusal
        earlier = _may_reuse_reference(change.call) and self._withdrawals.in_the_way_of(change.call)
        if earlier and wait(earlier, self.database.timeout).not_done:
            raise _still_withdrawing()
        ticket = self._ticket(change)
        try:
            return self.batcher.submit_from_blocking_caller(ticket).wait()
        except BaseException as error:
            if error is not ticket.error and (withdrawal := self._abandon(ticket)):  # such as Ctrl-C
                wait([withdrawal], _WITHDRAWAL_SECONDS)
            raise
        finally:
            change.unconfirmed = ticket.unconfirmed

    async def _change_async(self, change: Change) -> Result:
        future = asyncio.get_running_loop().create_future()
        ticket = self.batcher.submit(self._ticket(change, future))
        try:
            await future
        except asyncio.CancelledError:
            if withdrawal := self._abandon(ticket):
                await all_done([withdrawal], _WITHDRAWAL_SECONDS)
            raise
        if ticket.error and change.withdraws_on_failure:
            self._abandon(ticket)
        change.unconfirmed = ticket.unconfirmed
        return ticket.wait()

    async def _fail_async(self, change: Change, error: Exception) -> None:
        try:
            await asyncio.sleep(0)  # or a caller that retries at once would keep every other task from running
        except asyncio.CancelledError:
            if change.unconfirmed:  # it repeats an attempt that may have taken a hold
                self._abandon(self._ticket(change))
            raise
        raise error

    async def _reserve_async(self, change: Change) -> Result:
        reference = reference_of(change.call)
        if reference in self._awaited_references:
            # That other task may have been cancelled a moment ago, and not have started its withdrawal yet.
            await asyncio.sleep(_CANCELLATION_SECONDS)
        earlier = self._withdrawals.in_the_way_of(change.call)
        if earlier and not await all_done(earlier, self.database.timeout):
            raise _still_withdrawing()
        self._awaited_references.add(reference)
        try:
            return await self._change_async(change)
        finally:
            self._awaited_references.discard(reference)

    def _query(self, query: Query, timeout: float) -> Any:
        with self.outages.reading():
            return self.database.rows(query.sql, query.params, needs="ledger", timeout=timeout, is_quick=True)

    async def _query_async(self, query: Query) -> Any:
        deadline = time.monotonic() + self.database.timeout

        def fetch() -> Any:
            return self._query(query, deadline - time.monotonic())

        try:
            fetching = self._query_threads.submit(fetch)
        except RuntimeError:  # pools take no work once the program is exiting
            fetching = in_background("query", fetch)
        return await asyncio.wrap_future(fetching)

    def _abandon(self, ticket: Ticket) -> Future[None] | None:
        ticket.abandon()
        return self._withdrawals.start(ticket) if is_new_reserve(ticket.call) else None


def _may_reuse_reference(call: Call) -> bool:
    """Whether it is a reserve whose caller chose its reference. Any other's is the hold's id, and so is unique."""
    return call["op"] == "reserve" and call["reference"] is not call["hold_id"]


async def _work_async(task: Task) -> Any:
    try:
        return await asyncio.wrap_future(in_background("task", task.work))
    except asyncio.CancelledError:
        task.abandon()
        raise


def _still_withdrawing() -> Unavailable:
    return Unavailable(
        "The database has not confirmed that a cancelled reserve with this reference is withdrawn, so this one was "
        "not sent; repeat it when the database is back."
    )


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()
os.register_at_fork(after_in_child=_engines.clear)


@atexit.register
def _finish_all() -> None:
    """The threads die with the program, so a ledger that was never closed would lose the costs not yet sent."""
    for engine in list(_engines):
        engine.finish()
