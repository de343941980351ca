"""Tell an outage from a slow call, and find out when it is over.

A call that gets no answer proves little: it may be slow, or waiting for a lock. So once the database has answered
nothing for a while, a thread probes it with a statement that touches no table. Any answer ends the silence, even an
error such as a wrong password.
"""

import logging
import math
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from holdkeeper.db.connection import Database
from holdkeeper.db.threads import PolledSet, start_thread
from holdkeeper.errors import Unavailable

_log = logging.getLogger("holdkeeper")

_PROBE_PAUSE_SECONDS = 0.2
_POLL_SECONDS = 0.1
_SUSPENDED_SECONDS = 1  # a longer gap between polls means that this process was not running
_LOG_SECONDS = 60


@dataclass(eq=False)
class Silence:
    """A time in which the database has answered neither a call nor a probe."""

    began_at: float
    probed_since: float
    polled_at: float
    cause: str = "No answer came."
    unreserved_blocks: int = 0
    logged_at: float = -math.inf

    def count_unreserved_block(self) -> None:
        self.unreserved_blocks += 1
        if (now := time.monotonic()) > self.logged_at + _LOG_SECONDS:
            self.logged_at = now
            _log.warning(
                "Blocks are running unreserved, %d so far, in an outage of %.0f s. %s",
                *(self.unreserved_blocks, now - self.began_at, self.cause),
            )


@dataclass(eq=False)
class _Read:
    began_at: float


class OutageWatch:
    def __init__(self, database: Database) -> None:
        self.silence: Silence | None = None
        self._database = database
        # A call waits this long before a probe is made, and then the probe has as long to be answered.
        self._suspect_seconds = database.timeout / 4
        self._answered_at = -math.inf
        self._has_waited_to_write = False
        self._is_stopped = False
        self._beginning = threading.Lock()
        self._prober: threading.Thread | None = None
        self._sender = secrets.randbits(31)
        self._silences = PolledSet("outage", _POLL_SECONDS, _poll)
        self._reads = PolledSet("reads", _POLL_SECONDS, self._on_read_waiting)

    def confirmed_silence(self) -> Silence | None:
        """One in which a probe has had the time to be answered. A call that timed out in it has met an outage."""
        silence, now = self.silence, time.monotonic()
        if not silence or now > silence.polled_at + _SUSPENDED_SECONDS:
            return None
        return silence if now >= silence.probed_since + self._suspect_seconds else None

    def known_outage(self) -> Silence | None:
        """A confirmed silence that has outlasted a call's timeout."""
        silence = self.confirmed_silence()
        return silence if silence and time.monotonic() >= silence.began_at + self._database.timeout else None

    def on_answer(self) -> None:
        self._answered_at = time.monotonic()
        if self.silence:
            self._end_silence("The database answers again after %.0f s. Blocks that ran unreserved: %d.")

    def on_write_waiting(self, began_at: float, deadline: float, now: float) -> None:
        self._has_waited_to_write = True
        self._suspect(began_at, now, min(self._suspect_seconds, deadline - began_at))

    @contextmanager
    def reading(self) -> Iterator[None]:
        """A read that waits can show a silence. Its answer cannot end one, since a standby answers reads too."""
        self._reads.add(read := _Read(time.monotonic()))
        try:
            yield
        finally:
            self._reads.take(read)

    def stop(self) -> None:
        self._is_stopped = True
        self._end_silence("The ledger closes in an outage of %.0f s. Blocks that ran unreserved: %d.")

    def join(self) -> None:
        """Wait for the last probe, which has a connection."""
        if self._prober:
            self._prober.join(self._database.attempt_seconds() + 1)

    def _on_read_waiting(self, read: _Read, now: float) -> None:
        self._suspect(read.began_at, now, self._suspect_seconds)

    def _suspect(self, waiting_since: float, now: float, seconds: float) -> None:
        began_at = max(waiting_since, self._answered_at)
        if self.silence or now < began_at + seconds:
            return
        with self._beginning:
            if self.silence or self._is_stopped:
                return
            self.silence = silence = Silence(began_at, time.monotonic(), time.monotonic())
            try:
                self._silences.add(silence)
                self._prober = start_thread("probe", lambda: self._probe_until_answered(silence))
            except RuntimeError:  # with no thread to probe, nothing would end it
                self._silences.take(silence)
                self.silence = None

    def _end_silence(self, message: str) -> None:
        silence, self.silence = self.silence, None
        if silence and silence.unreserved_blocks:
            _log.warning(message, time.monotonic() - silence.began_at, silence.unreserved_blocks)

    def _probe_until_answered(self, silence: Silence) -> None:
        late_probes = 0
        while self.silence is silence and not self._is_stopped:
            # A probe gets as long as a call's attempts do, or a slow database would seem to be away for good.
            seconds, began_at = self._database.attempt_seconds(late_probes), time.monotonic()
            try:
                self._probe(seconds)
            except Unavailable as error:
                silence.cause = str(error)
                late_probes += time.monotonic() >= began_at + seconds
                time.sleep(_PROBE_PAUSE_SECONDS)
                continue
            except Exception as error:  # an answer all the same, which the next call gets too
                _log.debug("The database answered a probe with an error: %s", error)
            self.on_answer()
        self._silences.take(silence)

    def _probe(self, seconds: float) -> None:
        # The flush fails on a server that is read-only or has lost its synchronous standby, as a reserve would.
        query = f"SELECT holdkeeper.flush({self._sender})" if self._has_waited_to_write else "SELECT 1"
        with self._database.connection(seconds, "nothing") as connection:
            connection.execute(query)


def _poll(silence: Silence, now: float) -> None:
    if now > silence.polled_at + _SUSPENDED_SECONDS:  # the database may have come back meanwhile
        silence.probed_since = now
    silence.polled_at = now
