"""What a ledger runs on in one process: its connections, threads and policy workers, and how it waits for them."""

import asyncio
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from holdkeeper.client.batcher import Batcher, Ticket
from holdkeeper.client.lease import Lease
from holdkeeper.client.steps import Change, Query, Request
from holdkeeper.db.connection import Database
from holdkeeper.db.results import HOLD_ID, STATUS
from holdkeeper.db.threads import Patrol, in_background
from holdkeeper.errors import HoldkeeperError
from holdkeeper.policy.runner import Runner

# How long an interrupted reserve waits to see its hold released. After that, this goes on in the background.
_UNDO_SECONDS = 2


class Engine:
    def __init__(self, database: Database) -> None:
        self.database = database
        self.batcher = Batcher(database)
        self.leases = Patrol("renewal", 0.1, Lease.renew_if_due)
        self.runner = Runner()
        # The ids that blocks chose for reserves with an unknown outcome, by tenant and reference.
        self.unconfirmed_ids: dict[tuple[str, str], str] = {}
        self._query_threads = ThreadPoolExecutor(32, "holdkeeper-query")
        self._undoing: set[Future[None]] = set()

    def close(self) -> None:
        for undo in list(self._undoing):
            undo.result()
        for lease in list(self.leases.members):
            self.leases.discard(lease)
        self.batcher.close()
        self.runner.close()
        self._query_threads.shutdown(wait=False)
        self.database.close()

    def answer(self, request: Request) -> Any:
        if isinstance(request, Query):
            return self.database.rows(request.sql, request.params, needs="ledger")
        if not isinstance(request, Change):
            return request.work()
        ticket = Ticket(request.call)
        try:
            return self.batcher.submit(ticket).wait()
        except BaseException as error:
            if error is not ticket.error and request.call["op"] == "reserve":  # such as Ctrl-C
                with suppress(TimeoutError):
                    self._undo(ticket).result(_UNDO_SECONDS)
            raise

    async def answer_async(self, request: Request) -> Any:
        if isinstance(request, Change):
            future = asyncio.get_running_loop().create_future()
            ticket = self.batcher.submit(Ticket(request.call, future))
            try:
                await future
            except asyncio.CancelledError:
                # Any other change goes on without its caller: a reported cost must be recorded.
                if request.call["op"] == "reserve":
                    await asyncio.wait([asyncio.wrap_future(self._undo(ticket))], timeout=_UNDO_SECONDS)
                raise
            return ticket.wait()
        if isinstance(request, Query):
            deadline = time.monotonic() + self.database.timeout
            return await asyncio.get_running_loop().run_in_executor(
                self._query_threads,
                lambda: self.database.rows(
                    request.sql, request.params, needs="ledger", timeout=deadline - time.monotonic()
                ),
            )
        try:
            return await asyncio.wrap_future(in_background("task", request.work))
        except asyncio.CancelledError:
            request.abandon()
            raise

    def _undo(self, reserve: Ticket) -> Future[None]:
        """Nobody will learn of this reserve's hold, so release it if it turns out to have been taken."""
        reserve.is_unwanted = True

        def release() -> None:
            with suppress(HoldkeeperError):
                result = reserve.wait()
                if result[STATUS] == "ok":  # not a replay of someone else's
                    call = {"op": "release", "hold_id": result[HOLD_ID].hex, "note": "cancelled"}
                    self.batcher.submit(Ticket(call)).wait()

        undo = in_background("undo", release)
        self._undoing.add(undo)
        undo.add_done_callback(self._undoing.discard)
        return undo
