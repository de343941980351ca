"""A budget ledger on PostgreSQL that closes holds only on evidence."""

import importlib
import os
from typing import TYPE_CHECKING

from holdkeeper.errors import (
    Blocked,
    Conflict,
    Forbidden,
    HoldClosed,
    HoldkeeperError,
    InvalidInput,
    OverBudget,
    SchemaError,
    Unavailable,
    UnknownHold,
    UnknownTenant,
)
from holdkeeper.model import (
    Allowance,
    Balance,
    Budget,
    Credits,
    Decision,
    Entry,
    Grant,
    Hold,
    Keep,
    Outcome,
    ReconcileReport,
    Release,
    Settle,
    Spend,
    TickReport,
)

__all__ = [
    "Allowance",
    "AsyncHoldBlock",
    "AsyncLedger",
    "Balance",
    "Blocked",
    "Budget",
    "Conflict",
    "Credits",
    "Decision",
    "Entry",
    "Forbidden",
    "Grant",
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
    "Spend",
    "TickReport",
    "Unavailable",
    "UnknownHold",
    "UnknownTenant",
]

if not hasattr(os, "register_at_fork"):
    raise ImportError("holdkeeper needs a POSIX system, such as Linux or macOS; on Windows, use WSL or a container.")

# These load the database driver, which is slow, so they are imported on first use. The command line depends on that:
# it has to set up its signals first.
_CLIENT_MODULES = {"AsyncHoldBlock": "blocks", "AsyncLedger": "ledger", "HoldBlock": "blocks", "Ledger": "ledger"}

if TYPE_CHECKING:
    from holdkeeper.client.blocks import AsyncHoldBlock, HoldBlock
    from holdkeeper.client.ledger import AsyncLedger, Ledger
else:

    def __getattr__(name: str) -> object:
        if name not in _CLIENT_MODULES:
            raise AttributeError(f"module 'holdkeeper' has no attribute {name!r}")
        return getattr(importlib.import_module(f"holdkeeper.client.{_CLIENT_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
