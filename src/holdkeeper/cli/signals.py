"""SIGTERM and SIGINT, for commands that must exit cleanly whenever one comes."""

import signal
from collections.abc import Callable

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def defer_stop_signals() -> None:
    """Have the system keep them until one of the functions below is called."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)


def deliver_stop_signals() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)


def catch_stop_signals() -> Callable[[], signal.Signals | None]:
    """Record them instead of being interrupted. The function that is returned gives the first, if any has come."""
    received: list[signal.Signals] = []
    for stop in _STOP_SIGNALS:
        signal.signal(stop, lambda number, frame: received.append(signal.Signals(number)))
    deliver_stop_signals()
    return lambda: received[0] if received else None
