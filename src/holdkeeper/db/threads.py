"""Background threads that never keep a process from exiting."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

T = TypeVar("T")

_log = logging.getLogger("holdkeeper")


def start_thread(name: str, work: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=work, name=f"holdkeeper-{name}", daemon=True)
    thread.start()
    return thread


def in_background(name: str, work: Callable[[], T]) -> Future[T]:
    """Run `work` in its own thread, so that the caller can stop waiting for it."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    start_thread(name, run)
    return future


class PolledSet(Generic[T]):
    """A set whose members are each visited every `seconds`, by a thread that runs only while there are some.

    Once `discard` has returned, that member is visited no more.
    """

    def __init__(self, name: str, seconds: float, visit: Callable[[T, float], None]) -> None:
        self._name = name
        self._seconds = seconds
        self._visit = visit
        self._lock = threading.RLock()
        self._is_running = False
        self.members: set[T] = set()

    def add(self, member: T) -> None:
        with self._lock:
            if not self._is_running:
                start_thread(self._name, self._run)
                self._is_running = True
            self.members.add(member)

    def discard(self, member: T) -> bool:
        """True for the one caller that removed it."""
        with self._lock:
            was_member = member in self.members
            self.members.discard(member)
            return was_member

    def _run(self) -> None:
        while True:
            time.sleep(self._seconds)
            with self._lock:
                if not self.members:
                    self._is_running = False
                    return
                now = time.monotonic()
                for member in list(self.members):
                    try:
                        self._visit(member, now)
                    except Exception:  # the other members depend on this thread
                        _log.exception("The %s thread met an error, and carries on.", self._name)
