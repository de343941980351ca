"""The archives that pruning writes: their names, and verifying them as the start of a chain."""

import gzip
import hashlib
import json
import re
import secrets
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from holdkeeper.audit.record import EMPTY, Head
from holdkeeper.audit.verify import Checkpoint, Verification, noting_checkpoints, sound, verify, verify_from, with_start
from holdkeeper.db.connection import Database
from holdkeeper.errors import InvalidInput

RECORD_LINE = b'{"table":"audit",'  # how each of them starts

_NAME = re.compile(r"holdkeeper-[0-9]{8,18}-[0-9a-f]{16}\.jsonl\.gz")


def new_name(number: int) -> str:
    """Sorts by its checkpoint's number. It is never used twice, so no run and no database overwrites another's file."""
    return f"holdkeeper-{number:08}-{secrets.token_hex(8)}.jsonl.gz"


def names_in(folder: Path, suffix: str = "") -> list[str]:
    """Those of the archives, or of the files that are named like one with this suffix."""
    names = (path.name for path in folder.iterdir() if path.name.endswith(suffix))
    return sorted(name for name in names if _NAME.fullmatch(name.removesuffix(suffix)))


def foreign(database: Database, names: Collection[str]) -> list[str]:
    """Those of the archives that this database has not written."""
    query = """SELECT unnest(%s::text[]) AS name EXCEPT SELECT archive FROM holdkeeper.checkpoint
               EXCEPT SELECT name FROM holdkeeper.pending_archive ORDER BY name"""
    return [row["name"] for row in database.rows(query, [list(names)])]


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def verify_with_archives(
    records: Iterable[object],
    kept: Head | None,
    folder: Path,
    database: Database | None,
    watch: Callable[[range], Iterable[int]] = iter,
) -> Verification:
    """Verify a pruned chain, and then its archives from the last to the first.

    Each archive's checkpoint comes later in the chain, so in this order it has always been verified already.
    """
    try:
        present = names_in(folder)
    except OSError as error:
        raise InvalidInput(f"Cannot read {folder} ({error.strerror}); give the folder of the archives.") from None
    checkpoints: dict[int, Checkpoint] = {}
    start, records = with_start(noting_checkpoints(records, checkpoints))
    found = verify(records, kept if kept and kept.seq >= (start or EMPTY).seq else None)
    if not found.ok:
        return found

    head, last = Head.parse(found.head), max(checkpoints, default=0)
    for number in watch(range(last, 0, -1)):
        cut = checkpoints[number].cut
        if problem := _archive_problem(folder, number, checkpoints, kept):
            message = f"{problem} The records after seq {cut.seq} are sound."
            return replace(found, ok=False, records=head.seq - cut.seq, message=message)

    unnamed = set(present) - {checkpoint.archive for checkpoint in checkpoints.values()}
    # An export knows nothing of the archives that were written after it.
    strangers = foreign(database, unnamed) if database else sorted(n for n in unnamed if int(n.split("-")[1]) <= last)
    if strangers:
        return replace(found, ok=False, message=f"No checkpoint of this chain names {folder / strangers[0]}.")
    whole = sound(head.seq, head, kept)
    return replace(whole, message=f"{whole.message} Archives that match their checkpoints: {last}.")


def _archive_problem(folder: Path, number: int, checkpoints: dict[int, Checkpoint], kept: Head | None) -> str | None:
    """It adds the checkpoints that it reads."""
    checkpoint = checkpoints[number]
    if checkpoint.archive is None:
        return f"Checkpoint {number} pruned with --no-archive, so the chain cannot be verified from seq 1."
    path = folder / Path(str(checkpoint.archive)).name
    try:
        if sha256_of(path) != checkpoint.archive_sha256:
            return f"{path} is not the archive that checkpoint {number} states: it was altered or replaced."
        claimed, records = with_start(noting_checkpoints(_records_in(path), checkpoints))
        start = claimed or checkpoint.cut
        found = verify_from(start, records, kept if kept and kept.seq <= checkpoint.cut.seq else None)
    except OSError as error:
        return f"Cannot read {path}, the archive of checkpoint {number} ({error.strerror})."
    if not found.ok:
        return f"In {path}: {found.message}"
    earlier = checkpoints[number - 1].cut if number - 1 in checkpoints else EMPTY if number == 1 else None
    if (start, found.head) != (earlier, str(checkpoint.cut)):
        return f"{path} does not have all the records between checkpoint {number} and the one before it."
    return None


def _records_in(path: Path) -> Iterator[object]:
    with gzip.open(path) as lines:
        yield from (json.loads(line)["row"] for line in lines if line.startswith(RECORD_LINE))
