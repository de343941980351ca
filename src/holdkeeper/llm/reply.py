"""Read a provider's reply on its way to the caller. Nothing that a reply holds makes this raise."""

import re
from collections import Counter
from contextlib import suppress
from typing import Any

from holdkeeper.llm.bounds import Json, Kind
from holdkeeper.llm.framing import Framer, data_of, parse
from holdkeeper.llm.text_size import output_bytes
from holdkeeper.llm.usage import OUTPUTS, Counts, counts_of, total

_LAST_EVENTS = ("message_stop", "response.completed", "response.failed", "response.incomplete")
_NULL_USAGE = re.compile(rb', ?"usage": ?null|"usage": ?null, ?')
_MOST_DELAYED_BYTES = 64 << 10


class Reply:
    """What a reply has said so far."""

    def __init__(self, kind: Kind) -> None:
        self._kind = kind
        self._usage: dict[str, Any] = {}
        self._tool_uses: Counts = Counter()
        self.id: object = None
        self.model: str | None = None
        self.tier: dict[str, str] = {}
        self.changes = 0  # goes up when the model, the tier or the counts do
        self.text_bytes = 0
        self.uncounted_bytes = 0  # of the text since the provider last counted its output
        self.has_failed = False
        self.is_over = False

    @property
    def counts(self) -> Counts:
        return counts_of(self._kind, self._usage) + self._tool_uses

    def add_text(self, size: int) -> None:
        self.text_bytes += size
        self.uncounted_bytes += size

    def read(self, event: Json) -> None:
        """Take in one event of a stream, or a whole reply."""
        name, whole = event.get("type"), event.get("response") or event.get("message")
        if not isinstance(whole, dict):
            whole = event
        is_last = name in _LAST_EVENTS
        self.is_over |= is_last
        self.has_failed |= name == "error" or bool(whole.get("error"))
        self.add_text(output_bytes(whole if is_last and not self.text_bytes else event))

        if name == "response.output_item.done":
            self._tool_uses += _paid_uses([event.get("item")])
            self.changes += 1
        elif output := whole.get("output"):
            self._tool_uses |= _paid_uses(output)
            self.changes += 1
        if (model := whole.get("model")) != self.model and isinstance(model, str) and 0 < len(model) <= 255:
            self.model = model
            self.changes += 1
        self._read_tier("service_tier", whole)
        if isinstance(usage := whole.get("usage"), dict):
            self.id = self.id or whole.get("id")
            self._read_usage(usage)

    def _read_usage(self, usage: Json) -> None:
        # Each count is the total so far. A later event may leave one out, or have a 0 in its place.
        self._usage.update({name: value for name, value in usage.items() if value})
        if total(counts_of(self._kind, usage), OUTPUTS):
            self.uncounted_bytes = 0
        self._read_tier("speed", usage)
        self._read_tier("inference_geo", usage)
        self.changes += 1

    def _read_tier(self, field: str, holder: Json) -> None:
        if (value := holder.get(field)) != self.tier.get(field) and isinstance(value, str) and value != "auto":
            self.tier[field] = value
            self.changes += 1


def _paid_uses(items: object) -> Counts:
    uses: Counts = Counter()
    for item in items if isinstance(items, list) else ():
        match item:
            case {"type": "web_search_call", "action": {"type": "open_page" | "find_in_page"}}:
                pass
            case {"type": "web_search_call" | "file_search_call" as name}:
                uses[name.removesuffix("_call")] += 1
    return uses


class Forwarder:
    """Shows a reply's bytes to a `Reply`, and returns those that the caller may have now."""

    def __init__(self, reply: Reply, *, is_stream: bool, hides_usage: bool, choices_before_usage: int | None) -> None:
        self._reply = reply
        self._is_stream = is_stream
        self._hides_usage = hides_usage
        self._unfinished = choices_before_usage
        self._awaits_usage = False
        self._framer = Framer(is_stream)
        self._delayed = bytearray()

    def feed(self, data: bytes) -> bytes:
        for piece in self._framer.feed(data):
            self._take(piece)
        if not self._is_stream:
            return data
        # Many callers hang up at the last finish_reason, so it waits for the usage that comes right after it.
        if self._awaits_usage and not self._reply.is_over and len(self._delayed) < _MOST_DELAYED_BYTES:
            return b""
        return self._release()

    def finish(self) -> bytes:
        """The last bytes, once no more will come."""
        if rest := self._framer.finish():
            self._take(rest)
        return self._release()

    def _release(self) -> bytes:
        released = bytes(self._delayed)
        self._delayed.clear()
        return released

    def _take(self, piece: bytes) -> None:
        data = data_of(piece) if self._is_stream else piece
        event, text_before = parse(data), self._reply.text_bytes
        if isinstance(event, dict):
            with suppress(RecursionError):
                self._reply.read(event)
            self._watch_for_usage(event, has_text=self._reply.text_bytes > text_before)
            if self._hides_usage:
                piece = _without_usage(piece, event)
        elif self._is_stream:
            self._reply.is_over |= data.strip() == b"[DONE]"
        else:  # it was cut short, or is too long to parse
            self._reply.add_text(len(data.strip()))
        if self._is_stream:
            self._delayed += piece

    def _watch_for_usage(self, event: Json, has_text: bool) -> None:
        if has_text:
            self._awaits_usage = False
        if self._unfinished and isinstance(choices := event.get("choices"), list):
            for choice in choices:
                if isinstance(choice, dict) and choice.get("finish_reason"):
                    self._unfinished -= 1
                    self._awaits_usage |= self._unfinished == 0
        if event.get("usage") or self._reply.has_failed:
            self._awaits_usage = False


def _without_usage(piece: bytes, event: Json) -> bytes:
    """Undo `include_usage`, which adds a chunk with no choices, and a null to the others."""
    if "usage" not in event:
        return piece
    if event["usage"] is None:
        found = _NULL_USAGE.search(piece, piece.rfind(b'"usage"') - len(b", "))  # to search it all would be slow
        return piece[: found.start()] + piece[found.end() :] if found else piece
    is_whole_chunk = len(event) > 1 or piece.startswith(b"data:")  # and not the end of one that was too long
    return b"" if is_whole_chunk and not event.get("choices") and not event.get("error") else piece
