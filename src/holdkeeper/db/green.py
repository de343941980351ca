"""Keep deadlines working where gevent or eventlet has replaced threads with greenlets.

psycopg lets other greenlets run only if gevent patched the process before psycopg was imported. Otherwise a frozen
server would stop them all, and with them the one that enforces deadlines.
"""

import importlib
import selectors
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import psycopg
from psycopg.abc import PQGen

T = TypeVar("T")


def connect(conninfo: str, **options: Any) -> psycopg.Connection[tuple[Any, ...]]:
    if _is_patched_by_gevent() or _is_patched_by_eventlet():
        return _in_real_thread(lambda: _GreenConnection.connect(conninfo, **options))
    return psycopg.connect(conninfo, **options)


class _GreenConnection(psycopg.Connection[tuple[Any, ...]]):
    def wait(self, gen: PQGen[T], *args: Any, **kwargs: Any) -> T:
        return super().wait(self._when_ready(gen), *args, **kwargs)

    def _when_ready(self, steps: PQGen[T]) -> PQGen[T]:
        """Wait for the socket with the patched selector first, so that psycopg's own wait returns at once."""
        try:
            events = next(steps)
            while True:
                with selectors.DefaultSelector() as selector:
                    selector.register(self.fileno(), events)
                    selector.select()
                events = steps.send((yield events))
        except StopIteration as finished:
            result: T = finished.value
            return result

    def cancel_safe(self, *, timeout: float = 30.0) -> None:
        cancel = super().cancel_safe
        _in_real_thread(lambda: cancel(timeout=timeout))


def _is_patched_by_gevent() -> bool:
    return "gevent.monkey" in sys.modules and sys.modules["gevent.monkey"].is_module_patched("threading")


def _is_patched_by_eventlet() -> bool:
    return "eventlet.patcher" in sys.modules and sys.modules["eventlet.patcher"].is_monkey_patched("thread")


def _in_real_thread(work: Callable[[], T]) -> T:
    """For connecting and cancelling, whose waits psycopg does not pass through `wait`."""

    def attempt() -> T | Exception:
        try:
            return work()
        except Exception as error:  # returned, since both libraries print what a thread raises
            return error

    if _is_patched_by_gevent():
        run = importlib.import_module("gevent").get_hub().threadpool.apply
    else:
        run = importlib.import_module("eventlet.tpool").execute
    outcome: T | Exception = run(attempt)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
