"""Lists and reports run on threads and connections of their own, so that slow ones never keep a hold waiting."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Concatenate, ParamSpec, TypeVar

from holdkeeper.db.connection import Database
from holdkeeper.errors import Unavailable
from holdkeeper.server.problems import Problem, overloaded

P = ParamSpec("P")
T = TypeVar("T")

_THREADS = 2
_MOST_READS = 100  # running and waiting
_WAIT_SECONDS = 10
_READ_SECONDS = 30
_PROBE_SECONDS = 3


class Readers:
    def __init__(self, url: str | None) -> None:
        self._database = Database(url, timeout=_READ_SECONDS, size=_THREADS, may_grow=False)
        self._threads = ThreadPoolExecutor(_THREADS, "holdkeeper-reader")
        self._reads = 0

    async def run(self, read: Callable[Concatenate[Database, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        if self._reads >= _MOST_READS:
            raise overloaded()
        latest_start = time.monotonic() + _WAIT_SECONDS

        def read_in_time() -> T:
            if time.monotonic() > latest_start:
                raise overloaded()
            started = time.monotonic()
            try:
                return read(self._database, *args, **kwargs)
            except Unavailable:
                if time.monotonic() < started + _READ_SECONDS:
                    raise
            # If the database answers this, a repeat of the read would only take as long again.
            self._database.rows("SELECT", timeout=_PROBE_SECONDS)
            raise Problem(
                "invalid_input", f"This took over {_READ_SECONDS} seconds to read; ask for fewer days or tenants."
            )

        self._reads += 1
        try:
            return await asyncio.wrap_future(self._threads.submit(read_in_time))
        finally:
            self._reads -= 1

    def close(self) -> None:
        self._database.close()
