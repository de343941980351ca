"""The calls on holds. They prepare arguments and read results; every rule is the database's."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any
from uuid import UUID

from holdkeeper.client.caller import receipt
from holdkeeper.client.credit_calls import CreditCalls
from holdkeeper.client.late_holds import RELEASE_REASON, found_id, is_anothers_release, late_reserve, on_found_hold
from holdkeeper.client.report_calls import ReportCalls
from holdkeeper.client.steps import Change, Query, Steps, operation
from holdkeeper.client.tickets import Call
from holdkeeper.db.results import HOLD_COLUMNS, hold_from, hold_from_view
from holdkeeper.errors import Conflict, HoldClosed
from holdkeeper.model import Amount, Duration, Hold
from holdkeeper.values import (
    new_id,
    to_amount,
    to_hold_id,
    to_metadata,
    to_optional_text,
    to_seconds,
    to_tenants,
    to_text,
)


def reserve_call(
    tenant: str,
    amount: Amount,
    ttl: Duration | None,
    reference: str | None,
    also: Collection[str],
    metadata: Mapping[str, Any] | None,
) -> Call:
    # The id is chosen here so that a retry can tell its own hold from another caller's.
    hold_id = new_id()
    call: Call = {
        "op": "reserve",
        "hold_id": hold_id,
        "tenant": to_text(tenant, "tenant"),
        "reference": hold_id if reference is None else to_text(reference, "reference"),
        "amount": str(to_amount(amount)),
    }
    if ttl is not None:
        call["ttl_seconds"] = to_seconds(ttl, "ttl")
    if also != ():
        call["also"] = to_tenants(also)
    if metadata is not None:
        call["metadata"] = to_metadata(metadata)
    return call


class Calls(CreditCalls, ReportCalls):
    @operation
    def reserve(
        self,
        tenant: str,
        amount: Amount,
        *,
        ttl: Duration | None,
        reference: str | None = None,
        also: Collection[str] = (),
        metadata: Mapping[str, Any] | None = None,
    ) -> Steps[Hold]:
        """Take a hold against all its budgets, or raise `OverBudget`. With `ttl=None`, no clock closes it."""
        call = reserve_call(tenant, amount, ttl, reference, also, metadata)
        return hold_from((yield from self._change(Change(call))))

    @operation
    def heartbeat(self, id: UUID | str) -> Steps[Hold]:
        """Set the lease to now plus its ttl."""
        return (yield from self._change_hold("heartbeat", id))

    @operation
    def progress(self, id: UUID | str, total: Amount) -> Steps[Hold]:
        """Charge the cost so far, and renew. `total` is cumulative, so a repeat or a lower one charges nothing."""
        return (yield from self._change_hold("progress", id, amount=str(to_amount(total, "total"))))

    @operation
    def resize(self, id: UUID | str, amount: Amount) -> Steps[Hold]:
        """Change the estimate. Raising it needs room, like a reserve."""
        # With a reference of its own, a late retry cannot undo a later resize.
        return (yield from self._change_hold("resize", id, amount=str(to_amount(amount)), reference=new_id()))

    @operation
    def settle(self, id: UUID | str, actual: Amount) -> Steps[Hold]:
        """State the hold's whole cost. It is recorded once, even late, even above the estimate."""
        return (yield from self._change_hold("settle", id, amount=str(to_amount(actual, "actual"))))

    @operation
    def release(self, id: UUID | str, reason: str | None = None) -> Steps[Hold]:
        """Close the hold with no further charge."""
        return (yield from self._change_hold("release", id, note=to_optional_text(reason, "reason")))

    @operation
    def refund(
        self,
        id: UUID | str,
        amount: Amount | None = None,
        *,
        reference: str | None = None,
        note: str | None = None,
    ) -> Steps[Hold]:
        """Give back up to what a closed hold charged; by default, all of it."""
        given = None if amount is None else str(to_amount(amount))
        return (yield from self._change_hold("refund", id, amount=given, **receipt(reference, note)))

    @operation
    def record_unreserved(
        self,
        tenant: str,
        total: Amount,
        *,
        reference: str,
        id: UUID | str | None = None,
        also: Collection[str] = (),
        metadata: Mapping[str, Any] | None = None,
        settle: bool = True,
    ) -> Steps[Hold]:
        """Put the cost of work that ran unreserved on its reference's hold, which is made with `id` if there is none.

        It needs no room, and no budget. With `settle=False`, `total` is the cost so far, as in `progress`.
        """
        reserve = late_reserve(reserve_call(tenant, 0, None, to_text(reference, "reference"), also, metadata))
        calls: list[Call] = [{"op": "settle" if settle else "progress", "amount": str(to_amount(total, "total"))}]
        if id is not None:
            reserve["hold_id"] = to_hold_id(id).hex
            taken = yield from _one_hold("holdkeeper.get(%s::uuid)", reserve["hold_id"])
            if taken and (taken.tenant, taken.reference) != (reserve["tenant"], reserve["reference"]):
                raise Conflict(f"Hold {taken.id} has another tenant or reference; check them, or leave out `id`.")
        if not settle:
            calls.append({"op": "release", "hold_id": reserve["hold_id"], "note": RELEASE_REASON})
        while True:
            result = yield from self._change(Change(reserve))
            hold_id = found_id(result)
            with suppress(HoldClosed):
                for call in calls:
                    if not is_anothers_release(call, hold_id):
                        result = yield from self._change(Change(on_found_hold(call, hold_id)))
                return hold_from(result)

    @operation
    def get(self, id: UUID | str) -> Steps[Hold | None]:
        """The hold with this id, or None."""
        return (yield from _one_hold("holdkeeper.get(%s::uuid)", to_hold_id(id)))

    @operation
    def find(self, tenant: str, reference: str) -> Steps[Hold | None]:
        """The tenant's hold with this reference, or None."""
        keys = to_text(tenant, "tenant"), to_text(reference, "reference")
        return (yield from _one_hold("holdkeeper.find(%s::text, %s::text)", *keys))

    def _change_hold(self, op: str, id: UUID | str, **fields: str | None) -> Steps[Hold]:
        hold_id = to_hold_id(id)
        return hold_from((yield from self._change(Change({"op": op, "hold_id": hold_id.hex, **fields}))), hold_id)


def _one_hold(lookup: str, *keys: object) -> Steps[Hold | None]:
    rows = yield Query(f"SELECT {HOLD_COLUMNS} FROM {lookup} WHERE status = 'ok'", keys)
    return hold_from_view(rows[0]) if rows else None
