"""What a block has in place of a `Reservation` when `on_outage="allow"` lets it through.

It never waits for the database. All that it reports goes to the outbox, behind a late reserve.
"""

import copy
import os
import time
from collections.abc import Callable
from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID

from holdkeeper.client.block_state import BlockState
from holdkeeper.client.engine import Engine
from holdkeeper.client.late_holds import RELEASE_REASON, late_reserve
from holdkeeper.client.lease import renewal_interval
from holdkeeper.client.offline_checks import check_reason
from holdkeeper.client.steps import Steps
from holdkeeper.client.tickets import Call
from holdkeeper.errors import Conflict, HoldClosed
from holdkeeper.model import Amount, Hold
from holdkeeper.values import to_amount


class Unreserved:
    has_last_writes = False

    def __init__(self, engine: Engine, current_engine: Callable[[], Engine], reserve: Call) -> None:
        self.state = BlockState(UUID(reserve["hold_id"]), None, time.monotonic())
        self.engine = engine
        self._current_engine = current_engine  # for a forked child
        self._late_reserve = late_reserve(reserve)
        self._estimate = Decimal(reserve["amount"])
        self._began_at = datetime.now(UTC)
        self._reported: list[Call] = []
        self._interval = renewal_interval(reserve.get("ttl_seconds"))
        self._due = time.monotonic() + self._interval
        engine.open_blocks.add(self)

    def progress(self, total: Decimal) -> Steps[Hold]:
        self.state.note(total)
        self.report()
        return self._answer()

    def resize(self, amount: Amount) -> Steps[Hold]:
        estimate = to_amount(amount)
        if self.state.closing:
            raise HoldClosed(f"Hold {self.state.hold_id} is closed.")
        self._estimate = estimate
        return self._answer()

    def close(self, call: Call) -> Steps[Hold]:
        """Settle or release."""
        check_reason(call.get("note"))
        self.state.begin_closing(call)
        if call["op"] == "settle" and self._cost != Decimal(call["amount"]):
            raise Conflict(f"Hold {self.state.hold_id} was settled at {self._cost}, not {call['amount']}.")
        self.report()
        return self._answer()

    def send_if_due(self, now: float) -> None:
        if now >= self._due and self.state.noted:
            self._due = now + self._interval
            self.report()

    def report(self) -> None:
        """Each report closes the hold, so that nothing has to renew it. Later costs count on a closed hold too."""
        state, calls = self.state, self.state.unconfirmed_calls()
        if all(call["op"] == "progress" for call in calls):
            calls.append(state.call("release", note=RELEASE_REASON))
        if calls != self._reported:
            self._reported = calls
            engine = self.engine if state.pid == os.getpid() else self._current_engine()
            engine.outbox.keep_unreserved(self._late_reserve, calls)

    def finish(self, *, is_silent: bool) -> None:
        self.finish_later()

    def finish_later(self) -> None:
        self.report()
        self.engine.open_blocks.take(self)

    @property
    def _cost(self) -> Decimal:
        return Decimal((self.state.closing or {}).get("amount") or self.state.noted or 0)

    def _answer(self) -> Steps[Hold]:
        """The hold as far as this block knows it."""
        yield from ()
        reserve, closing, now = self._late_reserve, self.state.closing or {}, datetime.now(UTC)
        is_settled, is_released = closing.get("op") == "settle", closing.get("op") == "release"
        return Hold(
            id=self.state.hold_id,
            tenant=reserve["tenant"],
            also=tuple(reserve.get("also", ())),
            reference=reserve["reference"],
            amount=self._estimate,
            charged=self._cost,
            state="reconciled" if is_settled else "refunded" if is_released else "held",
            held_at=self._began_at,
            age_seconds=(now - self._began_at).total_seconds(),
            expires_at=None,
            lapsed=False,
            settled_at=now if is_settled else None,
            refund_reason=(closing["note"] or "released") if is_released else None,
            metadata=copy.deepcopy(reserve.get("metadata", {})),
        )
