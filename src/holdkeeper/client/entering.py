"""How a block gets its hold, or in an outage goes without one."""

import time

from holdkeeper.client.block_hold import BlockHold, BlockLedger
from holdkeeper.client.block_state import BlockState
from holdkeeper.client.engine import Engine
from holdkeeper.client.late_holds import check_late_reserve
from holdkeeper.client.steps import Change, Steps
from holdkeeper.client.tickets import Call
from holdkeeper.client.unreserved import Unreserved
from holdkeeper.client.withdrawals import reference_of
from holdkeeper.db.results import REFUSALS, Result, hold_from
from holdkeeper.errors import HoldkeeperError, Unavailable

_MOST_UNCONFIRMED_IDS = 10_000


def reserve(ledger: BlockLedger, call: Call) -> Steps[BlockHold]:
    engine, asked_at = ledger._engine(), time.monotonic()
    call["exclusive"] = True
    # A repeat after an outage must not take the hold of its first attempt for another caller's.
    unconfirmed, change = engine.unconfirmed_ids, Change(call)
    if earlier_id := unconfirmed.pop(reference_of(call), None):
        call["hold_id"], change.unconfirmed = earlier_id, 1
    try:
        return BlockHold(ledger, engine, _state((yield from ledger._change(change)), asked_at), owns_hold=True)
    except REFUSALS:
        raise
    except HoldkeeperError as error:
        if ledger._allows_outage and isinstance(error, Unavailable) and _may_run_unreserved(engine, change, error):
            error.__traceback__ = None  # whose frames would keep a dropped block from ending until the next collection
            return Unreserved(ledger, engine, call)
        if earlier_id or not change.outage:
            if len(unconfirmed) >= _MOST_UNCONFIRMED_IDS:
                unconfirmed.clear()
            unconfirmed[reference_of(call)] = call["hold_id"]
        raise


def attach(ledger: BlockLedger, hold_id: str) -> Steps[BlockHold]:
    engine, asked_at = ledger._engine(), time.monotonic()
    renewed = yield from ledger._change(Change({"op": "heartbeat", "hold_id": hold_id}))
    return BlockHold(ledger, engine, _state(renewed, asked_at), owns_hold=False)


def _state(answer: Result, asked_at: float) -> BlockState:
    return BlockState(hold_from(answer), answer["ttl_seconds"], asked_at)


def _may_run_unreserved(engine: Engine, change: Change, error: Unavailable) -> bool:
    """A locked budget or a full queue raises `Unavailable` too, but the database is not silent then."""
    if not (outage := change.outage or engine.outages.confirmed_silence()):
        return False
    check_late_reserve(change.call)
    if engine.outbox.is_full(share=0.9):  # the rest is for the costs of work that has begun
        error.args = (f"{error} It cannot run unreserved, because too many costs are waiting for the database.",)
        return False
    outage.count_unreserved_block()
    return True
