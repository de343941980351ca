"""One connection, and how a call on it is aborted at its deadline.

Neither `statement_timeout` nor a cancel helps against a frozen server or a silent network, so the socket is shut.
The outcome of a write is then unknown. Through a pooler such as PgBouncer, a connection keeps no session state.
"""

import json
import math
import os
import selectors
import socket
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias, TypeVar

import psycopg
from psycopg.pq import ExecStatus, TransactionStatus
from psycopg.pq.abc import PGresult
from psycopg.rows import RowFactory, tuple_row

from holdkeeper.db import schema
from holdkeeper.db.failures import NOT_MIGRATED
from holdkeeper.db.threads import start_thread
from holdkeeper.errors import SchemaError

T = TypeVar("T")
Connection: TypeAlias = psycopg.Connection[tuple[Any, ...]]
Params: TypeAlias = Sequence[object] | Mapping[str, object] | None

_CANCEL_SECONDS = 2
_INTERRUPTED_SECONDS = 0.25  # how long a call that a signal interrupted may still take to end

_SUBMIT = f"CALL holdkeeper.submit($1, $2, $3, {schema.VERSION}, $4)".encode()
_PREPARED = b"holdkeeper_submit"
_decode = json.JSONDecoder().raw_decode

# Some proxies pass no cancel on, so a wait for a locked table must end by itself. The caller then tries again.
_LIMIT_LOCK_WAIT = "SET LOCAL lock_timeout = '2s'; "

# Statements need two of PostgreSQL's defaults. Above READ COMMITTED, one that waited for a row's lock fails once it has
# it. And a warning is the only sign that the standby did not confirm a commit, so warnings must reach the client.
_CHECK = f"""
    SELECT current_setting('transaction_isolation') = 'read committed'
           AND current_setting('client_min_messages') <> 'error',
           extract(epoch FROM clock_timestamp())::float8, *
    FROM ({schema.INSTALLATION_QUERY}) installed"""
_OVERRIDE_DEFAULTS = (
    "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SET LOCAL client_min_messages = warning; "
    "SET LOCAL DateStyle = ISO; SET LOCAL extra_float_digits = 1; "  # its results come as text
)


class Session:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        # A duplicate: once the driver closes its descriptor, the number may be reused, and the wrong socket be shut.
        self.socket = socket.socket(fileno=os.dup(connection.fileno()))
        self._selector = selectors.DefaultSelector()
        self._selector.register(self.socket, selectors.EVENT_READ)
        self.deadline = math.inf
        self.idle_since = 0.0
        self.failure: str | None = None
        self.kind: schema.Kind = "ledger"
        self.has_good_defaults = True
        self.checked_at = -math.inf
        self._server_clock_offset = 0.0
        self._is_direct: bool | None = None
        self._is_prepared: bool | None = None  # None until it has been tried
        connection.add_notice_handler(self._on_notice)

    @property
    def is_reusable(self) -> bool:
        return not self.failure and self.connection.pgconn.transaction_status == TransactionStatus.IDLE

    def is_direct(self) -> bool:
        """False through a pooler, which tells its clients a process id that is not the backend's."""
        if self._is_direct is None:
            backend = self.connection.execute("SELECT pg_backend_pid()").fetchone()
            self._is_direct = backend == (self.connection.pgconn.backend_pid,)
        return self._is_direct

    def _on_notice(self, notice: psycopg.errors.Diagnostic) -> None:
        # PostgreSQL reports such a commit as a success, though a failover would lose it.
        if notice.source_function == "SyncRepWaitForLSN":
            self.failure = "The standby did not confirm the commit; try again when it is back."

    def abort_if_late(self, now: float) -> bool:
        """Past the deadline, the first call cancels the query. The next shuts the socket, and returns True."""
        if now <= self.deadline:
            return False
        if not self.failure:
            self.failure = "The database did not answer in time; look for a lock, a slow server or a silent network."
            # A backend that waits for a lock does not notice a shut socket, so each retry would leave one more behind.
            start_thread("cancel", lambda: self.cancel(_CANCEL_SECONDS))
            return False
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        return True

    def cancel(self, timeout: float) -> None:
        with suppress(psycopg.Error):
            self.connection.cancel_safe(timeout=timeout)

    def check_schema(self) -> None:
        try:
            [checked] = self._fetch_last(_LIMIT_LOCK_WAIT + _CHECK, None, tuple_row)
        except psycopg.errors.UndefinedTable:
            raise SchemaError(NOT_MIGRATED) from None
        self.has_good_defaults, server_now, self.kind, *versions = checked
        schema.check_version(*versions)
        self.checked_at = time.monotonic()
        self._server_clock_offset = server_now - self.checked_at
        # Only on a direct connection, since a pooler could send the next call to another backend.
        if self._is_prepared is None and self.kind == "ledger" and self.is_direct():
            self.connection.pgconn.send_prepare(_PREPARED, _SUBMIT)
            reply = self._await_reply(None)
            self._is_prepared = reply is not None and reply.status == ExecStatus.COMMAND_OK

    def server_time(self, moment: float) -> float:
        """A `time.monotonic()` moment on the server's clock, erring on the early side."""
        return moment + self._server_clock_offset

    def fetch(self, query: str, params: Params, row_factory: RowFactory[T], is_quick: bool = False) -> list[T]:
        if self.has_good_defaults and not is_quick:
            return self.connection.cursor(row_factory=row_factory, binary=True).execute(query, params).fetchall()
        return self._fetch_last(
            _OVERRIDE_DEFAULTS + (_LIMIT_LOCK_WAIT if is_quick else "") + query, params, row_factory
        )

    def _fetch_last(self, statements: str, params: Params, row_factory: RowFactory[T]) -> list[T]:
        """They go in one message, so that a client that stalls cannot leave their transaction open."""
        cursor = psycopg.ClientCursor(self.connection, row_factory=row_factory)
        cursor.execute(statements, params)
        while cursor.nextset():
            pass
        return cursor.fetchall()

    def submit(self, kind: str, calls: str, wait_for: str | None, sender: int) -> list[dict[str, Any]]:
        """Call `holdkeeper.submit`, without a cursor: one is slow, and Ctrl-C would wait for its cancel."""
        pgconn = self.connection.pgconn
        arguments = [kind.encode(), calls.encode(), None if wait_for is None else wait_for.encode(), b"%d" % sender]
        if self._is_prepared:
            pgconn.send_query_prepared(_PREPARED, arguments)
        else:
            pgconn.send_query_params(_SUBMIT, arguments)
        try:
            reply = self._await_reply(None)
        except psycopg.Error:
            raise
        except BaseException:  # such as Ctrl-C
            with suppress(psycopg.Error, TimeoutError):
                self._await_reply(_INTERRUPTED_SECONDS)
            raise
        if not reply or reply.status != ExecStatus.TUPLES_OK:
            error = psycopg.errors.error_from_result(reply) if reply else psycopg.OperationalError("no reply")
            if self._is_prepared and isinstance(error, psycopg.errors.InvalidSqlStatementName):
                self._is_prepared = False  # a proxy has reset the connection, or swapped it for another
                return self.submit(kind, calls, wait_for, sender)
            raise error
        answers: list[dict[str, Any]] = _decode((reply.get_value(0, 0) or b"").decode())[0]
        return answers

    def _await_reply(self, timeout: float | None) -> PGresult | None:
        """The last result before the server is ready again, or the first that is an error."""
        pgconn, reply = self.connection.pgconn, None
        while pgconn.flush():
            self._selector.modify(self.socket, selectors.EVENT_READ | selectors.EVENT_WRITE)
            try:
                self._await_socket(timeout)
            finally:
                self._selector.modify(self.socket, selectors.EVENT_READ)
        while True:
            while pgconn.is_busy():
                self._await_socket(timeout)
            if (result := pgconn.get_result()) is None:
                return reply
            if not reply or reply.status != ExecStatus.FATAL_ERROR:
                reply = result

    def _await_socket(self, timeout: float | None) -> None:
        if not self._selector.select(timeout):
            raise TimeoutError
        self.connection.pgconn.consume_input()

    def close(self) -> None:
        self.connection.remove_notice_handler(self._on_notice)
        self.connection.close()
        self._selector.close()
        self.socket.close()
