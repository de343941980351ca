"""Cut a reply's bytes into events, wherever the network split them, and parse those."""

import json
import re

LONGEST_EVENT = 8 << 20
_TAIL = 64 << 10  # enough for the usage at the end of an event that is too long to keep

_BLANK_LINE = re.compile(rb"\n\r?\n|\r\r")
_USAGE = re.compile(rb'"usage"\s*:\s*(?=\{)')


class Framer:
    """Its pieces add up to what it was fed. A reply that is no stream is one event."""

    def __init__(self, is_stream: bool) -> None:
        self._is_stream = is_stream
        self._pending = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        """The events that `data` completes. One that is too long to keep comes in several pieces."""
        pending, start = self._pending, 0
        if self._is_stream and not pending and data.endswith(b"\n\n") and b"\r" not in data:  # as nearly always
            return [event + b"\n\n" for event in data[:-2].split(b"\n\n")]
        searched = max(len(pending) - 2, 0)
        pending += data
        pieces = []
        while self._is_stream and (end := _BLANK_LINE.search(pending, max(start, searched))):
            pieces.append(bytes(pending[start : end.end()]))
            start = end.end()
        if len(pending) - start > LONGEST_EVENT:
            pieces.append(bytes(pending[start:-_TAIL]))
            start = len(pending) - _TAIL
        del pending[:start]
        return pieces

    def finish(self) -> bytes:
        rest, self._pending = bytes(self._pending), bytearray()
        return rest


def data_of(event: bytes) -> bytes:
    """A server-sent event's data. Anything that has none is returned whole, as it may be plain JSON."""
    return b"\n".join([line[5:] for line in event.splitlines() if line.startswith(b"data:")]) or event


def parse(data: bytes) -> object:
    """JSON, or from a piece of it, only its usage. None if there is neither."""
    try:
        return json.loads(data.decode(errors="replace"))
    except (ValueError, RecursionError):
        pass
    if found := _USAGE.match(data, max(data.rfind(b'"usage"'), 0)):
        try:
            usage, _ = json.JSONDecoder().raw_decode(data[found.end() : found.end() + _TAIL].decode(errors="replace"))
        except (ValueError, RecursionError):
            return None
        return {"usage": usage}
    return None
