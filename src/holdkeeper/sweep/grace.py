"""The grace: after an outage, live workers get time to renew the leases that it made lapse.

A lapsed lease shows that its worker is gone only once the database has taken writes for 5 s without a break.
"""

import time
from datetime import datetime
from typing import Literal

from holdkeeper.db.connection import Database
from holdkeeper.sweep import has_lapsed_leases

_GRACE_SECONDS = 5
_LONGEST_GAP_SECONDS = 2


class Grace:
    def __init__(self) -> None:
        self._unbroken_since = 0.0
        self._last: tuple[float, datetime] | None = None  # by this machine's clock, and by the database's

    @property
    def is_over(self) -> bool:
        """As far as is known. The next write may still find a break."""
        return time.monotonic() - self._unbroken_since >= _GRACE_SECONDS

    def note_write(self, at: datetime) -> datetime | Literal["-infinity"]:
        """Return the time before which a lease must have lapsed to be evidence that its worker is gone."""
        now = time.monotonic()
        # Our clock shows a frozen server. The database's shows that this machine was suspended, or a time jump.
        if not self._last or max(now - self._last[0], (at - self._last[1]).total_seconds()) > _LONGEST_GAP_SECONDS:
            self._unbroken_since = now
        self._last = now, at
        return at if self.is_over else "-infinity"

    def note_break(self) -> None:
        self._last = None


def wait_out_grace(database: Database) -> datetime | Literal["-infinity"]:
    """For a tick outside the daemon. It waits only if a lease has lapsed. After a break meanwhile, no lease expires."""
    if not has_lapsed_leases(database):
        return "-infinity"
    grace = Grace()

    def write() -> datetime | Literal["-infinity"]:
        return grace.note_write(database.rows("SELECT holdkeeper.clock() AS at FROM holdkeeper.seal()")[0]["at"])

    write()
    for _ in range(_GRACE_SECONDS):
        time.sleep(1)
        renewable_before = write()
    return renewable_before
