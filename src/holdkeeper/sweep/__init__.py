"""One tick of the sweeper. Its rules are in the database's `sweep` procedure."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

import psycopg
from ulid import ULID

from holdkeeper.audit.chain import seal
from holdkeeper.audit.record import Head
from holdkeeper.db.connection import Database
from holdkeeper.db.session import Connection
from holdkeeper.errors import HoldkeeperError
from holdkeeper.model import TickReport

_log = logging.getLogger("holdkeeper")


class HoldsHidden(HoldkeeperError):
    """Row-level security keeps the sweeper from seeing every hold."""


@contextmanager
def _raising_holds_hidden() -> Iterator[None]:
    try:
        yield
    except HoldkeeperError as error:
        if isinstance(cause := error.__cause__, psycopg.Error) and cause.sqlstate == "HK002":
            raise HoldsHidden(cause.diag.message_primary) from cause
        raise


@dataclass(frozen=True, slots=True)
class Tick:
    report: TickReport
    head: Head
    left_some: bool  # more holds are waiting: beyond its 500, behind a locked budget, or when its time ran out


@_raising_holds_hidden()
def run_tick(database: Database, renewable_before: datetime | Literal["infinity", "-infinity"] = "infinity") -> Tick:
    """Expire lapsed holds. Those that a worker can renew must have lapsed before `renewable_before`."""
    started = time.monotonic()

    def sweep(connection: Connection) -> tuple[Any, ...]:
        tick_id = str(ULID())
        # Half the time is for sweeping, so that even a slow tick gets to seal and report.
        arguments = [tick_id, renewable_before, database.timeout / 2]
        [row] = connection.execute("CALL holdkeeper.sweep(%s::text, %s::timestamptz, %s::float8)", arguments).fetchall()
        return tick_id, *row

    tick_id, expired, failures, left_some, seal_upto, more_to_seal, *head = database.run(sweep)
    for hold_id, error in failures.items():
        _log.warning(
            "Hold %s could not be expired: %r",
            hold_id,
            error,
            extra={"event": "expiry_hold_failed", "hold_id": hold_id, "tick_id": tick_id, "error": error},
        )
    sealed = seal(database, seal_upto) if more_to_seal else Head(*head)
    duration_ms = round((time.monotonic() - started) * 1000)
    report = TickReport(len(expired) + len(failures), len(expired), len(failures), duration_ms, tick_id, expired)
    return Tick(report, sealed, bool(left_some))


@_raising_holds_hidden()
def backlog(database: Database) -> tuple[int, float | None]:
    """How many lapsed holds are still to expire, and for how many seconds the oldest has been lapsed."""
    [row] = database.rows("SELECT * FROM holdkeeper.backlog()")
    return row["pending"], row["oldest_pending_seconds"]


@_raising_holds_hidden()
def require_visible_holds(database: Database) -> None:
    database.rows("SELECT holdkeeper.needs_callers_rights()")


def has_lapsed_leases(database: Database) -> bool:
    """Whether any of the next holds that ticks would expire has a lease that its worker could still renew."""
    require_visible_holds(database)
    return database.kind() == "ledger" and database.rows("SELECT holdkeeper.has_lapsed_leases() AS has")[0]["has"]
