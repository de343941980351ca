"""Turn every form of reconciler into something that can be sent to a worker."""

import importlib
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Protocol, TypeAlias

from holdkeeper.db.connection import Database
from holdkeeper.errors import InvalidInput
from holdkeeper.model import Decision, Hold
from holdkeeper.policy.sql_policy import SqlPolicy
from holdkeeper.values import printable


class Decider(Protocol):
    def decide(self, hold: Hold, /) -> Decision | Awaitable[Decision]: ...


Reconciler: TypeAlias = Callable[[Hold], Decision | Awaitable[Decision]] | Decider | ModuleType | str | os.PathLike[str]


@dataclass(frozen=True, slots=True)
class Policy:
    name: str  # for audit records and logs
    loader: bytes  # a pickled function that returns the reconciler, to be called in the worker
    timeout: float


def prepare(reconciler: Reconciler, database: Database, timeout: float) -> Policy:
    import cloudpickle  # not at the top: most hosts import holdkeeper only to reserve and settle

    loader: Callable[[], object]
    if isinstance(reconciler, str | os.PathLike):
        name = os.fspath(reconciler)
        if name.lower().endswith(".sql"):
            loader = partial(SqlPolicy, _read_sql(Path(name)), database.options, timeout)
            name = Path(name).name
        else:
            loader = partial(_import, name)
    elif isinstance(reconciler, ModuleType):
        # Its function is sent, not its name: a worker's __main__ is not the caller's.
        name, loader = reconciler.__name__, partial(_same, getattr(reconciler, "decide", None))
    else:
        function = reconciler.func if isinstance(reconciler, partial) else reconciler
        named = function if hasattr(function, "__qualname__") else type(function)
        name, loader = f"{named.__module__}:{named.__qualname__}", partial(_same, reconciler)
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


def _import(name: str) -> object:
    module, _, attribute = name.partition(":")
    return attrgetter(attribute or "decide")(importlib.import_module(module))


def _same(reconciler: object) -> object:
    return reconciler
