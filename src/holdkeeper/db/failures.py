"""Turn the driver's errors into holdkeeper's. `Unavailable` means that trying again may help."""

import re

import psycopg

from holdkeeper.errors import HoldkeeperError, InvalidInput, SchemaError, Unavailable

NOT_MIGRATED = "This database has no holdkeeper schema; run `holdkeeper migrate`."

# SQLSTATE classes and codes that say nothing against the call itself.
_TEMPORARY_STATES = (
    "08",  # the connection was lost
    "25006",  # the server is read-only
    "40",  # a deadlock or a serialization failure
    "53",  # a full disk, no memory, or too many connections
    "55P03",  # a lock timeout
    "57",  # cancelled, or shutting down
    "58",  # an I/O error
)
_MISSING_PART = (
    psycopg.errors.UndefinedFunction,
    psycopg.errors.UndefinedObject,  # such as a type
    psycopg.errors.UndefinedTable,  # or view
)


def connect_failure(error: psycopg.Error, source: str) -> HoldkeeperError:
    """libpq gives no error code before a connection is made, so this reads its message.

    `source` is where the URL was given.
    """
    text = str(error)
    if re.search("authentication failed|no password supplied", text):
        return HoldkeeperError(f"The database refused the user or password; correct them in {source}.")
    if found := re.search(r'(database|role) ".*" does not exist', text):
        return HoldkeeperError(f"The {found[0]}; create it, or correct {source}.")
    if found := re.search("no such (database|user)", text):  # as PgBouncer puts it
        return HoldkeeperError(f"The pooler knows {found[0]}; add it there, or correct {source}.")
    if found := re.search("no pg_hba.conf entry|permission denied for database|not permitted to log in", text):
        return HoldkeeperError(f"The database refused this user ({found[0]}); allow it, or correct {source}.")
    if found := re.search(r'invalid (?!integer)"?(\w+)"? value|(?:bad value for |connection option ")(\w+)', text):
        return InvalidInput(f"The database URL has a bad value for {found[1] or found[2]}; correct {source}.")
    cause = " ".join(text.partition("\n")[0].removeprefix("connection failed: ").split())
    return Unavailable(f"Cannot reach the database ({cause}); check that it is running and that {source} is right.")


def query_failure(error: psycopg.Error) -> HoldkeeperError:
    cause = error.diag.message_primary or str(error).partition("\n")[0]
    state = error.sqlstate or ""
    if state.startswith(_TEMPORARY_STATES) or (not state and isinstance(error, psycopg.OperationalError)):
        return Unavailable(f"The database is unavailable ({cause}); try again when it is back.")
    if isinstance(error, psycopg.errors.InvalidSchemaName):
        return SchemaError(NOT_MIGRATED)
    # A host's own trigger can meet the same errors, and migrate is no cure for those.
    if isinstance(error, _MISSING_PART) and "holdkeeper." in cause:
        return SchemaError(f"A part of holdkeeper's schema is missing ({cause}); run `holdkeeper migrate`.")
    if isinstance(error, psycopg.DataError):
        return InvalidInput(f"The database cannot take this value: {cause}.")
    if isinstance(error, psycopg.errors.InsufficientPrivilege):
        return HoldkeeperError(
            f"This role lacks a right ({cause}); have the database's owner grant it, or run `holdkeeper migrate` "
            "with --grant-app, --grant-daemon, --grant-spender or --grant-reader."
        )
    return HoldkeeperError(f"The database reported an error: {cause}.")
