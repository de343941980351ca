"""Lists and reports run on threads and connections of their own, so that slow ones never keep a hold waiting."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Concatenate, ParamSpec, TypeVar

from holdkeeper.db.connection import Database
from holdkeeper.server.problems import overloaded

P = ParamSpec("P")
T = TypeVar("T")

_THREADS = 2
_MOST_READS = 100  # running and waiting
_WAIT_SECONDS = 10
_READ_SECONDS = 30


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
            return read(self._database, *args, **kwargs)

        self._reads += 1
        try:
            return await asyncio.wrap_future(self._threads.submit(read_in_time))
        finally:
            self._reads -= 1

    def close(self) -> None:
        self._database.close()
