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


class OnDemandThread:
    """Runs `step` once, and again while `has_work()`, on one thread at a time.

    Waking it takes no lock. A signal's handler may interrupt its caller anywhere, and then wait for this thread.
    """

    def __init__(self, name: str, has_work: Callable[[], object], step: Callable[[], None]) -> None:
        self._name = name
        self._has_work = has_work
        self._step = step
        self._running = threading.Lock()

    def wake(self) -> None:
        """Call this after adding the work."""
        if not self._running.locked():
            start_thread(self._name, self._run)

    def _run(self) -> None:
        while self._running.acquire(blocking=False):
            try:
                self._step()
                while self._has_work():
                    self._step()
            finally:
                self._running.release()
            if not self._has_work():  # some may have come just before the release
                return


class PolledSet(Generic[T]):
    """A set whose members are each visited every `seconds`, by a thread that runs only while there are some."""

    def __init__(self, name: str, seconds: float, visit: Callable[[T, float], None]) -> None:
        self._name = name
        self._seconds = seconds
        self._visit = visit
        self._visiting = threading.RLock()
        self.members: set[T] = set()
        self._thread = OnDemandThread(name, self.members.__len__, self._visit_all)

    def add(self, member: T) -> None:
        self.members.add(member)
        self._thread.wake()

    def take(self, member: T) -> bool:
        """Remove it without waiting, so one more visit may come. True for the one caller that removed it."""
        try:
            self.members.remove(member)
        except KeyError:
            return False
        return True

    def discard(self, member: T) -> None:
        """Once this has returned, that member is visited no more."""
        with self._visiting:
            self.members.discard(member)

    def _visit_all(self) -> None:
        time.sleep(self._seconds)
        with self._visiting:
            now = time.monotonic()
            for member in list(self.members):
                try:
                    self._visit(member, now)
                except Exception:  # the other members depend on this thread
                    _log.exception("The %s thread met an error, and carries on.", self._name)
