"""What has happened to a hold, with one step for each change."""

from collections import defaultdict, deque
from datetime import datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

from holdkeeper.db.connection import Database
from holdkeeper.reports.holds import history

# The chain has no references or notes.
_REFUNDS = """
    SELECT at, reference, note FROM holdkeeper.detailed_charge WHERE hold_id = %s AND kind = 'refund'
    ORDER BY (SELECT hold_version FROM holdkeeper.charge WHERE ctid = stored_at)
"""


def story(database: Database, hold_id: UUID, *, has_ledger: bool) -> list[dict[str, Any]]:
    """Oldest first. A step's `kind` is its record's, such as `settled`; it `is_late` if the hold had closed before."""
    # The chain has three records for each expiry.
    records = [record for record in history(database, hold_id) if not record["kind"].startswith("ai.hold_expired_")]
    refunds: dict[datetime, deque[dict[str, Any]]] = defaultdict(deque)
    for refund in database.rows(_REFUNDS, [hold_id]) if has_ledger else ():
        refunds[refund["at"]].append(refund)

    steps, is_closed = [], False
    for record in records:
        step = _step(record)
        step["is_late"] = is_closed
        if step["kind"] == "refunded" and refunds[step["at"]]:
            step |= refunds[step["at"]].popleft()
        is_closed = is_closed or step["kind"] in ("settled", "released", "expired")
        steps.append(step)
    return steps


def _step(record: dict[str, Any]) -> dict[str, Any]:
    # An expiry's record has its own field for what it freed.
    held_change = record.get("held_change_usd") or f"-{record.get('refund_amount_usd', 0)}"
    return {name: record.get(name) for name in ("seq", "at", "actor", "role", "policy", "reference", "note")} | {
        "kind": record["kind"].removeprefix("ai.hold_"),
        "tenant": record["tenant_id"],
        "amount": Decimal(record.get("amount_usd", 0)),
        "charge": Decimal(record.get("charge_usd", 0)),
        "held_change": Decimal(held_change),
        "lease_end": record.get("expires_at") and datetime.fromisoformat(record["expires_at"]),
    }
