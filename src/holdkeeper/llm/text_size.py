"""How much a model has written, for when the provider has not said. There is no I/O here."""

import json

_TYPICAL_BYTES_PER_TOKEN = 4

# The fields that hold what a model writes, or that lead to it, in any of the APIs.
_OUTPUT_FIELDS = frozenset(
    {
        *("choices", "delta", "message", "output", "content", "content_block", "text", "refusal", "audio"),
        *("transcript", "reasoning", "reasoning_content", "thinking", "summary"),
        *("tool_calls", "function", "function_call", "custom", "name", "arguments", "input", "partial_json"),
    }
)


def tokens_in(text_bytes: int) -> int:
    """An estimate. Add up a stream's bytes first, since this rounds up."""
    return -(-text_bytes // _TYPICAL_BYTES_PER_TOKEN)


def output_bytes(chunk: object) -> int:
    """The UTF-8 size of the new text, thinking and tool calls in a parsed chunk or a whole reply, of any shape."""
    if not isinstance(chunk, dict):
        return 0
    event = str(chunk.get("type"))
    if event.startswith("response."):  # its other events repeat what the deltas have brought
        return _size(chunk.get("delta")) if event.endswith(".delta") and event != "response.audio.delta" else 0
    if chunk.get("object") == "response":  # its other fields repeat the request
        return _size(chunk.get("output"))
    return 0 if event == "error" else _size(chunk)


def _size(value: object) -> int:
    if isinstance(value, str):
        return len(value.encode(errors="surrogatepass"))
    size = 0
    if isinstance(value, list):
        for item in value:
            size += _size(item)
    elif isinstance(value, dict):
        for name in _OUTPUT_FIELDS.intersection(value):
            item = value[name]
            is_tool_input = name == "input" and item and not isinstance(item, str)
            size += _size(json.dumps(item, ensure_ascii=False, default=str) if is_tool_input else item)
    return size
