"""Write the daemon's log from a thread of its own, so that a reader that stalls cannot stop a tick."""

import logging
import os
import threading
from collections import deque
from typing import TextIO

from holdkeeper.db.threads import start_thread

_MOST_QUEUED_BYTES = 1 << 20


class LogQueue(logging.Handler):
    """When the queue is full its oldest lines are dropped, and a line that counts them takes their place."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self._stream = stream
        self._changed = threading.Condition()
        self._lines: deque[bytes] = deque()
        self._queued_bytes = 0
        self._is_writing = False
        self._reported_lost_lines = 0
        self.lost_lines = 0
        start_thread("log", self._keep_writing)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = self._line(record)
        except Exception:  # as in every handler, a record that cannot be formatted must not fail its caller
            self.handleError(record)
            return
        with self._changed:
            while self._lines and self._queued_bytes + len(line) > _MOST_QUEUED_BYTES:
                self._take_oldest()
                self.lost_lines += 1
            self._lines.append(line)
            self._queued_bytes += len(line)
            self._changed.notify_all()

    def wait_until_written(self, timeout: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._lines and not self._is_writing, timeout)

    def _keep_writing(self) -> None:
        while True:
            with self._changed:
                self._is_writing = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._lines)
                self._is_writing = True
                line, lost_lines = self._take_oldest(), self.lost_lines
            try:
                self._report_loss(lost_lines)
                self._write(line)
            except OSError:  # the reader has gone, or the disk is full
                with self._changed:
                    self.lost_lines += 1

    def _report_loss(self, lost_lines: int) -> None:
        if count := lost_lines - self._reported_lost_lines:
            notice = {"msg": "log_lines_lost", "levelname": "WARNING", "lines": count}
            self._write(self._line(logging.makeLogRecord(notice)))
            self._reported_lost_lines = lost_lines

    def _line(self, record: logging.LogRecord) -> bytes:
        return f"{self.format(record)}\n".encode()

    def _take_oldest(self) -> bytes:
        line = self._lines.popleft()
        self._queued_bytes -= len(line)
        return line

    def _write(self, line: bytes) -> None:
        # Not through the stream itself: a thread that is stuck in it keeps a lock that Python needs in order to exit.
        while line:
            line = line[os.write(self._stream.fileno(), line) :]
