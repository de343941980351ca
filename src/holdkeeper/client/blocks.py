"""`with ledger.hold(...)` and `with ledger.attach(...)`: a hold that is renewed while the block runs."""

import asyncio
import logging
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import wait
from typing import Any, Self
from uuid import UUID

from holdkeeper.client.block_state import BlockState, Standing
from holdkeeper.client.calls import Calls
from holdkeeper.client.engine import Engine, outlast_cancellation
from holdkeeper.client.repeats import arguments_of, describe_call
from holdkeeper.client.steps import Awaiting, Blocking, Change, Request, Steps, operation, run, run_async
from holdkeeper.client.tickets import Call
from holdkeeper.db.results import REFUSALS, Result, hold_from
from holdkeeper.errors import HoldClosed, HoldkeeperError
from holdkeeper.model import Amount, Hold
from holdkeeper.values import to_amount, to_optional_text

_log = logging.getLogger("holdkeeper")

_GENERATOR_EXIT_SECONDS = 1


class _Block:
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
        self._state_if_entered: BlockState | None = None

    @property
    def _state(self) -> BlockState:
        if self._state_if_entered is None:
            raise HoldkeeperError("The block has no hold until it is entered; use it in a `with`.")
        return self._state_if_entered

    @property
    def id(self) -> UUID:
        return self._state.hold_id

    @property
    def lost(self) -> bool:
        """True once it is found that someone else closed the hold. Costs that are reported still count."""
        return self._state.standing is Standing.LOST

    @property
    def lapsed(self) -> bool:
        """True while the last confirmed renewal is older than the ttl, so that the hold may have expired."""
        return self._state.is_lapsed

    def note(self, total: Amount) -> None:
        """`progress` with no I/O: it is sent with the next renewal, and at the exit."""
        state = self._state
        if state.has_ended:
            raise HoldkeeperError("The block has ended, so nothing would send this note; call progress or settle.")
        if state.pid != os.getpid():
            raise HoldkeeperError("Only the process that is in the block sends notes; call progress or settle.")
        state.note(to_amount(total, "total"))

    @operation
    def progress(self, total: Amount) -> Steps[Hold]:
        """Charge the cost so far. `total` is cumulative."""
        noted = self._state.note(to_amount(total, "total"))
        return (yield from self._send(self._state.call("progress", amount=str(noted))))

    @operation
    def resize(self, amount: Amount) -> Steps[Hold]:
        """Change the estimate. Raising it needs room."""
        try:
            return (yield from Calls.resize.steps(self._calls, self.id, amount))
        except HoldClosed:
            self._state.on_found_closed()
            raise

    @operation
    def settle(self, actual: Amount) -> Steps[Hold]:
        """State the whole cost, and close the hold."""
        call = self._state.call("settle", amount=str(to_amount(actual, "actual")))
        self._state.begin_closing(call)
        return (yield from self._send(call))

    @operation
    def release(self, reason: str | None = None) -> Steps[Hold]:
        """Close the hold, charging only what was reported."""
        call = self._state.call("release", note=to_optional_text(reason, "reason"))
        self._state.begin_closing(call)
        try:
            if progress := self._state.unconfirmed_progress():
                yield from self._send(progress)
            return (yield from self._send(call))
        except HoldkeeperError:
            self._leave_to_outbox()
            raise

    def _send(self, call: Call) -> Steps[Hold]:
        """Make a progress, settle or release, and learn from its answer."""
        state, change, sent_at = self._state, Change(call), time.monotonic()
        is_first = state.on_sending(call)
        try:
            hold = hold_from((yield from self._calls._change(change)))
        except REFUSALS as refusal:
            state.on_refused(call, refusal)
            raise
        except HoldkeeperError as error:
            describe_call(error, call["op"], arguments_of(call) | {"id": self.id})
            raise
        if hold.replayed and is_first and not change.unconfirmed:  # so it is not this block's call that was replayed
            state.on_closed_by_another()
        state.on_confirmed(call, hold, sent_at)
        return hold

    def _leave_to_outbox(self) -> None:
        if self._state.pid == os.getpid():  # a forked child has only a copy of it, which no thread serves
            for call in self._state.unconfirmed_calls():
                self._state.on_sending(call)
                self._home.outbox.keep(call)

    def _enter(self) -> Steps[Self]:
        if self._state_if_entered is not None:
            raise HoldkeeperError("A block is entered once; call hold() or attach() again for another.")
        # The exit uses this engine too, so that its writes go out even if the ledger is closed first.
        self._home, asked_at = self._engine(), time.monotonic()
        result = yield from self._take()
        self._state_if_entered = BlockState(UUID(result["hold_id"]), result["ttl_seconds"], asked_at)
        self._lease = self._home.start_lease(self._state, asked_at)
        return self

    def _end(self) -> bool:
        """False in a forked child, which must not close its parent's hold, and once no thread can run any more."""
        self._state.has_ended = True
        return self._state.pid == os.getpid() and not sys.is_finalizing()

    @property
    def _must_release(self) -> bool:
        return self._owns_hold and self._state.standing is Standing.OPEN and self._state.closing is None

    def _exit(self, has_failed: bool) -> None:
        # A caller whose settle or release failed has had that error already.
        is_told = has_failed or self._state.closing is not None
        try:
            run(self._last_writes(has_failed), self._home.answer)
        except Exception as error:
            if not is_told:
                raise
            _log.warning("The last writes of hold %s are not confirmed: %s", self.id, error)
        finally:
            self._leave_to_outbox()
            self._home.leases.discard(self._lease)

    def _last_writes(self, has_failed: bool) -> Steps[None]:
        state, is_unreported = self._state, False
        if self._must_release:
            state.begin_closing(state.call("release", note=None))
            is_unreported = not has_failed and state.noted is None
        for call in state.unconfirmed_calls():
            hold = yield from self._send(call)
            if is_unreported and not self.lost and not hold.charged:
                _log.warning("Hold %s is released free of charge: its block reported no cost.", self.id)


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
        if not self._must_release and not self._state.unconfirmed_calls():
            self._home.leases.discard(self._lease)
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
