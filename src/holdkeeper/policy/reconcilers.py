"""Turn every form of reconciler into something that can be sent to a worker."""

import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Protocol, TypeAlias

from psycopg.conninfo import make_conninfo

from holdkeeper.db.connection import Database
from holdkeeper.db.url import SourcedUrl
from holdkeeper.errors import InvalidInput
from holdkeeper.model import Decision, Hold
from holdkeeper.policy.portable import identity, import_reconciler
from holdkeeper.policy.sql_policy import SqlPolicy
from holdkeeper.values import printable


class Decider(Protocol):
    def decide(self, hold: Hold, /) -> Decision | Awaitable[Decision]: ...


Reconciler: TypeAlias = (
    Callable[[Hold], Decision | Awaitable[Decision]]
    | Decider
    | ModuleType
    | tuple[ModuleType, str]
    | str
    | os.PathLike[str]
)


@dataclass(frozen=True, slots=True)
class Policy:
    name: str  # for audit records and logs
    loader: bytes  # a pickled function that returns the reconciler, to be called in the worker
    timeout: float


def prepare(reconciler: Reconciler, database: Database, timeout: float) -> Policy:
    import cloudpickle  # not at the top: most hosts import holdkeeper only to reserve and settle

    loader: Callable[[], object]
    match reconciler:
        case str() | os.PathLike() if os.fspath(reconciler).lower().endswith(".sql"):
            path = Path(reconciler)
            # The options, unlike the URL, name first the server that answered last.
            url = SourcedUrl(make_conninfo("", **database.options)).given_in(database.url.source)
            name, loader = path.name, partial(SqlPolicy, _read_sql(path), url, timeout)
        case str() | os.PathLike():
            name = os.fspath(reconciler)
            if "/" in name or name.partition(":")[0].endswith(".py"):
                raise InvalidInput(f"The reconciler {name!r} must be 'package.module:name', or a path ending in .sql.")
            loader = partial(import_reconciler, name)
        # A module's function is sent, not its name: a worker's __main__ is not the caller's.
        case ModuleType():
            name, loader = reconciler.__name__, partial(identity, getattr(reconciler, "decide", None))
        case (ModuleType() as module, str(attribute)):
            name, loader = f"{module.__name__}:{attribute}", partial(identity, getattr(module, attribute, None))
        case _:
            function = reconciler.func if isinstance(reconciler, partial) else reconciler
            named = function if hasattr(function, "__qualname__") else type(function)
            name, loader = f"{named.__module__}:{named.__qualname__}", partial(identity, reconciler)
    try:
        return Policy(printable(name), cloudpickle.dumps(loader), timeout)
    except Exception as error:
        raise InvalidInput(
            f"The reconciler {printable(name)} cannot be pickled for its worker process ({error}); "
            "open connections and locks inside it, or name it as 'package.module:name'."
        ) from error


def _read_sql(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise InvalidInput(f"The SQL policy cannot be read ({error}); give the path of a UTF-8 file.") from None
