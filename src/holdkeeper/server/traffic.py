"""The requests' log and metrics.

Requests that are alike share one line each second. A line for each would cost more than the ledger's call, and would
let a flood fill the disk.
"""

import ast
import logging
from collections import defaultdict
from collections.abc import Callable
from typing import TypeAlias

from holdkeeper.daemon.instruments import Instruments
from holdkeeper.daemon.logs import log

HUNG_UP = 499  # the status that logs customarily give a request whose client left

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
FREE_TEXT = ("note", "reason", "metadata")

_Kind: TypeAlias = tuple[str, int, str, str | None, str | None]


class Traffic:
    def __init__(self, lost_log_lines: Callable[[], int]) -> None:
        self._durations: defaultdict[_Kind, list[float]] = defaultdict(list)
        self._instruments = Instruments()
        self._add_requests = self._instruments.counter(
            "holdkeeper_http_requests_total", "Requests to the HTTP API.", ["operation", "status"]
        )
        self._record_durations = self._instruments.labelled_histogram(
            "holdkeeper_http_request_duration_seconds", "How long requests take.", _BUCKETS, ["operation"]
        )
        self._instruments.observed_counter(
            "holdkeeper_log_lines_lost_total", "Log lines that stdout did not take.", lost_log_lines
        )

    def count(self, operation: str, status: int, code: str, key: str | None, cause: str | None, seconds: float) -> None:
        """`key` is the key's name."""
        self._durations[operation, status, code, key, cause].append(seconds)

    def report(self) -> None:
        """Log and record the requests since the last time."""
        counted, self._durations = self._durations, defaultdict(list)
        for (operation, status, code, key, cause), durations in counted.items():
            self._add_requests(len(durations), operation, str(status))
            self._record_durations(durations, operation)
            if (operation, status) != ("health", 200):
                about = {"operation": operation, "status": status, "code": code, "key": key}
                figures = {"count": len(durations), "slowest_ms": round(max(durations) * 1000, 1)}
                level = logging.WARNING if status >= 500 or cause else logging.INFO
                log.log(level, "requests", **about, **figures, **({"error": cause} if cause else {}))

    def close(self) -> None:
        self._instruments.close()


def leave_out_free_text(record: logging.LogRecord) -> bool:
    """A filter for the ledger's lines about unsent costs. The call that each quotes still records its cost."""
    if isinstance(record.args, tuple):
        record.args = tuple(map(_without_free_text, record.args))
    return True


def _without_free_text(logged: object) -> object:
    if not isinstance(logged, str) or not logged.startswith("ledger."):
        return logged
    call = ast.parse(logged, mode="eval").body
    assert isinstance(call, ast.Call)
    call.keywords = [argument for argument in call.keywords if argument.arg not in FREE_TEXT]
    return ast.unparse(call)
