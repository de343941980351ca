"""A block's hold: the calls that the block makes on it, its last writes, and which of those wait for the database."""

import logging
import os
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from decimal import Decimal

from holdkeeper.client.block_state import BlockState, Standing
from holdkeeper.client.calls import Calls
from holdkeeper.client.engine import Engine, OpenBlock
from holdkeeper.client.outbox import log_kept
from holdkeeper.client.repeats import arguments_of, describe_call
from holdkeeper.client.steps import Change, Steps, run
from holdkeeper.client.tickets import Call
from holdkeeper.db.results import REFUSALS, hold_from
from holdkeeper.errors import Conflict, HoldClosed, HoldkeeperError, InvalidInput, Unavailable
from holdkeeper.model import Hold

_log = logging.getLogger("holdkeeper")

_MOST_REASON_BYTES = 16_384


class BlockLedger(Calls):
    """What a block needs of its ledger."""

    _allows_outage: bool

    def _engine(self) -> Engine:
        raise NotImplementedError


class BlockHold:
    is_reserved = True

    def __init__(self, ledger: BlockLedger, engine: Engine, state: BlockState, *, owns_hold: bool) -> None:
        self.state = state
        self.engine = engine  # the last writes use it even if the ledger is closed first
        self._ledger = ledger
        self._owns_hold = owns_hold
        self._finishing = threading.Lock()
        self._lease = self._start_lease()

    def progress(self, total: Decimal) -> Steps[Hold]:
        call = self.state.call("progress", amount=str(self.state.note(total)))
        return self._ask(self._send(call), or_else=self._leave_to_outbox)

    def resize(self, amount: Decimal) -> Steps[Hold]:
        return self._ask(self._resize(amount), or_else=lambda: self._resize_unreserved(amount))

    def settle(self, actual: Decimal) -> Steps[Hold]:
        self.state.begin_closing(call := self.state.call("settle", amount=str(actual)))
        return self._ask(self._send(call), or_else=lambda: self._leave_settle_to_outbox(actual))

    def release(self, reason: str | None) -> Steps[Hold]:
        if reason and len(reason.encode()) > _MOST_REASON_BYTES:  # refused after an outage, it would close nothing
            raise InvalidInput("a note or a reason must be at most 16 KiB.")
        self.state.begin_closing(call := self.state.call("release", note=reason))
        return self._ask(self._release(call), or_else=self._leave_to_outbox)

    def report(self) -> None:
        """Leave all that is unconfirmed to the outbox."""
        for call in self.state.unconfirmed_calls():
            self.state.on_sending(call)
            self._engine_here.outbox.keep(call)

    def is_worth_waiting(self, *, is_silent: bool) -> bool:
        """Whether the block's end should wait for last writes. In a known outage, only if it would raise for them."""
        if not self._must_release and not self.state.unconfirmed_calls():
            return False
        if self.engine.outages.known_outage():
            return self._raises_at_end(is_silent) and not self._ledger._allows_outage
        return True

    def finish(self, *, is_silent: bool) -> None:
        """Make the last writes and wait for them. If it `is_silent`, their failure is only logged."""
        with self._finishing:
            raises = self._raises_at_end(is_silent)
            try:
                run(self._last_writes(is_silent), self.engine.answer)
            except Exception as error:
                if raises and not self._is_allowed_outage(error):
                    raise
                _log.warning("The last writes of hold %s are not confirmed: %s", self.state.hold_id, error)
            finally:
                self.report()
                self.engine.open_blocks.discard(self._lease)

    def finish_later(self) -> None:
        """Leave the last writes to the outbox."""
        if self._must_release:
            self.state.begin_closing(self.state.call("release", note=None))
        if self.is_reserved and (outage := self.engine.outages.known_outage()):
            for call in self.state.unconfirmed_calls():
                log_kept(call, outage.cause)
        self.report()
        self.engine.open_blocks.discard(self._lease)

    def _start_lease(self) -> OpenBlock:
        return self.engine.start_lease(self.state)

    @property
    def _engine_here(self) -> Engine:
        """A forked child has only a copy of its parent's engine, which no thread serves."""
        return self.engine if self.state.pid == os.getpid() else self._ledger._engine()

    def _ask(self, steps: Steps[Hold], or_else: Callable[[], Hold]) -> Steps[Hold]:
        """Ask the database, unless `on_outage="allow"` lets the block go on without it."""
        if not self.is_reserved or (self._ledger._allows_outage and self._engine_here.outages.known_outage()):
            return or_else()
        try:
            return (yield from steps)
        except HoldkeeperError as error:
            if not self._is_allowed_outage(error):
                raise
        return or_else()

    def _is_allowed_outage(self, error: Exception) -> bool:
        is_allowed = self._ledger._allows_outage and isinstance(error, Unavailable)
        return is_allowed and self._engine_here.outages.confirmed_silence() is not None

    def _leave_to_outbox(self) -> Hold:
        self.report()
        return self.state.expected_hold()

    def _leave_settle_to_outbox(self, actual: Decimal) -> Hold:
        if (hold := self._leave_to_outbox()).charged != actual:
            raise Conflict(f"Hold {hold.id} was settled at {hold.charged}, not {actual}.")
        return hold

    def _resize_unreserved(self, amount: Decimal) -> Hold:
        """The database is not told, since an estimate that comes after the work is of no use."""
        if (hold := self.state.expected_hold()).state != "held":
            raise HoldClosed(f"Hold {hold.id} is {hold.state}.")
        self.state.last_seen = replace(self.state.last_seen, amount=amount)
        return self.state.expected_hold()

    def _resize(self, amount: Decimal) -> Steps[Hold]:
        try:
            return (yield from Calls.resize.steps(self._ledger, self.state.hold_id, amount))
        except HoldClosed:
            self.state.on_found_closed()
            raise

    def _release(self, call: Call) -> Steps[Hold]:
        try:
            if progress := self.state.unconfirmed_progress():
                yield from self._send(progress)
            return (yield from self._send(call))
        except HoldkeeperError:
            self.report()
            raise

    def _raises_at_end(self, is_silent: bool) -> bool:
        """A caller whose settle or release failed has had that error already."""
        return not is_silent and self.state.closing is None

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
            hold = hold_from((yield from self._ledger._change(change)))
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
