"""The handles of `ledger.hold(...)` and `ledger.attach(...)`, and the ways in which a block begins and ends."""

import asyncio
import os
import sys
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, Self
from uuid import UUID

from holdkeeper.client.block_hold import BlockHold
from holdkeeper.client.block_state import BlockState, Standing
from holdkeeper.client.deadline import Deadline
from holdkeeper.client.engine import Engine
from holdkeeper.client.futures import all_done, outlast_cancellation
from holdkeeper.client.steps import Awaiting, Blocking, Request, Steps, operation, run, run_async
from holdkeeper.errors import HoldkeeperError, InvalidInput
from holdkeeper.model import Amount, Duration, Hold
from holdkeeper.values import to_amount, to_optional_text, to_seconds

_GENERATOR_EXIT_SECONDS = 1


class _Block:
    def __init__(self, engine: Callable[[], Engine], take: Callable[[], Steps[BlockHold]]) -> None:
        self._engine = engine
        self._take = take
        self._hold_if_entered: BlockHold | None = None
        self._deadline: Deadline | None = None  # if it was started

    @property
    def _hold(self) -> BlockHold:
        if self._hold_if_entered is None:
            raise HoldkeeperError("The block has no hold until it is entered; use it in a `with`, or call start().")
        return self._hold_if_entered

    @property
    def _state(self) -> BlockState:
        return self._hold.state

    @property
    def id(self) -> UUID:
        return self._state.hold_id

    @property
    def reserved(self) -> bool:
        """False if `on_outage="allow"` let the block run with no money reserved. Its cost is recorded all the same."""
        return self._hold.is_reserved

    @property
    def lost(self) -> bool:
        """True once it is found that someone else closed the hold. Costs that are reported still count."""
        return self._state.standing is Standing.LOST

    @property
    def lapsed(self) -> bool:
        """True while the last confirmed renewal is older than the ttl, so that the hold may have expired."""
        return self._state.is_lapsed

    def note(self, total: Amount) -> None:
        """`progress` with no I/O: it is sent with the next renewal, and at the end."""
        state = self._state
        if state.has_ended and not self._deadline:
            raise HoldkeeperError("The block has ended, so nothing would send this note; call progress or settle.")
        if state.pid != os.getpid():
            raise HoldkeeperError("Only the process that is in the block sends notes; call progress or settle.")
        state.note(to_amount(total, "total"))
        self._extend_deadline()
        if state.has_ended:
            self._hold.report()

    @operation
    def progress(self, total: Amount) -> Steps[Hold]:
        """Charge the cost so far. `total` is cumulative."""
        self._extend_deadline()
        return self._hold.progress(to_amount(total, "total"))

    @operation
    def resize(self, amount: Amount) -> Steps[Hold]:
        """Change the estimate. Raising it needs room."""
        self._extend_deadline()
        return self._hold.resize(to_amount(amount))

    @operation
    def settle(self, actual: Amount) -> Steps[Hold]:
        """State the whole cost, and close the hold."""
        return self._hold.settle(to_amount(actual, "actual"))

    @operation
    def release(self, reason: str | None = None) -> Steps[Hold]:
        """Close the hold, charging only what was reported."""
        return self._hold.release(to_optional_text(reason, "reason"))

    def _extend_deadline(self) -> None:
        if self._deadline:
            self._deadline.extend()

    def _enter(self) -> Steps[Self]:
        if self._hold_if_entered is not None:
            raise HoldkeeperError("A block is entered once; call hold() or attach() again for another.")
        self._hold_if_entered = yield from self._take()
        return self

    def _start(self, deadline: Duration) -> Steps[Self]:
        if not (seconds := to_seconds(deadline, "deadline")):
            raise InvalidInput("deadline must be more than 0 seconds.")
        yield from self._enter()
        self._deadline = Deadline(self, self._state, seconds, self._hold.finish_later)
        self._hold.engine.deadlines.add(self._deadline)
        return self

    def _mark_ended(self) -> bool:
        """False in a forked child, which must not close its parent's hold, and once no thread can run any more."""
        self._state.has_ended = True
        return self._state.pid == os.getpid() and not sys.is_finalizing()

    def _finish_in_background(self, *, is_silent: bool) -> Future[None]:
        hold = self._hold
        return hold.engine.start_background_write("exit", lambda: hold.finish(is_silent=is_silent))

    def _prepare_end(self, actual: Amount | None) -> None:
        state = self._state
        if state.pid != os.getpid():
            raise HoldkeeperError("Only the process that started the block can end it; call settle or release.")
        if actual is not None:
            state.begin_closing(state.call("settle", amount=str(to_amount(actual, "actual"))))
        if self._deadline:
            self._hold.engine.deadlines.take(self._deadline)

    def _start_last_writes(self) -> Future[None] | None:
        """Returns them if they are worth waiting for."""
        if self._mark_ended() and self._hold.is_worth_waiting(is_silent=True):
            with suppress(RuntimeError):  # no thread could be started
                return self._finish_in_background(is_silent=True)
        self._hold.finish_later()
        return None


class HoldBlock(_Block, Blocking):
    """The handle of a block on a `Ledger`."""

    def _answer(self, request: Request) -> Any:
        return self._engine().answer(request)

    def start(self, *, deadline: Duration) -> Self:
        """Enter the block without a `with`. It ends by itself if it is dropped, or reports nothing for `deadline`."""
        return run(self._start(deadline), self._answer)

    def end(self, actual: Amount | None = None) -> None:
        """Settle at `actual`, or else leave the block as a `with` would. A failure is logged, and the cost is kept."""
        self._prepare_end(actual)
        if isinstance(sys.exception(), GeneratorExit) and self._mark_ended():
            self._leave_in_closing_generator()
        elif writes := self._start_last_writes():
            wait([writes], self._hold.engine.database.timeout)

    def __enter__(self) -> Self:
        return run(self._enter(), self._answer)

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        if not self._mark_ended():
            return
        if error_type is GeneratorExit:
            self._leave_in_closing_generator()
        else:
            self._leave(is_silent=error_type is not None)

    def _leave_in_closing_generator(self) -> None:
        """The garbage collector closes a generator on any thread, even one that the last writes would wait for."""
        try:
            writes = self._hold.engine.start_background_write("exit", lambda: self._leave(is_silent=True))
        except RuntimeError:  # no thread could be started
            self._hold.finish_later()
        else:
            wait([writes], _GENERATOR_EXIT_SECONDS)

    def _leave(self, *, is_silent: bool) -> None:
        if self._hold.is_worth_waiting(is_silent=is_silent):
            self._hold.finish(is_silent=is_silent)
        else:
            self._hold.finish_later()


class AsyncHoldBlock(_Block, Awaiting):
    """The handle of a block on an `AsyncLedger`."""

    async def _answer(self, request: Request) -> Any:
        return await self._engine().answer_async(request)

    async def start(self, *, deadline: Duration) -> Self:
        """Enter the block without a `with`. It ends by itself if it is dropped, or reports nothing for `deadline`."""
        return await run_async(self._start(deadline), self._answer)

    def end(self, actual: Amount | None = None) -> Coroutine[Any, Any, None]:
        """Settle at `actual`, or else leave the block as a `with` would. A failure is logged, and the cost is kept.

        The writes begin with the call, so a task that is cancelled before its first step loses nothing.
        """
        self._prepare_end(actual)
        return self._wait_for(self._start_last_writes())

    async def _wait_for(self, writes: Future[None] | None) -> None:
        if writes:
            await all_done([writes], self._hold.engine.database.timeout)

    async def __aenter__(self) -> Self:
        return await run_async(self._enter(), self._answer)

    async def __aexit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        if not self._mark_ended():
            return
        if not self._hold.is_worth_waiting(is_silent=error_type is not None):
            self._hold.finish_later()
            return
        if cancellation := await outlast_cancellation(self._finish_in_background(is_silent=error_type is not None)):
            if error_type is None:
                raise cancellation
            if not issubclass(error_type, asyncio.CancelledError) and (task := asyncio.current_task()):
                task.get_loop().call_soon(_cancel_again, task, cancellation)


def _cancel_again(task: asyncio.Task[Any], cancellation: asyncio.CancelledError) -> None:
    """Deliver the cancellation that the block's own exception took the place of, unless a timeout has withdrawn it."""
    if task.cancelling() and task.cancel(*cancellation.args):
        task.uncancel()
