"""A policy that is one SQL query. It lives in a worker, like any other."""

import math
import re
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any
from uuid import UUID

import psycopg

from holdkeeper.db.connection import Database
from holdkeeper.db.session import Connection
from holdkeeper.db.url import SourcedUrl
from holdkeeper.errors import HoldkeeperError, InvalidInput, Unavailable
from holdkeeper.model import Decision, Hold, Keep, Release, Settle
from holdkeeper.policy.portable import UnusableRows

_PERCENT_SIGNS = re.compile(
    r"""(?P<quoted> \bE'(?:\\.|''|[^'\\])*' | '[^']*' | "[^"]*" | (?P<tag>\$\w*\$).*?(?P=tag) )
        | --[^\n]* | /\*.*?\*/ | (?P<parameter> %\(\w+\)s ) | %%?""",
    re.DOTALL | re.IGNORECASE | re.VERBOSE,
)


def _escape_percent_signs(found: re.Match[str]) -> str:
    """Escape each % that is no parameter, so that the file can say `LIKE 'job:%'` as in plain SQL."""
    # A quoted parameter would match no job, and many policies release a hold that has no job.
    if mistake := re.search(r"%\((reference|tenant|hold_id)\)s", found["quoted"] or ""):
        raise InvalidInput(f"{mistake[0]} is inside quotes, where it would not be bound")
    return found["parameter"] or re.sub("%%?", "%%", found[0])


class SqlPolicy:
    def __init__(self, query: str, url: SourcedUrl, timeout: float) -> None:
        self._query = _PERCENT_SIGNS.sub(_escape_percent_signs, query)
        self._timeout = timeout
        self._database = Database(url, timeout=timeout + 5, retry=False)
        try:
            self._rows(None, None, UUID(int=0), most_rows=0)
        except InvalidInput:
            raise
        except HoldkeeperError as error:  # such as a refused login, which says nothing about the query
            raise Unavailable(str(error)) from None

    def decide(self, hold: Hold) -> Decision | UnusableRows:
        match self._rows(hold.reference, hold.tenant, hold.id, most_rows=2):
            case [] | [("keep", _)]:
                return Keep()
            case [("release", _)]:
                return Release()
            case [("settle", amount)]:
                return Settle(amount)
            case [(other, _)]:
                return UnusableRows(f"The query's decision is {reprlib.repr(other)}, not keep, release or settle.")
        return UnusableRows("The query returned more than one row.")

    def _rows(self, reference: str | None, tenant: str | None, hold_id: UUID, most_rows: int) -> list[tuple[Any, ...]]:
        """With `most_rows` 0, the query is checked and not run."""
        fetch = partial(self._fetch, {"reference": reference, "tenant": tenant, "hold_id": str(hold_id)}, most_rows)
        if most_rows:
            with suppress(Unavailable):  # the server may have dropped the connection since the last pass
                return self._database.run(fetch, needs="nothing")
        return self._database.run(fetch, needs="nothing")

    def _fetch(self, values: Mapping[str, str | None], most_rows: int, connection: Connection) -> list[tuple[Any, ...]]:
        # A cursor takes one query and nothing else, and declaring it checks the query without running it.
        with connection.transaction(force_rollback=True), connection.cursor("policy") as cursor:
            # Just past the worker's own limit, so that the query does not outlive the worker.
            limit_ms = math.ceil(self._timeout * 1000) + 200
            connection.execute(f"SET TRANSACTION READ ONLY; SET LOCAL statement_timeout = {limit_ms}")
            try:
                cursor.execute(self._query, values)
                if len(cursor.description or ()) != 2:
                    raise InvalidInput("the query must return two columns, decision and amount")
                return cursor.fetchmany(most_rows) if most_rows else []
            except psycopg.OperationalError:
                raise
            except psycopg.Error as error:  # the query's fault, even "read-only", which elsewhere means a failover
                raise InvalidInput(error.diag.message_primary or str(error)) from None
