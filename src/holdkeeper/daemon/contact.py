"""Keep contact with the database: about once a second, update this daemon's row (a "touch") and seal the chain.

An unbroken run of touches shows that workers could have renewed their leases; see sweep/grace.py.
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
from holdkeeper.sweep.grace import Grace

_TOUCH_TIMEOUT = 5


class Contact:
    def __init__(self, state: State) -> None:
        self._state = state
        self._lock = threading.RLock()  # one touch at a time, so that none overtakes or conflicts with another
        self.grace = Grace()
        self.is_up = threading.Event()  # the last touch succeeded
        self.touched_at: datetime | None = None  # by the database's clock

    def touch(self) -> datetime | Literal["-infinity"]:
        """Return the time before which a lease must have lapsed to be evidence that its worker is gone."""
        with self._lock:
            try:
                at = self._report()
            except HoldkeeperError:
                self.mark_broken()
                raise
            self.touched_at = at
            self.is_up.set()
            return self.grace.note_write(at)

    def mark_broken(self) -> None:
        with self._lock:
            self.grace.note_break()
            self.is_up.clear()

    def run(self) -> None:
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
