"""What the daemon's loops share."""

import threading
import uuid
from dataclasses import dataclass, field

from holdkeeper.daemon.metrics import Metrics
from holdkeeper.daemon.settings import Settings
from holdkeeper.db.connection import Database
from holdkeeper.errors import HoldkeeperError


@dataclass(slots=True)
class State:
    settings: Settings
    database: Database
    metrics: Metrics
    id: uuid.UUID = field(default_factory=uuid.uuid4)
    stop: threading.Event = field(default_factory=threading.Event)
    last_tick_id: str | None = None
    last_error: str | None = None  # of the last tick


def backoff_seconds(failures: int) -> int:
    """1, 2, 4, 8, 16, 30, 30…"""
    return min(1 << min(failures - 1, 5), 30)


def error_fields(error: Exception) -> dict[str, object]:
    """For the log. An error that is not a HoldkeeperError is a bug, so it also gets its traceback."""
    return {"error": str(error)} | ({} if isinstance(error, HoldkeeperError) else {"exc_info": error})
