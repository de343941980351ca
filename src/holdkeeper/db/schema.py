"""Which schema this release needs, and whether a database has it."""

from typing import Literal, TypeAlias

from holdkeeper.errors import SchemaError

# The number of the last migration. A release that changes any SQL raises it, with an empty migration if need be.
VERSION = 2
# Releases that know at least this version still work on a database that this release has migrated.
OLDEST_CLIENT = 2

Kind: TypeAlias = Literal["ledger", "gateway"]

INSTALLATION_QUERY = "SELECT kind, version, oldest_client FROM holdkeeper.installation"


def check_version(version: int, oldest_client: int) -> None:
    if version < VERSION:
        raise SchemaError(
            f"This database's schema is at version {version}, and this release needs {VERSION}; "
            "run `holdkeeper migrate`."
        )
    if oldest_client > VERSION:
        raise SchemaError(
            f"A newer release has migrated this database to version {version}; upgrade holdkeeper to use it."
        )


def check_has_ledger(kind: Kind) -> None:
    if kind == "gateway":
        raise SchemaError(
            "This database's holds belong to a gateway, which reserves and settles them itself, so holdkeeper only "
            "sweeps and audits here; use a database of its own for the ledger and policies."
        )
