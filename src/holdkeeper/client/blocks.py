"""`with ledger.hold(...)` and `with ledger.attach(...)`: a hold that is renewed while the block runs."""

import asyncio
import logging
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import wait
from decimal import Decimal
from typing import Any, Self
from uuid import UUID

from holdkeeper.client.calls import Calls
from holdkeeper.client.engine import Engine, outlast_cancellation
from holdkeeper.client.lease import Lease
from holdkeeper.client.steps import Awaiting, Blocking, Request, Steps, operation, run, run_async
from holdkeeper.db.results import HOLD_ID, TTL_SECONDS, Result
from holdkeeper.errors import Conflict, HoldClosed, HoldkeeperError, Unavailable
from holdkeeper.model import Amount, Hold
from holdkeeper.values import to_amount

_log = logging.getLogger("holdkeeper")

_GENERATOR_EXIT_SECONDS = 1


class _Block:
    _lease: Lease

    def __init__(
        self,
        calls: Calls,
        engine: Callable[[], Engine],
        take: Callable[[], Steps[Result]],
        *,
        owns_hold: bool,
    ) -> None:
        self._calls = calls
        self._engine = engine
        self._take = take
        self._owns_hold = owns_hold
        self._entered_by: int | None = None
        self._has_ended = False
        self._has_reported = False
        self._has_tried_to_settle = False
        self._unconfirmed_settle: Decimal | None = None

    @property
    def id(self) -> UUID:
        return self._lease.hold_id

    @property
    def lost(self) -> bool:
        """True once it is found that someone else closed the hold. Costs that are reported still count."""
        return self._lease.is_lost

    def note(self, total: Amount) -> None:
        """`progress` with no I/O: it is sent with the next renewal, and at the exit."""
        if self._has_ended:
            raise HoldkeeperError("The block has ended, so nothing would send this note; call progress or settle.")
        if self._entered_by != os.getpid():
            raise HoldkeeperError("Only the process that is in the block sends notes; call progress or settle.")
        self._raise_noted(total)

    @operation
    def progress(self, total: Amount) -> Steps[Hold]:
        """Charge the cost so far. `total` is cumulative."""
        noted = self._raise_noted(total)
        hold = yield from Calls.progress.steps(self._calls, self.id, noted)
        self._lease.confirm(noted)
        return self._lease.observe(hold)

    @operation
    def resize(self, amount: Amount) -> Steps[Hold]:
        """Change the estimate. Raising it needs room."""
        try:
            return (yield from Calls.resize.steps(self._calls, self.id, amount))
        except HoldClosed:
            self._lease.found_closed()
            raise

    @operation
    def settle(self, actual: Amount) -> Steps[Hold]:
        """State the whole cost, and close the hold."""
        self._has_tried_to_settle = True
        self._unconfirmed_settle = to_amount(actual, "actual")
        self._lease.is_closing = True
        try:
            hold = yield from Calls.settle.steps(self._calls, self.id, actual)
        except Conflict:
            self._unconfirmed_settle = None
            self._lease.found_closed(by_another=not self._lease.is_closed)
            raise
        self._unconfirmed_settle = None
        self._lease.confirm(Decimal("Infinity"))  # the settle stands for whatever was noted
        self._lease.found_closed(by_another=hold.state != "reconciled")
        return hold

    @operation
    def release(self, reason: str | None = None) -> Steps[Hold]:
        """Close the hold, charging only what was reported."""
        yield from self._send_noted()
        self._lease.is_closing = True
        hold = yield from Calls.release.steps(self._calls, self.id, reason)
        self._has_reported = True
        self._lease.found_closed(by_another=hold.state == "reconciled" and not self._has_tried_to_settle)
        return self._lease.observe(hold)

    def _raise_noted(self, total: Amount) -> Decimal:
        self._lease.note(to_amount(total, "total"))
        self._has_reported = True
        return self._lease.noted

    def _enter(self) -> Steps[Self]:
        if self._entered_by is not None:
            raise HoldkeeperError("A block is entered once; call hold() or attach() again for another.")
        # The exit uses this engine too, so that its writes go out even if the ledger is closed first.
        self._home, asked_at = self._engine(), time.monotonic()
        result = yield from self._take()
        self._lease = Lease(self._home.batcher, result[HOLD_ID], result[TTL_SECONDS], asked_at)
        self._entered_by = os.getpid()
        self._home.leases.add(self._lease)
        return self

    @property
    def _must_release(self) -> bool:
        return self._owns_hold and not self._has_tried_to_settle and not self._lease.is_closed

    def _send_noted(self) -> Steps[None]:
        if self._lease.has_unsent_cost:
            yield from _Block.progress.steps(self, self._lease.noted)

    def _last_writes(self, has_failed: bool) -> Steps[None]:
        # A caller whose settle failed has had that error already.
        is_told = has_failed or self._unconfirmed_settle is not None
        try:
            if self._unconfirmed_settle is not None:
                yield from _Block.settle.steps(self, self._unconfirmed_settle)
            yield from self._send_noted()
            if self._must_release:
                is_unreported = not has_failed and not self._has_reported
                hold = yield from _Block.release.steps(self)
                if is_unreported and hold.state == "refunded" and not hold.charged and not hold.replayed:
                    _log.warning("Hold %s is released free of charge: its block reported no cost.", self.id)
        except Exception as error:
            if not is_told:
                raise
            unsent = f" To repeat: {error.operation} with {error.arguments}." if isinstance(error, Unavailable) else ""
            _log.error("The last writes of hold %s failed: %s%s", self.id, error, unsent)

    @property
    def _has_last_writes(self) -> bool:
        return self._must_release or self._unconfirmed_settle is not None or self._lease.has_unsent_cost

    def _end(self) -> bool:
        """False in a forked child, which must not close its parent's hold, and once no thread can run any more."""
        self._has_ended = True
        return self._entered_by == os.getpid() and not sys.is_finalizing()

    def _exit(self, has_failed: bool) -> None:
        try:
            run(self._last_writes(has_failed), self._home.answer)
        finally:
            if self._unconfirmed_settle is not None:
                self._lease.noted = self._unconfirmed_settle  # as progress, which leaves the settle to its caller
            self._home.end_lease(self._lease)


class HoldBlock(_Block, Blocking):
    """The handle of a block on a `Ledger`."""

    def _answer(self, request: Request) -> Any:
        return self._engine().answer(request)

    def __enter__(self) -> Self:
        return run(self._enter(), self._answer)

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        if not self._end():
            return
        if error_type is GeneratorExit:
            # The garbage collector closes a generator on any thread, even one that these writes would wait for.
            wait([self._home.start_background_write("exit", lambda: self._exit(True))], _GENERATOR_EXIT_SECONDS)
        else:
            self._exit(error_type is not None)


class AsyncHoldBlock(_Block, Awaiting):
    """The handle of a block on an `AsyncLedger`."""

    async def _answer(self, request: Request) -> Any:
        return await self._engine().answer_async(request)

    async def __aenter__(self) -> Self:
        return await run_async(self._enter(), self._answer)

    async def __aexit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        if not self._end():
            return
        if not self._has_last_writes:
            self._home.end_lease(self._lease)
            return
        writes = self._home.start_background_write("exit", lambda: self._exit(error_type is not None))
        if cancellation := await outlast_cancellation(writes):
            if error_type is None:
                raise cancellation
            if not issubclass(error_type, asyncio.CancelledError) and (task := asyncio.current_task()):
                task.get_loop().call_soon(_cancel_again, task, cancellation)


def _cancel_again(task: asyncio.Task[Any], cancellation: asyncio.CancelledError) -> None:
    """The block's own exception went first. A timeout that it passed through has withdrawn its request since."""
    if task.cancelling() and task.cancel(*cancellation.args):
        task.uncancel()
