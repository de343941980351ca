"""`ledger.using(conn)`: calls on the caller's connection, which commit or roll back with its transaction."""

import json
import weakref
from typing import Any

import psycopg
from psycopg.rows import dict_row

from holdkeeper.client.calls import Calls
from holdkeeper.client.steps import Awaiting, Blocking, Change, Query, Request, Steps, run, run_async
from holdkeeper.db import schema
from holdkeeper.db.failures import NOT_MIGRATED, query_failure
from holdkeeper.errors import InvalidInput, SchemaError

_APPLY_ONE = f"SELECT holdkeeper.apply_one(%s::json, {schema.VERSION})::text AS answer"

_checked_connections: weakref.WeakSet[object] = weakref.WeakSet()


def _perform(request: Request, connection: object) -> Steps[Any]:
    """Break a request down into plain queries."""
    try:
        if connection not in _checked_connections:
            # Asked first, because a missing table would abort the caller's transaction.
            [found] = yield Query("SELECT to_regclass('holdkeeper.installation') IS NOT NULL AS is_there", None)
            if not found["is_there"]:
                raise SchemaError(NOT_MIGRATED)
            [installed] = yield Query(schema.INSTALLATION_QUERY, None)
            schema.check_version(installed["version"], installed["oldest_client"])
            schema.check_has_ledger(installed["kind"])
            _checked_connections.add(connection)
        if not isinstance(request, Change):
            return (yield request)
        [row] = yield Query(_APPLY_ONE, [json.dumps(request.call)])
        return json.loads(row["answer"])
    except (psycopg.errors.SerializationFailure, psycopg.errors.DeadlockDetected):
        raise  # as they are, for the caller's own retry loop
    except psycopg.Error as error:
        raise query_failure(error) from error


def _require(connection: object, wanted: type) -> None:
    if not isinstance(connection, wanted):
        raise InvalidInput(f"using() needs a psycopg {wanted.__name__} here, not {type(connection).__name__}.")


# Both classes make their own cursor, and read binary, so that the host's factories and loaders do not apply.


class Transaction(Calls, Blocking):
    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        _require(connection, psycopg.Connection)
        self._connection = connection

    def _answer(self, request: Request) -> Any:
        return run(_perform(request, self._connection), self._fetch)

    def _fetch(self, query: Any) -> Any:
        with psycopg.Cursor(self._connection, row_factory=dict_row) as cursor:
            return cursor.execute(query.sql, query.params, prepare=False, binary=True).fetchall()


class AsyncTransaction(Calls, Awaiting):
    def __init__(self, connection: psycopg.AsyncConnection[Any]) -> None:
        _require(connection, psycopg.AsyncConnection)
        self._connection = connection

    async def _answer(self, request: Request) -> Any:
        return await run_async(_perform(request, self._connection), self._fetch)

    async def _fetch(self, query: Any) -> Any:
        async with psycopg.AsyncCursor(self._connection, row_factory=dict_row) as cursor:
            await cursor.execute(query.sql, query.params, prepare=False, binary=True)
            return await cursor.fetchall()
