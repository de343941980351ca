"""The SQL files that make up the schema."""

import re
from dataclasses import dataclass
from importlib.resources import files
from importlib.resources.abc import Traversable

from psycopg import sql

from holdkeeper.db import schema

FOLDER = files("holdkeeper") / "sql"


def numbered_files(folder: Traversable) -> list[Traversable]:
    """Those named like `10_holds.sql`, by their numbers. An editor's backup or a stray note is never run."""
    found = [file for file in folder.iterdir() if re.fullmatch(r"[0-9]+_\w+\.sql", file.name)]
    return sorted(found, key=lambda file: (int(file.name.partition("_")[0]), file.name))


@dataclass(frozen=True, slots=True)
class Scripts:
    """For one database. `host` is the schema in which users find cost_ledger and cost_ledger_hold."""

    kind: schema.Kind
    host: str

    def migrations(self, after: int, *, stage: str = "") -> list[str]:
        """The changes of tables since that version. With the stage `.before`, what must be committed ahead of them."""
        numbers = range(after + 1, schema.VERSION + 1)
        names = [f"{number:03}.{part}{stage}.sql" for number in numbers for part in ("common", self.kind)]
        return [self._read(file) for name in names if (file := FOLDER / "migrations" / name).is_file()]

    def logic(self) -> list[str]:
        """Today's functions, views and triggers. They hold no data, so they can be run again at any time."""
        folders = ("common", "ledger", "reports", "prune") if self.kind == "ledger" else ("common", self.kind)
        return [self._read(file) for folder in folders for file in numbered_files(FOLDER / folder)]

    def privileges(self) -> str:
        return self._read(FOLDER / "privileges.sql")

    def _read(self, file: Traversable) -> str:
        holds = "holdkeeper.hold" if self.kind == "ledger" else "@host@.cost_ledger_hold"
        return (
            file.read_text("utf-8").replace("@holds@", holds).replace("@host@", sql.Identifier(self.host).as_string())
        )
