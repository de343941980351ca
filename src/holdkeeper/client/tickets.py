"""A call on its way through the batcher, and how its caller learns of the answer."""

import asyncio
import logging
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

from holdkeeper.db.results import Result

_log = logging.getLogger("holdkeeper")

Call: TypeAlias = dict[str, Any]  # as the SQL function `apply` reads it


class Ticket:
    """One call, from being queued until it has a result or an error."""

    __slots__ = (
        "_latch",
        "call",
        "deadline",
        "error",
        "future",
        "is_done",
        "is_unwanted",
        "may_apply_until",
        "on_done",
        "result",
        "trouble",
        "unconfirmed",
    )

    def __init__(
        self,
        call: Call,
        future: asyncio.Future[None] | None = None,
        on_done: Callable[["Ticket"], None] | None = None,
    ) -> None:
        self.call = call
        self.future = future
        self.on_done = on_done
        self.deadline = 0.0
        self.is_done = False
        self.is_unwanted = False  # send it no more
        self.trouble: str | None = None  # why an attempt's outcome is unknown
        self.unconfirmed = 0  # attempts that were sent, and not answered in time
        self.may_apply_until = 0.0  # until then one of those can still be applied, so a refusal is not final
        self.result: Result = ()
        self.error: Exception | None = None
        self._latch = threading.Lock()
        self._latch.acquire()

    def wait(self) -> Result:
        if not self.is_done:
            with self._latch:
                pass
        if self.error:
            raise self.error
        return self.result

    def join(self, timeout: float) -> None:
        if self._latch.acquire(timeout=timeout):
            self._latch.release()


def announce(tickets: list[Ticket]) -> None:
    futures: defaultdict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = defaultdict(list)
    for ticket in tickets:
        if ticket.future:
            futures[ticket.future.get_loop()].append(ticket.future)
        if ticket.on_done:
            try:
                ticket.on_done(ticket)
            except Exception:  # the rest of the batch is waiting
                _log.exception("The answer to a call could not be handled.")
        ticket.is_done = True
        ticket._latch.release()
    # Waking an event loop is a system call, so each loop is woken once for a batch.
    for loop, waiting in futures.items():
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(_wake, waiting)


def _wake(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)
