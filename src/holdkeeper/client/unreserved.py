"""The hold of a block that `on_outage="allow"` let through, which the database has yet to hear of.

It never waits for the database. All that it reports goes to the outbox, behind a late reserve.
"""

import copy
import time
from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID

from holdkeeper.client.block_hold import BlockHold, BlockLedger
from holdkeeper.client.block_state import BlockState
from holdkeeper.client.engine import Engine, OpenBlock
from holdkeeper.client.late_holds import RELEASE_REASON, late_reserve
from holdkeeper.client.lease import renewal_interval
from holdkeeper.client.tickets import Call
from holdkeeper.model import Hold


class Unreserved(BlockHold):
    is_reserved = False

    def __init__(self, ledger: BlockLedger, engine: Engine, reserve: Call) -> None:
        self._late_reserve = late_reserve(reserve)
        self._reported: list[Call] = []
        self._interval = renewal_interval(reserve.get("ttl_seconds"))
        self._due = time.monotonic() + self._interval
        super().__init__(ledger, engine, BlockState(_hold_asked_for(reserve), None, time.monotonic()), owns_hold=False)

    def send_if_due(self, now: float) -> None:
        if now >= self._due and self.state.noted:
            self._due = now + self._interval
            self.report()

    def report(self) -> None:
        """Each report closes the hold, so that nothing has to renew it. Later costs count on a closed hold too."""
        calls = self.state.unconfirmed_calls()
        if all(call["op"] == "progress" for call in calls):
            calls.append(self.state.call("release", note=RELEASE_REASON))
        if calls != self._reported:
            self._reported = calls
            self._engine_here.outbox.keep_unreserved(self._late_reserve, calls)

    def is_worth_waiting(self, *, is_silent: bool) -> bool:
        return False

    def _start_lease(self) -> OpenBlock:
        """There is nothing to renew, but its notes are sent as often as a lease would send them."""
        self.engine.open_blocks.add(self)
        return self


def _hold_asked_for(reserve: Call) -> Hold:
    return Hold(
        id=UUID(reserve["hold_id"]),
        tenant=reserve["tenant"],
        also=tuple(reserve.get("also", ())),
        reference=reserve["reference"],
        amount=Decimal(reserve["amount"]),
        charged=Decimal(0),
        state="held",
        held_at=datetime.now(UTC),
        age_seconds=0,
        expires_at=None,
        lapsed=False,
        settled_at=None,
        refund_reason=None,
        metadata=copy.deepcopy(reserve.get("metadata", {})),
    )
