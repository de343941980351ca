"""Hand sealed records to an external writer, in order and at least once. One daemon relays at a time."""

import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from uuid import UUID

from holdkeeper.audit.chain import lags, read_page
from holdkeeper.audit.payload import payload_line
from holdkeeper.audit.record import Record
from holdkeeper.db.connection import Database
from holdkeeper.errors import HoldkeeperError
from holdkeeper.values import without_passwords

GATEWAY_WRITER = ("python3", "-m", "cyberos.writer", "put")

_WRITER_SECONDS = 5
_RENEWAL_TIMEOUT = 4
_LEASE_SECONDS = 10  # renewed before each run of the writer, and longer than the two together may take
_BUSY_EXIT = 2
_BUSY_TRIES = 10


class WriterFailed(HoldkeeperError):
    pass


class Relay:
    def __init__(self, database: Database, daemon_id: UUID, command: Sequence[str]) -> None:
        self._database = database
        self._daemon_id = daemon_id
        self._command = command
        self._delivered = 0  # the seq that the next renewal is to record
        self._error: str | None = None
        self._writer: subprocess.Popen[bytes] | None = None

    def relay_page(self, stop: threading.Event) -> int:
        """Deliver the next records, unless another daemon is the relayer, and return how many."""
        position = self._lease()
        records = [] if position is None else read_page(self._database, position)
        try:
            for count, record in enumerate(records):
                if not self._deliver(record, stop):
                    return count
        except WriterFailed as error:
            self._error = str(error)
            raise
        finally:
            if records:
                self._lease()
        return len(records)

    def kill_writer(self) -> None:
        if (writer := self._writer) and writer.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(writer.pid, signal.SIGKILL)

    def _lease(self) -> int | None:
        # Sent only once: after a restore or a failover, the same seq may name a record that was never delivered.
        delivered, self._delivered = self._delivered, 0
        [row] = self._database.rows(
            "SELECT holdkeeper.lease_relay(%s, %s::float8, %s::bigint, %s::text) AS position",
            [self._daemon_id, _LEASE_SECONDS, delivered, self._error],
            timeout=_RENEWAL_TIMEOUT,
        )
        position: int | None = row["position"]
        return position

    def _deliver(self, record: Record, stop: threading.Event) -> bool:
        """False if it is time to stop, or another daemon has taken over."""
        for _ in range(_BUSY_TRIES):
            if stop.is_set() or (position := self._lease()) is None or position >= record["seq"]:
                return False
            code, message = self._run_writer(payload_line(record))
            if code != _BUSY_EXIT:
                break
            stop.wait(0.05)
        if code != 0:
            raise WriterFailed(f"The writer exited with {code} at seq {record['seq']}: {message}")
        self._delivered, self._error = record["seq"], None
        return True

    def _run_writer(self, payload: bytes) -> tuple[int, str]:
        with tempfile.TemporaryFile() as stderr:  # a pipe would stay open for as long as any child of the writer
            try:
                self._writer = subprocess.Popen(
                    self._command,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=stderr,
                    start_new_session=True,
                )
            except OSError as error:
                raise WriterFailed(f"The writer cannot be started: {error}") from None
            with self._writer as writer:
                try:
                    writer.communicate(payload, _WRITER_SECONDS)
                except subprocess.TimeoutExpired:
                    self.kill_writer()
                    raise WriterFailed(f"The writer took over {_WRITER_SECONDS} s, and was killed") from None
            stderr.seek(max(stderr.tell() - 500, 0))
            message = stderr.read().decode(errors="replace").replace("\0", "")
        return writer.returncode, without_passwords(" ".join(message.split()))


def retire(database: Database) -> bool:
    """Put the relay out of use. False while a daemon has the right to relay."""
    database.rows("SELECT holdkeeper.retire_relay()")
    return not lags(database).relay_in_use
