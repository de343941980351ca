"""`with ledger.hold(...)` and `with ledger.attach(...)`: a hold that is renewed while the block runs."""

import asyncio
import logging
import os
from collections.abc import Callable
from decimal import Decimal
from typing import Any, Self
from uuid import UUID

from holdkeeper.client.calls import Calls
from holdkeeper.client.engine import Engine
from holdkeeper.client.lease import Lease
from holdkeeper.client.steps import Awaiting, Blocking, Request, Steps, operation, run, run_async
from holdkeeper.db.results import HOLD_ID, TTL_SECONDS, Result
from holdkeeper.db.threads import in_background
from holdkeeper.errors import Conflict, HoldClosed, HoldkeeperError, Unavailable
from holdkeeper.model import Amount, Hold
from holdkeeper.values import to_amount

_log = logging.getLogger("holdkeeper")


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
        self._raise_noted(total)

    @operation
    def progress(self, total: Amount) -> Steps[Hold]:
        """Charge the cost so far. `total` is cumulative."""
        noted = self._raise_noted(total)
        hold = yield from Calls.progress.steps(self._calls, self.id, noted)
        self._lease.confirmed = max(self._lease.confirmed, noted)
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
        self._lease.confirmed = Decimal("Infinity")  # the settle stands for whatever was noted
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
        self._lease.noted = max(self._lease.noted, to_amount(total, "total"))
        self._has_reported = True
        return self._lease.noted

    def _enter(self) -> Steps[Self]:
        if self._entered_by is not None:
            raise HoldkeeperError("A block is entered once; call hold() or attach() again for another.")
        result = yield from self._take()
        engine = self._engine()
        self._lease = Lease(engine.batcher, result[HOLD_ID], result[TTL_SECONDS])
        self._entered_by = os.getpid()
        self._leases = engine.leases
        self._leases.add(self._lease)
        return self

    @property
    def _has_last_writes(self) -> bool:
        is_open = self._owns_hold and not self._has_tried_to_settle and not self._lease.is_closed
        return is_open or self._unconfirmed_settle is not None or self._lease.noted > self._lease.confirmed

    def _send_noted(self) -> Steps[None]:
        if self._lease.noted > self._lease.confirmed:
            yield from _Block.progress.steps(self, self._lease.noted)

    def _last_writes(self, has_failed: bool) -> Steps[None]:
        # A caller whose settle failed has had that error already.
        is_told = has_failed or self._unconfirmed_settle is not None
        try:
            if self._unconfirmed_settle is not None:
                yield from _Block.settle.steps(self, self._unconfirmed_settle)
            yield from self._send_noted()
            if self._has_last_writes:
                if not has_failed and not self._has_reported:
                    _log.warning("Hold %s is released free of charge: its block reported no cost.", self.id)
                yield from _Block.release.steps(self)
        except HoldkeeperError as error:
            if not is_told:
                raise
            unsent = f" To repeat: {error.operation} with {error.arguments}." if isinstance(error, Unavailable) else ""
            _log.error("The last writes of hold %s failed: %s%s", self.id, error, unsent)

    def _exit(self, has_failed: bool) -> None:
        self._has_ended = True
        # A forked child that leaves the block must not close its parent's hold.
        if self._entered_by == os.getpid():
            try:
                run(self._last_writes(has_failed), lambda request: self._engine().answer(request))
            finally:
                self._leases.discard(self._lease)


class HoldBlock(_Block, Blocking):
    """The handle of a block on a `Ledger`."""

    def _answer(self, request: Request) -> Any:
        return self._engine().answer(request)

    def __enter__(self) -> Self:
        return run(self._enter(), self._answer)

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        self._exit(error_type is not None)


class AsyncHoldBlock(_Block, Awaiting):
    """The handle of a block on an `AsyncLedger`."""

    async def _answer(self, request: Request) -> Any:
        return await self._engine().answer_async(request)

    async def __aenter__(self) -> Self:
        return await run_async(self._enter(), self._answer)

    async def __aexit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        if not self._has_last_writes:
            self._exit(error_type is not None)
            return
        # In a thread, which no cancellation reaches. A cancellation is passed on once the writes are done.
        writes = asyncio.wrap_future(in_background("exit", lambda: self._exit(error_type is not None)))
        cancellation = None
        while not writes.done():
            try:
                await asyncio.wait([writes])
            except asyncio.CancelledError as error:
                cancellation = error
        if cancellation:
            raise cancellation from writes.exception()
        writes.result()
