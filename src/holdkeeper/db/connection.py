"""One database, on which every use of a connection has a deadline, and an outage is retried."""

import math
import os
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, Self, TypeAlias, TypeVar

import psycopg
from psycopg.conninfo import make_conninfo
from psycopg.rows import dict_row

from holdkeeper.db import green, schema
from holdkeeper.db.failures import connect_failure, query_failure
from holdkeeper.db.pool import WATCH_SECONDS, Pool
from holdkeeper.db.session import Connection, Params, Session
from holdkeeper.db.url import choose_url, connection_options, trying_first
from holdkeeper.errors import Unavailable

T = TypeVar("T")
Needs: TypeAlias = Literal["nothing", "sweeper", "ledger"]

_FIRST_ATTEMPT_SECONDS = 5
_RECHECK_SCHEMA_SECONDS = 5


def retry_pause(failures: int) -> float:
    """Seconds to wait after so many failures in a row. The first is often just a stale connection."""
    return 0 if failures <= 1 else min(0.0125 * 2.0 ** min(failures, 10), 0.5)


class Database:
    """Connections to one database, opened when needed. Safe to share between threads and across a fork.

    `timeout` bounds a call, retries included. With `retry=False` the first failure is final.
    Short work shares `size` connections. Work that may wait long gets an extra one, if the pool `may_grow`.
    """

    def __init__(
        self, url: str | None = None, *, timeout: float = 10, retry: bool = True, size: int = 4, may_grow: bool = True
    ) -> None:
        self.url = choose_url(url)
        self.options = connection_options(self.url)
        self.timeout = timeout
        self.size = size
        self._retry = retry
        self._may_grow = may_grow
        self._reset_pool()
        _databases.add(self)

    def _reset_pool(self) -> None:
        self.pool = Pool(self._connect, self.size, self._may_grow)
        self._sender = secrets.randbits(31)
        # Queries wait here first, so that however many there are, a batch waits for the pool behind only one.
        self._query_slots = threading.Semaphore(self.size)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the idle connections now, and those in use when they come back."""
        self.pool.close()

    def attempt_seconds(self, unanswered: int = 0) -> float:
        """Part of the timeout, so that a quick call whose connection goes silent can try another.

        It grows with the attempts that went `unanswered`, in case the database is not silent but slow.
        """
        return min(max(self.timeout / 2, 1), _FIRST_ATTEMPT_SECONDS * (1 + unanswered))

    def rows(
        self,
        query: str,
        params: Params = None,
        *,
        needs: Needs = "sweeper",
        timeout: float | None = None,
        is_quick: bool = False,
    ) -> list[dict[str, Any]]:
        """Run one statement that is safe to repeat, at READ COMMITTED."""
        deadline = self._deadline(timeout)
        if not self._query_slots.acquire(timeout=max(deadline - time.monotonic(), 0)):
            raise Unavailable("The database did not answer earlier calls in time; try again when it is back.")
        try:
            return self._retrying(
                lambda session: session.fetch(query, params, dict_row, is_quick), needs, deadline, is_quick
            )
        finally:
            self._query_slots.release()

    def run(self, work: Callable[[Connection], T], *, needs: Needs = "sweeper") -> T:
        """Call `work`, and again while the database is unavailable and there is time."""
        return self._retrying(lambda session: work(session.connection), needs, self._deadline(None), is_extra=True)

    def submit(self, kind: str, calls: str, wait_for: str | None) -> list[dict[str, Any]]:
        """Send a batch to `holdkeeper.submit`, and again while the database is unavailable and there is time."""

        def send(session: Session) -> list[dict[str, Any]]:
            return session.submit(kind, calls, wait_for, self._sender)

        return self._retrying(send, "ledger", self._deadline(None), is_extra=wait_for is not None)

    def _deadline(self, timeout: float | None) -> float:
        return time.monotonic() + (self.timeout if timeout is None else timeout)

    def _retrying(
        self,
        work: Callable[[Session], T],
        needs: Needs,
        deadline: float,
        is_quick: bool = False,
        is_extra: bool = False,
    ) -> T:
        failures = 0
        while True:
            try:
                seconds = self.attempt_seconds() if is_quick and not failures else math.inf
                with self.session(min(deadline, time.monotonic() + seconds), needs, is_extra=is_extra) as session:
                    return work(session)
            except Unavailable:
                failures += 1
                if not self._retry or time.monotonic() + retry_pause(failures) + WATCH_SECONDS > deadline:
                    raise
            time.sleep(retry_pause(failures))

    def kind(self) -> schema.Kind:
        kind: schema.Kind = self.rows(schema.INSTALLATION_QUERY)[0]["kind"]
        return kind

    @contextmanager
    def connection(self, timeout: float, needs: Needs = "sweeper") -> Iterator[Connection]:
        """Lend a connection in autocommit for at most `timeout` seconds, and raise only holdkeeper's errors."""
        with self.session(self._deadline(timeout), needs, is_extra=True) as session:
            yield session.connection

    @contextmanager
    def session(self, deadline: float, needs: Needs, *, is_extra: bool) -> Iterator[Session]:
        """The same, until a moment of `time.monotonic()`, for a caller that wants `fetch` or `submit`."""
        pool = self.pool
        try:
            session = pool.lend(deadline, is_extra)
        except psycopg.Error as error:
            raise connect_failure(error, self.url.source) from None
        try:
            if needs != "nothing" and time.monotonic() > session.checked_at + _RECHECK_SCHEMA_SECONDS:
                session.check_schema()
            if needs == "ledger":
                schema.check_has_ledger(session.kind)
            yield session
            if session.failure:
                raise Unavailable(session.failure)
        except psycopg.Error as error:
            failure = Unavailable(session.failure) if session.failure else query_failure(error)
            session.checked_at = -math.inf
            if session.connection.broken or isinstance(error, psycopg.errors.ReadOnlySqlTransaction):
                # The idle connections go to the same server. A new one may find the next primary.
                session.failure = str(failure)
                pool.close_idle()
            raise failure from error
        finally:
            pool.take_back(session)

    def cancel_running(self, timeout: float) -> None:
        """Ask the server to stop whatever these connections are running."""
        for session in list(self.pool.lent):
            session.cancel(timeout)

    def _connect(self, timeout: float) -> Session:
        # The driver's own limit is per host, and leaves out the name look-up.
        per_host = 2 if "," in self.options.get("host", "") else math.ceil(min(timeout, 10))
        conninfo = make_conninfo("", **({"connect_timeout": str(max(per_host, 2))} | self.options))
        connection = green.connect(conninfo, autocommit=True, prepare_threshold=None)
        # After a failover, a silent first host would cost every new connection more than a short lease can spare.
        self.options = trying_first(self.options, connection.info.host, str(connection.info.port))
        return Session(connection)


_databases: weakref.WeakSet[Database] = weakref.WeakSet()
_inherited: list[Pool] = []


def _forget_parents_connections() -> None:
    for database in _databases:
        # Kept rather than closed: closing would end the parent's sessions on the server.
        _inherited.append(database.pool)
        database._reset_pool()


os.register_at_fork(after_in_child=_forget_parents_connections)
