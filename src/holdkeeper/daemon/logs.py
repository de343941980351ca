"""Logs: JSON lines, or readable text on a terminal. Libraries' records take the same form."""

import json
import logging
from collections.abc import Callable
from functools import partial
from typing import TextIO

import structlog
from structlog.typing import EventDict, Processor, WrappedLogger

from holdkeeper.values import json_default, printable, without_passwords

log: structlog.stdlib.BoundLogger = structlog.wrap_logger(
    logging.getLogger("holdkeeper"),
    processors=[structlog.stdlib.ProcessorFormatter.wrap_for_formatter],
    wrapper_class=structlog.stdlib.BoundLogger,
)


def _tidy(without_secrets: Callable[[str], str], logger: WrappedLogger, level: str, entry: EventDict) -> EventDict:
    ordered = {name: entry[name] for name in ("ts", "level", "event")} | dict(entry)
    return {name: without_secrets(value) if isinstance(value, str) else value for name, value in ordered.items()}


def _as_text(logger: WrappedLogger, level: str, entry: EventDict) -> str:
    start = f"{entry.pop('ts')[11:19]} {entry.pop('level'):7} {entry.pop('event')}"
    fields = (f"{name}={json.dumps(value, default=json_default, ensure_ascii=False)}" for name, value in entry.items())
    return printable(" ".join([start, *fields]))


def send_logs_to(
    stream: TextIO, handler: logging.Handler | None = None, without_secrets: Callable[[str], str] = without_passwords
) -> None:
    """`handler` writes to `stream`, in place of the usual one, which waits for its reader."""
    render: Processor = _as_text if stream.isatty() else structlog.processors.JSONRenderer(default=json_default)
    handler = handler or logging.StreamHandler(stream)
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=[structlog.stdlib.ExtraAdder()],
            processors=[
                structlog.stdlib.add_log_level,
                structlog.processors.TimeStamper("iso", key="ts"),
                structlog.processors.format_exc_info,
                structlog.stdlib.ProcessorFormatter.remove_processors_meta,
                partial(_tidy, without_secrets),
                render,
            ],
        )
    )
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("holdkeeper").setLevel(logging.INFO)
    logging.captureWarnings(True)
