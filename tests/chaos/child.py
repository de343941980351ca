"""How workers, daemons and HTTP servers begin: with a wrong clock, and tied to the simulator's life."""

import ctypes
import gc
import os
import sys
import threading
import time
from datetime import UTC, datetime


def begin():
    """Call this before importing holdkeeper."""
    _skew_clocks(float(os.environ["CHAOS_SKEW_SECONDS"]))
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent():
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _skew_clocks(seconds):
    real_time_ns = time.time_ns
    time.time_ns = lambda: real_time_ns() + int(seconds * 1e9)
    time.time = lambda: time.time_ns() / 1e9
    # The class is changed in place, since pickle and psycopg would not know a subclass.
    [members] = gc.get_referents(datetime.__dict__)
    members["now"] = classmethod(lambda cls, tz=None: cls.fromtimestamp(time.time(), tz))
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(datetime))
    assert abs(datetime.now(UTC).timestamp() - real_time_ns() / 1e9 - seconds) < abs(seconds) / 2
