"""End a started block that nobody will end: its callbacks have stopped coming, or its handle is gone."""

import logging
import time
import weakref
from collections.abc import Callable

from holdkeeper.client.block_state import BlockState

_log = logging.getLogger("holdkeeper")


class Deadline:
    """A thread polls it for a dropped handle, since a finalizer would run our code inside the garbage collector."""

    def __init__(self, handle: object, state: BlockState, seconds: float, finish: Callable[[], None]) -> None:
        self._handle = weakref.ref(handle)
        self._state = state
        self._seconds = seconds
        self._finish = finish
        self.extend()

    def extend(self) -> None:
        self._at = time.monotonic() + self._seconds

    def cause_to_end(self, now: float) -> str | None:
        if self._handle() is None:
            return "the program dropped it"
        return f"it reported nothing for {self._seconds:g} s" if now > self._at else None

    def end_block(self, cause: str) -> None:
        if self._state.is_unfinished:
            _log.warning("The block of hold %s ends without a call of end(): %s.", self._state.hold_id, cause)
        self._state.has_ended = True
        self._finish()
