"""SIGTERM and SIGINT, as something to look at rather than something that interrupts."""

import signal
from collections.abc import Callable


def catch_stop_signals() -> Callable[[], signal.Signals | None]:
    received: list[signal.Signals] = []
    for stop in (signal.SIGTERM, signal.SIGINT):
        signal.signal(stop, lambda number, frame: received.append(signal.Signals(number)))
    return lambda: received[0] if received else None
