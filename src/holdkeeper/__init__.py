"""A budget ledger on PostgreSQL that closes holds only on evidence."""

from holdkeeper.client.blocks import AsyncHoldBlock, HoldBlock
from holdkeeper.client.ledger import AsyncLedger, Ledger
from holdkeeper.errors import (
    Conflict,
    HoldClosed,
    HoldkeeperError,
    InvalidInput,
    OverBudget,
    SchemaError,
    Unavailable,
    UnknownHold,
    UnknownTenant,
)
from holdkeeper.model import Balance, Decision, Hold, Keep, Outcome, ReconcileReport, Release, Settle, TickReport

__all__ = [
    "AsyncHoldBlock",
    "AsyncLedger",
    "Balance",
    "Conflict",
    "Decision",
    "Hold",
    "HoldBlock",
    "HoldClosed",
    "HoldkeeperError",
    "InvalidInput",
    "Keep",
    "Ledger",
    "Outcome",
    "OverBudget",
    "ReconcileReport",
    "Release",
    "SchemaError",
    "Settle",
    "TickReport",
    "Unavailable",
    "UnknownHold",
    "UnknownTenant",
]
