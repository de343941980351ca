"""The folder of archives. A file is first a draft, and gets its name just before its rows are deleted.

So a draft is never the only copy of anything. Nor is a named file for as long as the database lists it as pending.
"""

import fcntl
import gzip
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Self

from holdkeeper.audit.archive import foreign, names_in, sha256_of
from holdkeeper.db.connection import Database
from holdkeeper.errors import HoldkeeperError

_DRAFT = ".part"
_BUFFER_BYTES = 1 << 18
_COMPRESSION = 4  # hashes fill most of the file, so more effort gains little


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HoldkeeperError(
            f"Cannot write archives in {folder} ({error.strerror}); what is not archived has not been deleted."
        ) from None


def _flush_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def require_own(database: Database, path: Path) -> None:
    with _explained(path):
        strangers = foreign(database, names_in(path)) if path.exists() else []
    if strangers:
        raise HoldkeeperError(
            f"{path / strangers[0]} is another database's archive, or is later than the backup that this one was "
            "restored from; move such files away, or choose another folder."
        )


class Folder:
    """One run has it at a time. Entering makes it if need be, and removes what killed runs have left."""

    def __init__(self, database: Database, path: Path) -> None:
        self._database = database
        self._path = path

    def __enter__(self) -> Self:
        with _explained(self._path), ExitStack() as stack:
            missing = [path for path in (self._path, *self._path.parents) if not path.exists()]
            self._path.mkdir(0o700, parents=True, exist_ok=True)
            for path in missing:
                _flush_folder(path.parent)
            descriptor = os.open(self._path, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise HoldkeeperError(f"Another prune is at work in {self._path}; let it finish.") from None
            require_own(self._database, self._path)
            self._remove_drafts()
            self.remove_unused(names_in(self._path))
            stack.callback(self._remove_drafts)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def _remove_drafts(self) -> None:
        for name in names_in(self._path, _DRAFT):
            (self._path / name).unlink()

    def remove_unused(self, names: list[str]) -> None:
        """Remove those of these archives whose steps have not committed."""
        [row] = self._database.rows("SELECT holdkeeper.abandon_archives(%s::text[]) AS names", [names], timeout=90)
        if row["names"]:
            with _explained(self._path):
                for name in row["names"]:
                    (self._path / name).unlink(missing_ok=True)
                _flush_folder(self._path)
            forget = "DELETE FROM holdkeeper.pending_archive WHERE name = ANY (%s) RETURNING name"
            self._database.rows(forget, [row["names"]])

    @contextmanager
    def draft(self, name: str) -> Iterator[Callable[[bytes], object]]:
        """Gives the function that writes. At the end, the draft is on disk."""

        def private(path: str, flags: int) -> int:
            return os.open(path, flags, 0o600)

        with _explained(self._path), open(self._path / (name + _DRAFT), "xb", _BUFFER_BYTES, opener=private) as file:
            with gzip.GzipFile(name, "wb", _COMPRESSION, file) as packed:
                yield packed.write
            file.flush()
            os.fsync(file.fileno())

    def sha256(self, name: str) -> str:
        with _explained(self._path):
            return sha256_of(self._path / (name + _DRAFT))

    def publish(self, name: str, sha256: str) -> None:
        """Give a draft its name, on disk."""
        if self.sha256(name) != sha256:
            raise HoldkeeperError(f"{self._path / (name + _DRAFT)} has changed since it was written; prune again.")
        self._database.rows(
            """INSERT INTO holdkeeper.pending_archive (name) SELECT %s WHERE holdkeeper.commit_durably()
               ON CONFLICT DO NOTHING RETURNING name""",
            [name],
        )
        with _explained(self._path):
            (self._path / (name + _DRAFT)).rename(self._path / name)
            _flush_folder(self._path)
