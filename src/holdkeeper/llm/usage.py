"""A provider's usage, as counts that do not overlap, so that each has one price."""

from collections import Counter
from collections.abc import Mapping

from holdkeeper.llm.bounds import Json, Kind

INPUTS = ("input", "cache_read", "cache_write", "cache_write_1h", "input_audio", "input_image")
OUTPUTS = ("output", "output_reasoning", "output_audio", "output_image")
FEES = ("request", "web_search", "file_search")

Counts = Counter[str]


def counts_of(kind: Kind, usage: Json) -> Counts:
    """Whatever is missing, or is no sensible number, counts as 0."""
    return _anthropic(usage) if kind == "messages" else _openai(usage)


def total(counts: Counts, units: tuple[str, ...]) -> int:
    return sum(counts[unit] for unit in units)


def _openai(usage: Json) -> Counts:
    input_name = "prompt_tokens" if "prompt_tokens" in usage else "input_tokens"
    output_name = "completion_tokens" if "completion_tokens" in usage else "output_tokens"
    inputs, outputs = usage.get(f"{input_name}_details"), usage.get(f"{output_name}_details")

    counts = Counter(
        cache_read=_count(inputs, "cached_tokens") or _count(usage, "cached_tokens"),
        cache_write=_count(inputs, "cache_write_tokens"),
        output_reasoning=_count(outputs, "reasoning_tokens"),
    )
    _add_the_rest(counts, "input", _count(usage, input_name), INPUTS, inputs)
    # Some providers count reasoning in the total alone.
    beyond_input = _count(usage, "total_tokens") - total(counts, INPUTS) if _count(usage, input_name) else 0
    _add_the_rest(counts, "output", max(_count(usage, output_name), beyond_input), OUTPUTS, outputs)
    return counts


def _add_the_rest(counts: Counts, side: str, whole: int, units: tuple[str, ...], details: object) -> None:
    """Count the part of `whole` that is not in `counts` yet: audio, images, and plain tokens."""
    counted = total(counts, units)
    rest = whole - counted if counted <= whole else whole  # a whole that is less than its parts has left them out
    for medium in ("audio", "image"):
        counts[f"{side}_{medium}"] = tokens = min(_count(details, f"{medium}_tokens"), rest)
        rest -= tokens
    counts[side] = rest


def _anthropic(usage: Json) -> Counts:
    for_an_hour = _count(usage.get("cache_creation"), "ephemeral_1h_input_tokens")
    counts = Counter(
        input=_count(usage, "input_tokens"),
        cache_read=_count(usage, "cache_read_input_tokens"),
        cache_write=max(_count(usage, "cache_creation_input_tokens") - for_an_hour, 0),
        cache_write_1h=for_an_hour,
        output=_count(usage, "output_tokens"),
        web_search=_count(usage.get("server_tool_use"), "web_search_requests"),
    )
    iterations = usage.get("iterations")
    for iteration in iterations if isinstance(iterations, list) else ():
        if isinstance(iteration, Mapping) and iteration.get("type") == "compaction":  # the totals leave these out
            counts += _anthropic({**iteration, "iterations": None})
    return counts


def _count(holder: object, name: str) -> int:
    value = holder.get(name) if isinstance(holder, Mapping) else None
    return int(value) if isinstance(value, int | float) and 0 < value < 10**9 else 0
