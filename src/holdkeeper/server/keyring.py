"""The live keys, in memory. They are read anew each second, so a request costs the database no look-up."""

import asyncio
import math
import re
import time
from collections.abc import Callable
from contextlib import suppress

from holdkeeper.daemon.logs import log
from holdkeeper.daemon.state import error_fields
from holdkeeper.db.connection import Database
from holdkeeper.errors import HoldkeeperError, Unavailable
from holdkeeper.keys import SECRET_PREFIX, Key, digest, live_keys
from holdkeeper.server.access import Access
from holdkeeper.server.problems import Problem, overloaded

_READ_SECONDS = 3
_USUAL_PAUSE_SECONDS = 1
_LEAST_PAUSE_SECONDS = 0.2  # however many unknown keys are waiting
_TRUSTED_SECONDS = 5  # a revocation must take effect within this time
_MOST_WAITING = 1000
_MOST_KNOWN_WRONG = 10_000

_secret_in = re.compile(rf"(?i:bearer) +({SECRET_PREFIX}[0-9a-f]{{64}}) *".encode()).fullmatch


class Keyring:
    def __init__(self, url: str | None, access_for: Callable[[Key], Access]) -> None:
        self._database = Database(url, timeout=_READ_SECONDS, size=1, may_grow=False)
        self._access_for = access_for
        self._by_digest: dict[bytes, Access] = {}
        self._live: set[Access] = set()
        self._known_wrong: set[bytes] = set()
        self._trusted_until = -math.inf
        self._failure: Exception | None = None  # of the last read
        self._is_wanted = asyncio.Event()
        self._next_read = asyncio.Event()  # set once a read that has not begun yet has ended
        self._waiting = 0

    def __len__(self) -> int:
        return len(self._by_digest)

    @property
    def is_trusted(self) -> bool:
        return time.monotonic() < self._trusted_until

    async def admit(self, authorization: bytes) -> Access:
        if not (found := _secret_in(authorization)):
            raise _unauthorized()
        offered = digest(found[1].decode())
        if self.is_trusted:
            if access := self._by_digest.get(offered):
                return access
            if offered in self._known_wrong:
                raise _unauthorized()
        return await self._admit_after_read(offered)

    def last_known(self, authorization: bytes) -> Access | None:
        """The key may have been revoked since."""
        return self._by_digest.get(digest(found[1].decode())) if (found := _secret_in(authorization)) else None

    def require_live(self, access: Access) -> None:
        if access not in self._live:
            raise Problem("unauthorized", "The key has been revoked.")

    async def _admit_after_read(self, offered: bytes) -> Access:
        """The key may have been made a moment ago."""
        if not self._failure:
            await self._wait_for_read()
        if self._failure or not self.is_trusted:
            kind = Unavailable if isinstance(self._failure, Unavailable | None) else HoldkeeperError
            raise kind(f"The keys cannot be read. {self._failure or 'The database is slow.'}")
        if access := self._by_digest.get(offered):
            return access
        if len(self._known_wrong) >= _MOST_KNOWN_WRONG:
            self._known_wrong.clear()
        self._known_wrong.add(offered)
        raise _unauthorized()

    async def _wait_for_read(self) -> None:
        if self._waiting >= _MOST_WAITING:
            raise overloaded()
        self._waiting += 1
        self._is_wanted.set()
        try:
            await self._next_read.wait()
        finally:
            self._waiting -= 1

    async def read(self) -> None:
        done, self._next_read = self._next_read, asyncio.Event()
        self._is_wanted.clear()
        asked_at = time.monotonic()
        try:
            keys = await asyncio.to_thread(live_keys, self._database)
            known = self._by_digest
            self._by_digest = {
                hashed: known[hashed] if hashed in known and known[hashed].key == key else self._access_for(key)
                for hashed, key in keys.items()
            }
            self._live = set(self._by_digest.values())
            self._trusted_until, self._failure = asked_at + _TRUSTED_SECONDS, None
        except Exception as error:
            self._failure = error
            raise
        finally:
            done.set()

    async def keep_reading(self) -> None:
        while True:
            await asyncio.sleep(_LEAST_PAUSE_SECONDS)
            if not self._failure:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._is_wanted.wait(), _USUAL_PAUSE_SECONDS - _LEAST_PAUSE_SECONDS)
            had_failed = self._failure is not None
            try:
                await self.read()
            except Exception as error:
                if not had_failed:
                    log.error("keys_unreadable", **error_fields(error))
            else:
                if had_failed:
                    log.info("keys_readable")

    def close(self) -> None:
        self._database.close()


def _unauthorized() -> Problem:
    return Problem(
        "unauthorized", "Send `Authorization: Bearer KEY`, with a key from `holdkeeper key create` that is not revoked."
    )
