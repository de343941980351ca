"""What every worker imports of a policy. It leaves out the database driver, which would double a worker's start."""

import importlib
from dataclasses import dataclass
from operator import attrgetter


@dataclass(frozen=True, slots=True)
class UnusableRows:
    """A SQL policy's answer when its query gave no valid decision."""

    problem: str


def import_reconciler(name: str) -> object:
    module, _, attribute = name.partition(":")
    return attrgetter(attribute or "decide")(importlib.import_module(module))


def identity(reconciler: object) -> object:
    """The loader of a reconciler that is sent by value."""
    return reconciler
