"""Write to the database (a "touch") about once a second, and seal what others have written.

An outage lapses the leases of workers that are alive. Unbroken contact is the evidence that they could have renewed.
"""

import os
import socket
import threading
import time
from datetime import datetime
from typing import Literal

from holdkeeper.audit.chain import lags, seal
from holdkeeper.daemon.logs import log
from holdkeeper.daemon.state import State, error_fields
from holdkeeper.errors import HoldkeeperError

_GRACE_SECONDS = 5
_LONGEST_GAP_SECONDS = 2
_TOUCH_TIMEOUT = 5


class Contact:
    def __init__(self, state: State) -> None:
        self._state = state
        self._lock = threading.RLock()  # one touch at a time, so that none overtakes or conflicts with another
        self._unbroken_since = 0.0
        self._last: tuple[float, datetime] | None = None  # by this machine's clock, and by the database's
        self.is_up = threading.Event()

    def touch(self) -> datetime | Literal["-infinity"]:
        """Return the time before which a lease must have lapsed to be evidence that its worker is gone."""
        with self._lock:
            try:
                at = self._report()
            except HoldkeeperError:
                self.mark_broken()
                raise
            now = time.monotonic()
            # Our clock shows a frozen server. The database's shows that this machine was suspended, or a time jump.
            if not self._last or max(now - self._last[0], (at - self._last[1]).total_seconds()) > _LONGEST_GAP_SECONDS:
                self._unbroken_since = now
            self._last = now, at
            self.is_up.set()
            return at if self.is_grace_over else "-infinity"

    @property
    def is_grace_over(self) -> bool:
        """As far as is known. The next touch may still find a break."""
        return time.monotonic() - self._unbroken_since >= _GRACE_SECONDS

    def mark_broken(self) -> None:
        with self._lock:
            self._last = None
            self.is_up.clear()

    def keep(self) -> None:
        """While contact is lost this does nothing, and the ticks' backoff alone decides when to try again."""
        state = self._state
        last_error = None
        while not state.stop.is_set():
            if not self.is_up.wait(0.1):
                continue
            started = time.monotonic()
            try:
                self.touch()
                state.metrics.lags = lags(state.database)
                seal(state.database, between_batches=self.touch)
                last_error = None
            except Exception as error:
                if str(error) != last_error and not state.stop.is_set():
                    log.warning("audit_seal_failed" if self.is_up.is_set() else "database_lost", **error_fields(error))
                last_error = str(error)
            state.stop.wait(started + 1 - time.monotonic())

    def _report(self) -> datetime:
        state = self._state
        about = [state.id, socket.gethostname(), os.getpid(), state.settings.tick_seconds]
        [row] = state.database.rows(
            "SELECT holdkeeper.touch_daemon(%s, %s::text, %s::int, %s::float8, %s::text, %s::int, %s::text) AS at",
            [*about, state.last_tick_id, state.metrics.consecutive_failures, state.last_error],
            timeout=_TOUCH_TIMEOUT,
        )
        at: datetime = row["at"]
        return at
