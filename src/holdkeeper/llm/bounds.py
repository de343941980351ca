"""The most that a request can use, worked out before it is sent. There is no I/O here."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from reprlib import repr as brief
from typing import Any, Literal

from holdkeeper.errors import InvalidInput
from holdkeeper.llm.text_size import tokens_in

Kind = Literal["chat", "responses", "embeddings", "messages"]
Json = Mapping[str, Any]

# Room for what a provider adds to a prompt: its own preamble, and the definition of each of its own tools.
_PREAMBLE_TOKENS = 1_000
_BUILT_IN_TOOL_TOKENS = 10_000
# Providers scale images down. The dearest that we know of is gpt-4o-mini's largest, at 48,169 tokens.
_MOST_IMAGE_TOKENS = 50_000
_TYPICAL_IMAGE_TOKENS = 1_000

_PROMPT_FIELDS = (
    *("messages", "input", "system", "instructions", "prompt", "prediction", "documents", "cache_control"),
    *("tools", "functions", "tool_choice", "response_format", "text", "output_config", "output_format", "compaction"),
)
_OUTPUT_LIMITS = {
    "chat": ("max_completion_tokens", "max_tokens"),
    "responses": ("max_output_tokens",),
    "messages": ("max_tokens",),
}
_STORED_INPUT_FIELDS = ("previous_response_id", "conversation", "prompt", "thread")

_IMAGE_PARTS = ("image", "image_url", "input_image", "computer_screenshot")
_FILE_PARTS = ("file", "input_file", "document", "container_upload", "input_audio", "audio_url")
_VIDEO_PARTS = ("video", "video_url", "input_video")

# Tools, by their type without its date. The caller runs the first two kinds, so they cost only their definitions.
_OWN_TOOLS = ("function", "custom", "namespace")
_CLIENT_TOOLS = re.compile(r"apply_patch|bash|browser.*|clock|computer.*|local_shell|memory|text_editor|wait")
_SERVER_TOOLS = re.compile(r"file_search|mcp|tool_search.*|web_fetch|web_search.*")


class Unbounded(InvalidInput):
    """Nothing limits what the request could cost. The message has the cure."""


@dataclass(frozen=True)
class Bounds:
    text_tokens: int  # at most, for the text that is in the request
    typical_tokens: int  # a guess at the whole input, for when the provider never says
    output_limit: int | None = None  # for each choice; None if the request states none
    choices: int = 1
    images: int = 0
    earlier_tokens: int = 0  # at most, for the text of earlier turns that the provider has stored
    unseen_input: str | None = None  # names some input whose size the request does not show
    rounds: int = 1  # how often the model may run, which is once more for each use of a tool on the server
    web_searches: int = 0
    file_searches: int = 0
    asks_to_cache: bool = False
    hears: bool = False  # the input has audio
    speaks: bool = False

    def input_tokens(self, context_window: int | None) -> int:
        """The most input, over all rounds, on a model with this context window."""
        if self.unseen_input is None:
            other_tokens = self.images * _MOST_IMAGE_TOKENS + self.earlier_tokens
            return self.text_tokens + min(other_tokens, context_window or other_tokens)
        if context_window is None:
            raise Unbounded(
                f"The request does not show the size of {self.unseen_input}, and the model's context window is not"
                " known. Give it with the model's price."
            )
        return self.rounds * max(context_window, self.text_tokens)

    def output_tokens(self, longest_output: int | None) -> int:
        """The most output, over all choices and rounds, on a model that writes at most `longest_output`."""
        limit = longest_output if self.output_limit is None else self.output_limit
        if limit is None:
            raise Unbounded("The model's longest answer is not known. Set max_tokens, or this API's name for it.")
        return self.rounds * self.choices * limit


def bounds_of(kind: Kind, request: Json) -> Bounds:
    """Raises `Unbounded`, or `InvalidInput` for a limit that is no number."""
    prompt = _json({name: request[name] for name in _PROMPT_FIELDS if request.get(name)})
    if kind == "embeddings":
        return Bounds(len(prompt), _typical_embedded_tokens(request.get("input")), output_limit=0)

    _refuse_unmeterable(request)
    parts = list(_parts([request.get("messages"), request.get("input")]))
    images = [part for part in parts if part.get("type") in _IMAGE_PARTS]
    files = [part for part in parts if _is_file(part)]
    # No token is shorter than a byte. The JSON's punctuation covers the tokens that separate messages.
    text_bytes = max(len(prompt) - sum(len(_json(part)) for part in images + files), 0)
    tools = [tool for tool in _tools(request, parts) if _type_of(tool) not in _OWN_TOOLS]
    bounds = Bounds(
        text_tokens=text_bytes + _PREAMBLE_TOKENS + len(tools) * _BUILT_IN_TOOL_TOKENS,
        typical_tokens=tokens_in(text_bytes) + len(images) * _TYPICAL_IMAGE_TOKENS,
        output_limit=_output_limit(kind, request),
        choices=_limit(request, "n") or 1,
        images=len(images),
        unseen_input="a file or a recording" if files else _stored_input(request, parts),
        asks_to_cache=b'"cache_control"' in prompt,
        hears=any(part.get("type") == "input_audio" or part.get("audio") for part in parts),
        speaks=bool(request.get("audio")),
    )
    return _with_server_work(bounds, kind, request, [tool for tool in tools if not _runs_on_client(tool)])


def _refuse_unmeterable(request: Json) -> None:
    if request.get("background"):
        raise Unbounded("A background response runs on after its request, unmetered. Leave out `background`.")
    for name in ("fallbacks", "models"):
        if request.get(name):
            raise Unbounded(f"With `{name}`, a model of any price could answer. Fall back in your own code instead.")
    if request.get("mcp_servers"):
        raise Unbounded("Nothing limits the provider's calls to `mcp_servers`. Call them from your own code instead.")
    if isinstance(request.get("prompt"), Mapping) and request.get("tools") is None:
        raise Unbounded("A stored prompt can bring tools that cost money. State `tools` in the request, even as [].")


def _with_server_work(bounds: Bounds, kind: Kind, request: Json, server_tools: list[Json]) -> Bounds:
    """Add what the provider may do between rounds: use its own tools, and compact the conversation."""
    uses = [(_type_of(tool), _most_uses(kind, request, tool)) for tool in server_tools]
    counts = [count for _, count in uses]
    tool_rounds = sum(counts) if kind == "messages" else max(counts, default=0)  # max_tool_calls is for all tools
    compacts = b'"compact' in _json(request.get("context_management"))
    rounds = (1 + tool_rounds) * (2 if compacts else 1)
    searches_itself = request.get("web_search_options") is not None or "-search-" in str(request.get("model"))
    return replace(
        bounds,
        rounds=rounds,
        unseen_input="what the provider adds between rounds" if rounds > 1 else bounds.unseen_input,
        web_searches=sum(count for name, count in uses if name.startswith("web_search")) + searches_itself,
        file_searches=sum(count for name, count in uses if name == "file_search"),
    )


def _most_uses(kind: Kind, request: Json, tool: Json) -> int:
    name = _type_of(tool)
    if not _SERVER_TOOLS.fullmatch(name) or kind == "chat" or (kind == "messages" and not name.startswith("web_")):
        raise Unbounded(
            f"The provider runs the tool {brief(name)} at a cost that has no known limit. Leave it out, or make this"
            " call unmetered, inside a hold of your own."
        )
    uses = _limit(tool, "max_uses") if kind == "messages" else _limit(request, "max_tool_calls")
    if uses is None:
        cure = "`max_uses` on the tool" if kind == "messages" else "`max_tool_calls`"
        raise Unbounded(f"Nothing limits how often the provider runs the tool {brief(name)}. Set {cure}.")
    return uses


def _tools(request: Json, parts: list[Json]) -> Iterator[Json]:
    """The request's tools, and those that its messages add."""
    added = [part.get("tools") for part in parts if part.get("type") == "additional_tools"]
    inline = [part.get("tool") for part in parts if part.get("type") == "tool_addition"]
    return _parts([request.get("tools"), added, [tool.get("definition") for tool in _parts(inline)]])


def _type_of(tool: Json) -> str:
    return re.sub(r"(_\d+)+$", "", str(tool.get("type") or "custom"))


def _runs_on_client(tool: Json) -> bool:
    match tool:
        case {"execution": "client"} | {"type": "shell", "environment": {"type": "local"} | None}:
            return True
        case {"type": "shell"}:
            return "environment" not in tool
    return bool(_CLIENT_TOOLS.fullmatch(_type_of(tool)))


def _parts(value: object) -> Iterator[Json]:
    """Each message, and each piece of content inside one."""
    if isinstance(value, list):
        for item in value:
            yield from _parts(item)
    elif isinstance(value, Mapping):
        yield value
        yield from _parts([value.get("content"), value.get("output"), value.get("source")])


def _is_file(part: Json) -> bool:
    match part:
        case {"type": "document", "source": {"type": "text" | "content"}}:
            return False
        case {"type": "file", "file_id": _}:  # the source of an image or a document, which is counted itself
            return False
    return part.get("type") in _FILE_PARTS + _VIDEO_PARTS


def _stored_input(request: Json, parts: list[Json]) -> str | None:
    for name in _STORED_INPUT_FIELDS:
        if request.get(name) and request[name] != {"type": "create"}:  # a new thread is empty
            return f"the input behind `{name}`"
    return "an item that the provider has stored" if any(map(_is_stored, parts)) else None


def _is_stored(part: Json) -> bool:
    if part.get("type") == "reasoning":
        return not part.get("encrypted_content")
    return bool(part.get("audio")) or ("id" in part and part.keys() <= {"id", "type"})


def _output_limit(kind: Kind, request: Json) -> int | None:
    """Only this API's own fields count, since a provider may ignore another's. Some take 0 for no limit."""
    limits = [limit for name in _OUTPUT_LIMITS[kind] if (limit := _limit(request, name))]
    predicted = len(_json(request["prediction"])) if request.get("prediction") else 0  # billed even if it is rejected
    return max(limits) + predicted if limits else None


def _typical_embedded_tokens(value: object) -> int:
    if isinstance(value, list):
        return sum(map(_typical_embedded_tokens, value))
    return 1 if isinstance(value, int) else tokens_in(len(_json(value)))


def _limit(holder: Json, name: str) -> int | None:
    value = holder.get(name)
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 10**9 or value % 1:
        raise InvalidInput(f"`{name}` must be a whole number from 0 to 999,999,999, not {brief(value)}.")
    return int(value)


def _json(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str).encode(errors="surrogatepass")
