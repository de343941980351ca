"""What a process asked and was told. Each line is one write to the kernel, so it survives a SIGKILL."""

import itertools
import json
import os
import time

CLOCK_OFFSET = "CHAOS_CLOCK_OFFSET_SECONDS"


def true_time():
    """The database's time: the machine's, moved to the night of the run. A process's skew leaves this clock alone."""
    return time.clock_gettime(time.CLOCK_REALTIME) + float(os.environ.get(CLOCK_OFFSET, 0))


class Journal:
    def __init__(self, folder, name):
        self._file = os.open(folder / f"{name}.journal", os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
        self._numbers = itertools.count()

    def ask(self, subject, op, way, arguments):
        """`subject` is what the call is about: a hold's reference, or an amount that no other call has."""
        number = next(self._numbers)
        self._write("ask", number, true_time(), subject, op, way, arguments)
        return number

    def told(self, number, outcome, answer=None):
        self._write("told", number, true_time(), outcome, answer)

    def close(self):
        os.close(self._file)

    def _write(self, *fields):
        line = json.dumps(fields, default=str).encode() + b"\n"
        if os.write(self._file, line) != len(line):
            raise OSError("The journal's disk is full.")
