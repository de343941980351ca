"""The keys of the HTTP API. A key's secret is shown once, and the database has only its hash."""

import hashlib
import secrets
from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal, TypeAlias

from holdkeeper.db.connection import Database
from holdkeeper.db.results import Result, accepted
from holdkeeper.values import to_text

Can: TypeAlias = Literal["spend", "read", "manage"]

SECRET_PREFIX = "hk_"  # so that people and secret scanners can tell what it is

_KEYS = "SELECT digest, name, can, prefixes, created_at, revoked_at FROM holdkeeper.api_key"


@dataclass(frozen=True, slots=True)
class Key:
    name: str
    can: Can
    prefixes: tuple[str, ...]  # with none, it reaches every tenant
    created_at: datetime
    revoked_at: datetime | None


def digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode()).digest()


def create_key(database: Database, name: str, can: Can, prefixes: Collection[str] = ()) -> str:
    """Returns the key's secret."""
    secret = SECRET_PREFIX + secrets.token_hex(32)
    arguments = to_text(name, "name"), digest(secret), can, [to_text(prefix, "prefix") for prefix in prefixes]
    _call(database, "create_key(%s::text, %s, %s::text, %s::text[])", *arguments)
    return secret


def revoke_key(database: Database, name: str) -> bool:
    """False if it was revoked already."""
    return bool(_call(database, "revoke_key(%s::text)", to_text(name, "name"))["status"] == "ok")


def list_keys(database: Database) -> list[Key]:
    return [_key(row) for row in database.rows(f"{_KEYS} ORDER BY name", needs="ledger")]


def live_keys(database: Database) -> dict[bytes, Key]:
    """Those that are not revoked, by their digests."""
    rows = database.rows(f"{_KEYS} WHERE revoked_at IS NULL", needs="ledger", is_quick=True)
    return {row["digest"]: _key(row) for row in rows}


def _call(database: Database, call: str, *arguments: object) -> Result:
    [row] = database.rows(f"SELECT holdkeeper.{call} AS answer", arguments, needs="ledger")
    return accepted(row["answer"])


def _key(row: dict[str, Any]) -> Key:
    created_at, revoked_at = (row[name] and row[name].astimezone(UTC) for name in ("created_at", "revoked_at"))
    return Key(row["name"], row["can"], tuple(row["prefixes"]), created_at, revoked_at)
