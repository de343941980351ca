"""Hand sealed records to an external writer, in order and at least once. One daemon relays at a time."""

import json
import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from uuid import UUID

from holdkeeper.audit.chain import read_page
from holdkeeper.audit.export import export_line
from holdkeeper.audit.record import Record
from holdkeeper.db.connection import Database
from holdkeeper.errors import HoldkeeperError
from holdkeeper.values import without_passwords

GATEWAY_WRITER = ("python3", "-m", "cyberos.writer", "put")

_WRITER_SECONDS = 5
_LEASE_SECONDS = 10  # renewed before each record, and longer than a writer may take
_BUSY_EXIT = 2
_BUSY_TRIES = 10


class WriterFailed(HoldkeeperError):
    pass


class Relay:
    def __init__(self, database: Database, daemon_id: UUID, command: Sequence[str]) -> None:
        self._database = database
        self._daemon_id = daemon_id
        self._command = command
        self._version = version("holdkeeper")
        self._delivered = 0  # remembered across an outage, which then repeats nothing
        self._error: str | None = None
        self._writer: subprocess.Popen[bytes] | None = None

    def relay_page(self, stop: threading.Event) -> int:
        """Deliver the next records, unless another daemon is the relayer, and return how many."""
        position = self._lease()
        records = [] if position is None else read_page(self._database, position)
        for count, record in enumerate(records):
            if stop.is_set() or position is None:
                return count
            try:
                self._deliver(record, stop)
                self._delivered, self._error = record["seq"], None
            except WriterFailed as error:
                self._error = str(error)
                raise
            finally:
                position = self._lease()
        return len(records)

    def kill_writer(self) -> None:
        if (writer := self._writer) and writer.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(writer.pid, signal.SIGKILL)

    def _lease(self) -> int | None:
        [row] = self._database.rows(
            "SELECT holdkeeper.lease_relay(%s, %s::float8, %s::bigint, %s::text) AS position",
            [self._daemon_id, _LEASE_SECONDS, self._delivered, self._error],
        )
        position: int | None = row["position"]
        return position

    def _deliver(self, record: Record, stop: threading.Event) -> None:
        kind = record["extra"]["kind"]
        payload = {
            # Indented as code, so that a tenant's name is never read as Markdown.
            "body": f"# {kind}\n\nRecord {record['seq']} of holdkeeper's chain:\n\n    {export_line(record)}",
            "meta": {"actor": "holdkeeper", "actor_version": self._version, "extra": record["extra"], "kind": kind},
            "path": record["path"],
        }
        for _ in range(_BUSY_TRIES):
            code, complaint = self._run_writer(json.dumps(payload, sort_keys=True).encode() + b"\n")
            if code != _BUSY_EXIT or stop.wait(0.05):
                break
        if code != 0:
            raise WriterFailed(f"The writer exited with {code} at seq {record['seq']}: {complaint}")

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
            complaint = stderr.read().decode(errors="replace").replace("\0", "")
        return writer.returncode, without_passwords(" ".join(complaint.split()))


def retire(database: Database) -> None:
    database.rows("SELECT holdkeeper.retire_relay()")
