"""A few connections, shared in order of arrival. A watchdog ends calls that are late, and closes idle connections."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

import psycopg

from holdkeeper.db.session import Session
from holdkeeper.db.threads import PolledSet, in_background

WATCH_SECONDS = 0.05
# The last connection stays longer than the longest gap between a lease's renewals, so a renewal never needs a new one.
_IDLE_SECONDS = 5
_LAST_IDLE_SECONDS = 30
# If no connection comes back in this time, they have gone silent or are stuck, and one more is opened.
_STUCK_SECONDS = 1
_REOPEN_SECONDS = 1  # after the server has refused a connection, while others still work


class Pool:
    """At most `size` connections. If it `may_grow`, there are extra ones for work that may wait long, or is stuck."""

    def __init__(self, connect: Callable[[float], Session], size: int, may_grow: bool) -> None:
        self._connect = connect
        self._size = size
        self._may_grow = may_grow
        self._changed = threading.Condition()
        self._queue: deque[object] = deque()  # one place for each caller that waits
        self._opening = 0
        self._refused_at = -math.inf
        self._moved_at = -math.inf  # when a connection last came back, or began to open
        self._is_closed = False
        self._watched = PolledSet("watchdog", WATCH_SECONDS, self._watch)  # every open connection
        self.idle: list[Session] = []  # the most recently used is last, and is lent first
        self.lent: dict[Session, bool] = {}  # whether each is an extra one

    def lend(self, deadline: float, is_extra: bool) -> Session:
        """Raises the error of connecting.

        While nobody waits, lending and taking back use no lock, so a signal's handler can make calls meanwhile.
        """
        session = (not self._queue and self._take_idle()) or self._wait_for_one(deadline, is_extra)
        session.deadline = deadline
        self.lent[session] = is_extra
        return session

    def take_back(self, session: Session) -> None:
        self.lent.pop(session, None)
        if session.is_reusable and (self._queue or not self._is_closed):
            self._moved_at = session.idle_since = time.monotonic()
            session.deadline = session.idle_since + 2 * _LAST_IDLE_SECONDS  # in case Ctrl-C loses it on its way out
            self.idle.append(session)
        else:
            self._close(session)
        if self._queue:
            with self._changed:
                self._changed.notify_all()

    def close_idle(self) -> None:
        while session := self._take_idle():
            self._close(session)

    def close(self) -> None:
        """Close the idle connections now, and those in use when they come back."""
        self._is_closed = True
        self.close_idle()

    def _take_idle(self) -> Session | None:
        try:
            return self.idle.pop()
        except IndexError:
            return None

    def _wait_for_one(self, deadline: float, is_extra: bool) -> Session:
        """Take whichever comes first: one that comes back, or a new one. A full server then delays nobody for long."""
        place, began = object(), time.monotonic()
        opening: Future[None] | None = None
        with self._changed:
            try:
                self._queue.append(place)
                while not (session := self._take_idle() if self._queue[0] is place else None):
                    now = time.monotonic()
                    failure = opening.exception() if opening and opening.done() else None
                    if failure and (not self._watched.members or now >= deadline):
                        raise failure
                    if now >= deadline:
                        raise psycopg.OperationalError("no answer in time")
                    if opening and opening.done() and not failure:
                        opening = None  # an earlier caller took it
                    is_stuck = now > max(began, self._moved_at) + _STUCK_SECONDS
                    if not opening and not self.idle and self._may_open(now, is_extra or is_stuck):
                        opening, self._moved_at = self._open(deadline - now), now
                    self._changed.wait(min(deadline - now, _STUCK_SECONDS / 4))
                return session
            finally:
                self._queue.remove(place)
                self._changed.notify_all()

    def _may_open(self, now: float, beyond_size: bool) -> bool:
        if self.lent and now < self._refused_at + _REOPEN_SECONDS:
            return False
        count = self._opening + len(self._watched.members)
        if not self._may_grow:
            return count < self._size
        return beyond_size or count - sum(list(self.lent.values())) < self._size

    def _open(self, timeout: float) -> Future[None]:
        """One that comes late is kept, or short attempts would never get past a first host that is silent."""

        def open_one() -> None:
            session = self._connect(timeout)
            self._watched.add(session)
            self.take_back(session)

        def on_done(done: Future[None]) -> None:
            with self._changed:
                self._opening -= 1
                if done.exception():
                    self._refused_at = time.monotonic()
                self._changed.notify_all()

        opening = in_background("connect", open_one)
        self._opening += 1
        opening.add_done_callback(on_done)
        return opening

    def _watch(self, session: Session, now: float) -> None:
        idle = list(self.idle)
        if session not in idle:
            if session.abort_if_late(now):
                self._watched.take(session)
                self.lent.pop(session, None)
            return
        is_last = session is idle[-1] and all(list(self.lent.values()))
        if now > session.idle_since + (_LAST_IDLE_SECONDS if is_last else _IDLE_SECONDS):
            with suppress(ValueError):  # it has just been lent
                self.idle.remove(session)
                self._close(session)

    def _close(self, session: Session) -> None:
        self._watched.discard(session)
        session.close()
