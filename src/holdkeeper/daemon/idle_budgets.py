"""Delete the budgets that have been idle for their default's `delete_after`. It has its own thread and connection."""

import threading
import time
from datetime import datetime, timedelta

from holdkeeper.daemon.logs import log
from holdkeeper.daemon.state import State, error_fields
from holdkeeper.db.connection import Database
from holdkeeper.errors import HoldkeeperError

_FULL_BATCH = 500
_BETWEEN_PASSES = timedelta(minutes=1)


class IdleBudgets:
    def __init__(self, state: State, url: str | None) -> None:
        self._state = state
        self._url = url
        self._has_ticked = threading.Event()
        self._last_pass_at: datetime | None = None

    def after_tick(self, at: datetime) -> None:
        """`at` is the database's time, which may also be set back."""
        if self._last_pass_at is None or abs(at - self._last_pass_at) >= _BETWEEN_PASSES:
            self._last_pass_at = at
            if self._is_any_deleted_when_idle():
                self._has_ticked.set()

    def _is_any_deleted_when_idle(self) -> bool:
        """Asked on the ticks' connection, so that a daemon with no such default opens no other."""
        database, query = self._state.database, "SELECT FROM holdkeeper.defaults WHERE settings ? 'delete_after'"
        try:
            return database.kind() == "ledger" and bool(database.rows(query, is_quick=True))
        except HoldkeeperError as error:
            log.warning("idle_budgets_failed", **error_fields(error))
            return False

    def run(self) -> None:
        while self._has_ticked.wait() and not self._state.stop.is_set():
            self._has_ticked.clear()
            self._delete_all()

    def _delete_all(self) -> None:
        stop, deleted = self._state.stop, 0
        try:
            with Database(self._url, retry=False, size=1) as database:
                while not stop.is_set():
                    started = time.monotonic()
                    [batch] = database.rows("SELECT holdkeeper.delete_idle_budgets() AS count", is_quick=True)
                    deleted += batch["count"]
                    if batch["count"] < _FULL_BATCH:
                        break
                    stop.wait(time.monotonic() - started)  # leaves the ledger's calls at least half of the time
        except Exception as error:
            if not stop.is_set():
                log.warning("idle_budgets_failed", **error_fields(error))
        if deleted:
            log.info("idle_budgets_deleted", budgets=deleted)
