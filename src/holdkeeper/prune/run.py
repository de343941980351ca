"""One run of pruning: archive every step, then delete them one by one, then erase deleted budgets the same way."""

import hashlib
import json
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from psycopg.types.json import Jsonb

from holdkeeper.audit.archive import RECORD_LINE, new_name
from holdkeeper.audit.chain import seal
from holdkeeper.audit.record import Head
from holdkeeper.audit.verify import verify_from
from holdkeeper.db.connection import Database
from holdkeeper.errors import HoldkeeperError
from holdkeeper.prune.folder import Folder
from holdkeeper.prune.plan import STEP_ROWS, STEP_SECONDS, Outcome, Plan, Step, Watch, spooled, unwatched

_MOST_READINGS = 5  # of one step whose rows keep changing
_MOST_BUSY_SECONDS = 60
_OVERTAKEN = "Another prune is at work on this database; let it finish."


@dataclass(slots=True)
class _Reading:
    """A step whose rows have been read, and drafted as an archive if one is wanted."""

    step: Step
    start: Head  # the chain's head before its records,
    end: Head  # and after them
    lines: int = 0
    digest: int = 0  # of the lines, as holdkeeper.digest_of() gives it
    archive: str | None = None
    archive_sha256: str | None = None


def prune(
    database: Database,
    keep_seconds: float,
    archive: Path | None,
    watch: Watch = unwatched,
    step_rows: int = STEP_ROWS,
) -> Outcome:
    with Folder(database, archive) if archive else nullcontext() as folder:
        return _Run(database, folder, keep_seconds, step_rows).run(watch)


class _Run:
    def __init__(self, database: Database, folder: Folder | None, keep_seconds: float, step_rows: int) -> None:
        self._database = database
        self._folder = folder
        database.rows("SELECT holdkeeper.wait_for_step()", timeout=STEP_SECONDS)
        self._plan = Plan(database, keep_seconds, step_rows)
        # The last step that has been read, and the last that is done.
        self._read_number = self._done_number = self._plan.last_number
        self._read_head = self._plan.start

    def run(self, watch: Watch) -> Outcome:
        self._take(self._plan.steps(), watch, "Deleting")
        if self._plan.has_ledger:
            self._drop_old_quarters()
            self._take(self._plan.erasing_steps(is_foreseen=False), watch, "Erasing")
        return self._plan.outcome

    def _take(self, steps: Iterable[Step], watch: Watch, title: str) -> None:
        """Plan all of these steps, then archive all, then delete."""
        planned = spooled(watch(steps, None, "Planning"), watch, "Archiving" if self._folder else "Reading")
        for reading in spooled(self._read_all(planned), watch, title):
            self._delete(reading)

    def _read_all(self, steps: Iterable[Step]) -> Iterator[_Reading]:
        for step in steps:
            reading = self._read(step | {"number": self._read_number + 1}, self._read_head)
            if reading.lines or step.get("budgets"):
                self._read_number, self._read_head = self._read_number + 1, reading.end
                yield reading

    def _read(self, step: Step, start: Head) -> _Reading:
        """A broken chain stops it, since pruning would remove the evidence."""
        seal(self._database)  # reading a step reads all that is unsealed
        reading = _Reading(step, start, start)
        name = new_name(step["number"])
        with (
            self._folder.draft(name) if self._folder else nullcontext(len) as write,
            closing(self._copy_lines(reading, write)) as records,
        ):
            found = verify_from(start, records)
        reading.end = Head.parse(found.head)
        if not found.ok or reading.end.seq != step["cut_seq"]:
            if self._database.rows("SELECT number FROM holdkeeper.last_checkpoint")[0]["number"] != self._done_number:
                raise HoldkeeperError(_OVERTAKEN)
            raise HoldkeeperError(
                f"The chain breaks at seq {reading.end.seq + 1}. Pruning would hide that; see `holdkeeper check`."
            )
        if self._folder:
            reading.archive, reading.archive_sha256 = name, self._folder.sha256(name)
        return reading

    def _copy_lines(self, reading: _Reading, write: Callable[[bytes], object]) -> Generator[object]:
        """Write the step's lines and count them into `reading`. Yields the audit records among them."""
        query = "SELECT convert_to(line, 'UTF8') FROM holdkeeper.archive_lines(%s) line"
        with self._database.connection(STEP_SECONDS) as connection:
            for (line,) in connection.cursor(binary=True).stream(query, [Jsonb(reading.step)]):
                write(line + b"\n")
                reading.lines += 1
                reading.digest += int.from_bytes(hashlib.sha256(line).digest()[:8], signed=True)
                if line.startswith(RECORD_LINE):
                    yield json.loads(line)["row"]

    def _delete(self, reading: _Reading) -> None:
        for _ in range(_MOST_READINGS):
            if self._folder and reading.archive and reading.archive_sha256:
                self._folder.publish(reading.archive, reading.archive_sha256)
            answer = self._send(reading)
            if answer["status"] == "ok":
                self._done_number = reading.step["number"]
                self._plan.outcome.rows += Counter(answer["counts"])
                self._plan.outcome.archives += reading.archive is not None
                return
            if self._folder and reading.archive:
                self._folder.remove_unused([reading.archive])
            if answer["status"] != "changed":
                raise HoldkeeperError(_OVERTAKEN if answer["status"] == "overtaken" else answer["message"])
            reading = self._read(answer["step"], reading.start)
        raise HoldkeeperError(
            f"The rows of one step changed {_MOST_READINGS} times before they could be deleted, or a trigger or "
            "row-level security keeps them; they are still there, so prune again."
        )

    def _send(self, reading: _Reading) -> dict[str, Any]:
        give_up_at = time.monotonic() + _MOST_BUSY_SECONDS
        arguments = [Jsonb(reading.step), Decimal(reading.digest), reading.archive, reading.archive_sha256]
        while True:
            seal(self._database)  # so that the step has little to seal before its checkpoint
            [row] = self._database.rows(
                "SELECT holdkeeper.prune(%s, %s, %s::text, %s::text) AS answer", arguments, timeout=STEP_SECONDS
            )
            answer: dict[str, Any] = row["answer"]
            if answer["status"] != "busy" or time.monotonic() > give_up_at:
                return answer

    def _drop_old_quarters(self) -> None:
        name: str | None = ""
        while name is not None:
            [row] = self._database.rows("SELECT holdkeeper.drop_old_quarters(%s) AS next", [name], timeout=STEP_SECONDS)
            name = row["next"]
