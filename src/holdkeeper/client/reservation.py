"""The hold of an ordinary block: the calls that the block makes on it, and its last writes."""

import logging
import os
import threading
import time
from decimal import Decimal
from uuid import UUID

from holdkeeper.client.block_state import BlockState, Standing
from holdkeeper.client.calls import Calls
from holdkeeper.client.engine import Engine
from holdkeeper.client.repeats import arguments_of, describe_call
from holdkeeper.client.steps import Change, Steps, run
from holdkeeper.client.tickets import Call
from holdkeeper.db.results import REFUSALS, Result, hold_from
from holdkeeper.errors import HoldClosed, HoldkeeperError
from holdkeeper.model import Amount, Hold

_log = logging.getLogger("holdkeeper")


class Reservation:
    def __init__(self, calls: Calls, engine: Engine, taken: Result, asked_at: float, *, owns_hold: bool) -> None:
        self.state = BlockState(UUID(taken["hold_id"]), taken["ttl_seconds"], asked_at)
        self.engine = engine  # the last writes use it even if the ledger is closed first
        self._calls = calls
        self._owns_hold = owns_hold
        self._finishing = threading.Lock()
        self._lease = engine.start_lease(self.state, asked_at)

    def progress(self, total: Decimal) -> Steps[Hold]:
        return self._send(self.state.call("progress", amount=str(self.state.note(total))))

    def resize(self, amount: Amount) -> Steps[Hold]:
        try:
            return (yield from Calls.resize.steps(self._calls, self.state.hold_id, amount))
        except HoldClosed:
            self.state.on_found_closed()
            raise

    def close(self, call: Call) -> Steps[Hold]:
        """Settle or release."""
        self.state.begin_closing(call)
        if call["op"] == "settle":
            return (yield from self._send(call))
        try:
            if progress := self.state.unconfirmed_progress():
                yield from self._send(progress)
            return (yield from self._send(call))
        except HoldkeeperError:
            self.report()
            raise

    def report(self) -> None:
        """Leave all that is unconfirmed to the outbox."""
        if self.state.pid == os.getpid():  # a forked child has only a copy of it, which no thread serves
            for call in self.state.unconfirmed_calls():
                self.state.on_sending(call)
                self.engine.outbox.keep(call)

    @property
    def has_last_writes(self) -> bool:
        return self._must_release or bool(self.state.unconfirmed_calls())

    def finish(self, *, is_silent: bool) -> None:
        """Make the last writes and wait for them. If it `is_silent`, their failure is only logged."""
        with self._finishing:
            # A caller whose settle or release failed has had that error already.
            is_told = is_silent or self.state.closing is not None
            try:
                run(self._last_writes(is_silent), self.engine.answer)
            except Exception as error:
                if not is_told:
                    raise
                _log.warning("The last writes of hold %s are not confirmed: %s", self.state.hold_id, error)
            finally:
                self.report()
                self.engine.open_blocks.discard(self._lease)

    def finish_later(self) -> None:
        """Leave the last writes to the outbox."""
        if self._must_release:
            self.state.begin_closing(self.state.call("release", note=None))
        self.report()
        self.engine.open_blocks.discard(self._lease)

    @property
    def _must_release(self) -> bool:
        return self._owns_hold and self.state.standing is Standing.OPEN and self.state.closing is None

    def _last_writes(self, is_silent: bool) -> Steps[None]:
        state, is_unreported = self.state, False
        if self._must_release:
            state.begin_closing(state.call("release", note=None))
            is_unreported = not is_silent and state.noted is None
        for call in state.unconfirmed_calls():
            hold = yield from self._send(call)
            if is_unreported and state.standing is not Standing.LOST and not hold.charged:
                _log.warning("Hold %s is released free of charge: its block reported no cost.", state.hold_id)

    def _send(self, call: Call) -> Steps[Hold]:
        """Make a progress, settle or release, and learn from its answer."""
        state, change, sent_at = self.state, Change(call), time.monotonic()
        is_first = state.on_sending(call)
        try:
            hold = hold_from((yield from self._calls._change(change)))
        except REFUSALS as refusal:
            state.on_refused(call, refusal)
            raise
        except HoldkeeperError as error:
            describe_call(error, call["op"], arguments_of(call) | {"id": state.hold_id})
            raise
        if hold.replayed and is_first and not change.unconfirmed:  # so it is not this block's call that was replayed
            state.on_closed_by_another()
        state.on_confirmed(call, hold, sent_at)
        return hold
