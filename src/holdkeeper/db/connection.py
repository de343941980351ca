"""A small pool in which every use of a connection has a deadline."""

import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, Self, TypeAlias, TypeVar

import psycopg
from psycopg.conninfo import make_conninfo
from psycopg.pq import TransactionStatus
from psycopg.rows import dict_row

from holdkeeper.db import green, schema
from holdkeeper.db.failures import connect_failure, query_failure
from holdkeeper.db.session import Connection, Params, Session
from holdkeeper.db.threads import PolledSet, in_background
from holdkeeper.db.url import choose_url, connection_options, trying_first
from holdkeeper.errors import HoldkeeperError, Unavailable

T = TypeVar("T")
Needs: TypeAlias = Literal["nothing", "sweeper", "ledger"]

# In a list of parameters for `rows`: when its caller gives up, in seconds on the server's clock.
DEADLINE = object()

_MOST_IDLE_CONNECTIONS = 6
_WATCH_SECONDS = 0.05
_RECHECK_SCHEMA_SECONDS = 5


def retry_pause(failures: int) -> float:
    """Seconds to wait after so many failures in a row. The first is often just a stale connection."""
    return 0 if failures <= 1 else min(0.0125 * 2.0 ** min(failures, 10), 0.5)


class Database:
    """Connections to one database, opened when needed. Safe to share between threads and across a fork.

    `timeout` bounds a call, retries included. With `retry=False` the first failure is final.
    `run` and `rows` share `most_queries` connections.
    """

    def __init__(
        self, url: str | None = None, *, timeout: float = 10, retry: bool = True, most_queries: int = 4
    ) -> None:
        self.url = choose_url(url)
        self.options = connection_options(self.url)
        self.timeout = timeout
        self._retry = retry
        self._most_queries = most_queries
        self._reset_pool()
        _databases.add(self)

    def _reset_pool(self) -> None:
        self._lock = threading.Lock()
        self._query_slots = threading.Semaphore(self._most_queries)
        self._idle: list[Session] = []
        self._busy = PolledSet("watchdog", _WATCH_SECONDS, Session.abort_if_late)
        self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the idle connections now, and those in use when they come back."""
        self._is_closed = True
        self._close_idle()

    def rows(
        self,
        query: str,
        params: Params = None,
        *,
        needs: Needs = "sweeper",
        timeout: float | None = None,
        stop: threading.Event | None = None,
        is_quick: bool = False,
    ) -> list[dict[str, Any]]:
        """Run one statement that is safe to repeat, at READ COMMITTED. Once `stop` is set, it is sent no more.

        A statement that `is_quick` gets half the time at first, so that it can leave a connection that went silent.
        """

        def fetch(session: Session) -> list[dict[str, Any]]:
            if stop and stop.is_set():
                raise HoldkeeperError("The call was withdrawn.")
            if isinstance(params, list):
                return session.fetch(
                    query, [session.server_time(session.deadline) if p is DEADLINE else p for p in params], dict_row
                )
            return session.fetch(query, params, dict_row)

        return self._retrying(fetch, needs, timeout, min(self.timeout / 2, 5) if is_quick else math.inf)

    def run(self, work: Callable[[Connection], T], *, needs: Needs = "sweeper", timeout: float | None = None) -> T:
        """Call `work`, and again while the database is unavailable and there is time."""
        return self._retrying(lambda session: work(session.connection), needs, timeout)

    def _retrying(
        self, work: Callable[[Session], T], needs: Needs, timeout: float | None, first_seconds: float = math.inf
    ) -> T:
        deadline = time.monotonic() + (self.timeout if timeout is None else timeout)
        failures = 0
        while True:
            if not self._query_slots.acquire(timeout=max(deadline - time.monotonic(), 0)):
                raise Unavailable("The database did not answer earlier calls in time; try again when it is back.")
            try:
                seconds = min(deadline - time.monotonic(), math.inf if failures else first_seconds)
                with self.session(seconds, needs) as session:
                    return work(session)
            except Unavailable:
                failures += 1
                if not self._retry or time.monotonic() + retry_pause(failures) + _WATCH_SECONDS > deadline:
                    raise
            finally:
                self._query_slots.release()
            time.sleep(retry_pause(failures))

    def kind(self) -> schema.Kind:
        kind: schema.Kind = self.rows(schema.INSTALLATION_QUERY)[0]["kind"]
        return kind

    @contextmanager
    def connection(self, timeout: float, needs: Needs = "sweeper") -> Iterator[Connection]:
        """Lend a connection in autocommit for at most `timeout` seconds, and raise only holdkeeper's errors."""
        with self.session(timeout, needs) as session:
            yield session.connection

    @contextmanager
    def session(self, timeout: float, needs: Needs) -> Iterator[Session]:
        """The same, for a caller that wants `fetch`."""
        session = self._acquire(time.monotonic() + timeout)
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
                self._close_idle()
            raise failure from error
        finally:
            self._release(session)

    def cancel_running(self, timeout: float) -> None:
        """Ask the server to stop whatever these connections are running."""
        for session in list(self._busy.members):
            session.cancel(timeout)

    def _acquire(self, deadline: float) -> Session:
        with self._lock:
            session = self._idle.pop() if self._idle else None
        session = session or self._open(deadline - time.monotonic())
        session.deadline = deadline
        self._busy.add(session)
        return session

    def _release(self, session: Session) -> None:
        self._busy.discard(session)
        with self._lock:
            is_reusable = not session.failure and session.connection.pgconn.transaction_status == TransactionStatus.IDLE
            if is_reusable and not self._is_closed and len(self._idle) < _MOST_IDLE_CONNECTIONS:
                self._idle.append(session)
                return
        session.close()

    def _open(self, timeout: float) -> Session:
        # The driver's own limit is per host, and leaves out the name look-up.
        per_host = 2 if "," in self.options.get("host", "") else math.ceil(min(timeout, 10))
        conninfo = make_conninfo("", **({"connect_timeout": str(max(per_host, 2))} | self.options))

        def connect() -> Session:
            connection = green.connect(conninfo, autocommit=True, prepare_threshold=None)
            # After a failover, a silent first host would cost every new connection more than a short lease can spare.
            self.options = trying_first(self.options, connection.info.host, str(connection.info.port))
            return Session(connection)

        opening = in_background("connect", connect)
        try:
            return opening.result(max(timeout, 0))
        except psycopg.Error as error:
            raise connect_failure(error, self.url.source) from None
        except TimeoutError:
            # A connection that opens late joins the pool. Otherwise short attempts would never get past a silent host.
            opening.add_done_callback(lambda late: None if late.exception() else self._release(late.result()))
            raise connect_failure(psycopg.OperationalError("no answer in time"), self.url.source) from None

    def _close_idle(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, []
        for session in idle:
            session.close()


_databases: weakref.WeakSet[Database] = weakref.WeakSet()
_inherited: list[Session] = []


def _forget_parents_connections() -> None:
    for database in _databases:
        # Kept rather than closed: closing would end the parent's session on the server.
        _inherited.extend([*database._idle, *database._busy.members])
        database._reset_pool()


os.register_at_fork(after_in_child=_forget_parents_connections)
