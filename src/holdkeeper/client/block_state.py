"""What a block knows of its hold, and what it has still to tell the database. There is no I/O here."""

import enum
import math
import os
import time
from dataclasses import replace
from datetime import UTC, datetime
from decimal import Decimal
from typing import Literal

from holdkeeper.client.tickets import Call
from holdkeeper.errors import Conflict, HoldkeeperError, UnknownHold
from holdkeeper.model import Hold


class Standing(enum.Enum):
    OPEN = enum.auto()  # as far as the block knows
    CLOSED = enum.auto()  # by this block
    LOST = enum.auto()  # closed by someone else


class BlockState:
    def __init__(self, hold: Hold, ttl_seconds: float | None, asked_at: float) -> None:
        self.hold_id = hold.id
        self.last_seen = hold
        self.ttl_seconds = ttl_seconds
        self.pid = os.getpid()
        self.has_ended = False
        self.standing = Standing.OPEN
        self.noted: Decimal | None = None  # the highest total, once there is one
        # Each is kept until it is answered. There are two so that one thread's release cannot replace another's settle.
        self._settle: Call | None = None
        self._release: Call | None = None
        self._confirmed = Decimal(0)
        self.renewed_at = asked_at
        self._own_endings: set[tuple[str, str | None]] = set()  # the state and reason that each closing call gives

    @property
    def is_lapsed(self) -> bool:
        age = time.monotonic() - self.renewed_at
        return self.standing is not Standing.CLOSED and age > (self.ttl_seconds or math.inf)

    @property
    def closing(self) -> Call | None:
        return self._settle or self._release

    @property
    def is_unfinished(self) -> bool:
        return not self.has_ended and self.standing is Standing.OPEN and self.closing is None

    def call(self, op: str, **fields: str | None) -> Call:
        return {"op": op, "hold_id": self.hold_id.hex, **fields}

    def unconfirmed_progress(self) -> Call | None:
        if self.noted is None or self.noted <= self._confirmed or self._settle:  # a settle states the whole cost
            return None
        return self.call("progress", amount=str(self.noted))

    def unconfirmed_calls(self) -> list[Call]:
        """In the order to send them, so that no room is freed before its cost is charged."""
        return [call for call in (self.unconfirmed_progress(), self.closing) if call]

    def expected_hold(self) -> Hold:
        """The hold as it will be once the database has taken what is unconfirmed."""
        hold, settle, release = self.last_seen, self._settle, self._release
        if self._confirmed.is_infinite():
            return hold
        if settle:
            hold = replace(hold, charged=Decimal(settle["amount"]), settled_at=datetime.now(UTC))
        else:
            hold = replace(hold, charged=max(hold.charged, self.noted or hold.charged))
        if hold.state == "held" and (closing := settle or release):
            state, reason = _ending(closing)
            return replace(hold, state=state, refund_reason=reason)
        return hold

    def note(self, total: Decimal) -> Decimal:
        if self.noted is None or total > self.noted:  # not max(): another thread could get in during a call
            self.noted = total
        return self.noted

    def begin_closing(self, call: Call) -> None:
        if call["op"] == "release":
            self._release = call
        elif not self._settle:  # the first is the one that counts
            self._settle = call

    def on_sending(self, call: Call) -> bool:
        """True for the block's first settle, and for its first release."""
        if call["op"] == "progress":
            return False
        state, reason = _ending(call)
        is_first = not any(state == earlier for earlier, _ in tuple(self._own_endings))
        self._own_endings.add((state, reason))
        return is_first

    def on_confirmed(self, call: Call, hold: Hold, sent_at: float) -> None:
        if call["op"] == "settle":
            self._confirmed, self._settle, self._release = Decimal("Infinity"), None, None
        elif call["op"] == "progress" and (total := Decimal(call["amount"])) > self._confirmed:
            self._confirmed = total
        elif call["op"] == "release":
            self._release = None
        self.observe(hold, sent_at)

    def on_refused(self, call: Call, refusal: HoldkeeperError) -> None:
        is_first_settle = call is self.closing and self._confirmed.is_finite()
        if isinstance(refusal, UnknownHold) or (isinstance(refusal, Conflict) and is_first_settle):
            self.on_closed_by_another()
        if call is self._settle:
            self._settle = self._release = None
        elif call is self._release:
            self._release = None

    def on_closed_by_another(self) -> None:
        self.standing = Standing.LOST

    def on_found_closed(self) -> None:
        """For a refusal that does not say who closed the hold. If the block has tried to, that call's answer will."""
        if not self._own_endings:
            self.on_closed_by_another()

    def observe(self, hold: Hold, sent_at: float) -> None:
        """Learn from the answer to a call that renews or closes the hold."""
        if hold.state != "held" or self.standing is Standing.OPEN:  # a renewal's answer may come after a settle's
            self.last_seen = hold
        if hold.state == "held":
            self.renewed_at = max(self.renewed_at, sent_at)
        elif self.standing is Standing.OPEN:
            is_own = (hold.state, hold.refund_reason) in self._own_endings
            self.standing = Standing.CLOSED if is_own else Standing.LOST


def _ending(call: Call) -> tuple[Literal["reconciled", "refunded"], str | None]:
    if call["op"] == "settle":
        return "reconciled", None
    return "refunded", "released" if call["note"] is None else call["note"]
