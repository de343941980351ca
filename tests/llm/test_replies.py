"""Reading replies of every shape, with no network."""

import json
import random
import tracemalloc
from collections import Counter
from itertools import pairwise

import pytest
from support import provider_formats
from support.provider import Reply as Scripted
from support.provider import frame
from support.sdks import REQUESTS, one_worker

from holdkeeper.llm import framing
from holdkeeper.llm.conversations import Conversations
from holdkeeper.llm.reply import Forwarder, Reply
from holdkeeper.llm.text_size import output_bytes
from holdkeeper.llm.usage import counts_of

USAGE = {"prompt_tokens": 10, "completion_tokens": 5}
COUNTS = Counter(input=10, output=5)


def events_of(kind, asks_for_usage=True):
    request = REQUESTS[kind] | {"stream_options": {"include_usage": asks_for_usage}}
    return [event for part in provider_formats.STREAMED[kind](request, Scripted(["Hé", "語"])) for event in part]


def forwarder_for(kind, *, is_stream=True, hides_usage=False, choices=1):
    reply = Reply(kind)
    waits_for = choices if kind == "chat" else None
    return reply, Forwarder(reply, is_stream=is_stream, hides_usage=hides_usage, choices_before_usage=waits_for)


def passed(forwarder, pieces):
    return b"".join([*map(forwarder.feed, pieces), forwarder.finish()])


def cut(data, size):
    return [data[start:end] for start, end in pairwise([*range(0, len(data), size), len(data)])]


@pytest.mark.parametrize("kind", provider_formats.STREAMED)
@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
def test_a_stream_reads_the_same_wherever_it_is_split(kind, newline):
    def encoded(events):
        return b"".join([b": a comment\n\n", *map(frame, events)]).replace(b"\n", newline)

    for size in (1, 2, 3, 7, 100, 10**6):
        reply, forwarder = forwarder_for(kind, hides_usage=kind == "chat")
        assert passed(forwarder, cut(encoded(events_of(kind)), size)) == encoded(events_of(kind, asks_for_usage=False))
        assert (reply.counts, reply.text_bytes, reply.uncounted_bytes, reply.is_over) == (COUNTS, 6, 0, True)


def test_data_may_span_lines_and_the_last_event_may_lack_its_blank_line():
    stream = b'data: {"choices": [],\ndata: "usage": %s}' % json.dumps(USAGE).encode()
    reply, forwarder = forwarder_for("chat")
    assert (passed(forwarder, [stream]), reply.counts) == (stream, COUNTS)


def test_a_whole_answer_to_a_request_for_a_stream_is_read_and_not_hidden():
    body = json.dumps(provider_formats.chat(REQUESTS["chat"], Scripted())).encode()
    reply, forwarder = forwarder_for("chat", hides_usage=True)
    assert (passed(forwarder, cut(body, 50)), reply.counts) == (body, COUNTS)


def test_only_the_last_finish_waits_and_only_until_the_usage_or_the_end():
    finish, usage = frame({"choices": [{"finish_reason": "stop"}]}), frame({"choices": [], "usage": USAGE})
    for ending in (usage, frame("[DONE]"), frame({"error": "Oops"}), b":" * 70_000 + b"\n\n"):
        _, forwarder = forwarder_for("chat", choices=2)
        assert list(map(forwarder.feed, [finish, finish, ending])) == [finish, b"", finish + ending]


def mangled(value, choose):
    if choose([True] + [False] * 7):
        return choose([None, True, -1, 1e400, 10**40, "", "\ud800", [], [None], {}, {"type": {}}, [[{"type": []}]]])
    if isinstance(value, dict):
        return {name: mangled(item, choose) for name, item in value.items()}
    return [mangled(item, choose) for item in value] if isinstance(value, list) else value


@one_worker
@pytest.mark.parametrize("kind", provider_formats.STREAMED)
def test_no_shape_of_chunk_breaks_a_stream_or_its_pricing(kind):
    import httpx2

    from holdkeeper.llm.call import plan_call
    from holdkeeper.llm.prices import PriceList

    choose, prices = random.Random(1).choice, PriceList(None)
    fields = {"stream": True, "stream_options": {"include_usage": True}}
    request = httpx2.Request("POST", "http://127.0.0.1/", json=REQUESTS[kind] | fields)
    odd = [b"data: \xff\x00\n\n", b'data: {"usage": {\n\n', b"data: %s\n\n" % (b"[" * 5000), b"\n\n\n"]
    odd.append(b"data: %s1%s\n\n" % (b'{"content":' * 900, b"}" * 900))
    for _ in range(150):
        call = plan_call(kind, request, prices, Conversations())
        forwarder = call.forwarder_for(httpx2.Response(200))
        sent = [choose(odd), *(frame(json.dumps(mangled(event, choose))) for event in events_of(kind))]
        assert passed(forwarder, sent) == b"".join(sent)
        assert 0 <= call.cost() < 1


@pytest.mark.parametrize("is_stream", [True, False])
def test_memory_is_bounded_and_the_usage_after_an_event_that_is_too_long_still_counts(is_stream, monkeypatch):
    monkeypatch.setattr(framing, "LONGEST_EVENT", 200_000)
    head, tail = b"data: " * is_stream + b'{"choices": ["', b'"], "usage": %s}\n\n' % json.dumps(USAGE).encode()
    pieces = [head, *[b"x" * 20_000] * 200, tail]
    reply, forwarder = forwarder_for("chat", is_stream=is_stream, hides_usage=is_stream)
    tracemalloc.start()
    try:
        size = sum(len(forwarder.feed(piece)) for piece in pieces) + len(forwarder.finish())
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (size, reply.counts, reply.uncounted_bytes) == (sum(map(len, pieces)), COUNTS, 0)
    assert peak < size / 2


@pytest.mark.parametrize(
    ("chunk", "size"),
    [
        ({"choices": [{"delta": {"role": "assistant", "content": "é"}}, {"delta": {"refusal": "no"}}]}, 4),
        ({"choices": [{"delta": {"tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]}}]}, 3),
        ({"choices": [{"delta": {"reasoning_content": "hm", "audio": {"data": "AAAA", "transcript": "a"}}}]}, 3),
        ({"type": "response.function_call_arguments.delta", "delta": "{}"}, 2),
        ({"type": "response.reasoning_summary_text.delta", "delta": "hm"}, 2),
        ({"type": "response.output_text.done", "text": "again"}, 0),
        ({"type": "response.audio.delta", "delta": "AAAA"}, 0),
        ({"type": "content_block_delta", "delta": {"type": "thinking_delta", "thinking": "hm"}}, 2),
        ({"type": "content_block_delta", "delta": {"type": "input_json_delta", "partial_json": "{"}}, 1),
        ({"type": "content_block_delta", "delta": {"type": "signature_delta", "signature": "AAAA"}}, 0),
        ({"type": "message", "content": [{"type": "tool_use", "name": "f", "input": {"a": 1}}]}, 9),
        ({"type": "error", "message": "Overloaded"}, 0),
    ],
)
def test_text_thinking_and_tool_calls_are_output(chunk, size):
    assert output_bytes(chunk) == size


@pytest.mark.parametrize(
    ("kind", "usage", "counts"),
    [
        ("chat", USAGE | {"total_tokens": 40}, {"input": 10, "output": 30}),
        (
            "chat",
            USAGE | {"completion_tokens_details": {"reasoning_tokens": 25}, "total_tokens": 40},
            {"input": 10, "output": 5, "output_reasoning": 25},
        ),
        (
            "chat",
            USAGE | {"prompt_tokens_details": {"audio_tokens": 6}, "completion_tokens_details": {"audio_tokens": 4}},
            {"input": 4, "input_audio": 6, "output": 1, "output_audio": 4},
        ),
        ("chat", {"prompt_tokens": -1, "completion_tokens": "5"}, {}),
        (
            "messages",
            {"cache_creation_input_tokens": 9, "cache_creation": {"ephemeral_1h_input_tokens": 7}},
            {"cache_write": 2, "cache_write_1h": 7},
        ),
        (
            "messages",
            {"input_tokens": 1, "iterations": [{"type": t, "input_tokens": 20} for t in ("compaction", "message")]},
            {"input": 21},
        ),
    ],
)
def test_usage_becomes_counts_that_do_not_overlap(kind, usage, counts):
    assert +counts_of(kind, usage) == counts


@one_worker
@pytest.mark.parametrize("input_tokens", [1000, 272_000, 272_001])
def test_costs_agree_with_genai_prices_for_every_model_of_both_providers(input_tokens):
    import genai_prices
    from genai_prices.data_snapshot import get_snapshot

    from holdkeeper.llm.prices import _listed_price

    theirs = genai_prices.Usage(
        input_tokens=input_tokens,
        cache_read_tokens=300,
        cache_write_tokens=200,
        cache_write_1h_tokens=50,
        output_tokens=70,
        output_reasoning_tokens=30,
        web_searches=2,
    )
    ours = Counter(input=input_tokens - 500, cache_read=300, cache_write=150, cache_write_1h=50, web_search=2)
    ours.update(output=40, output_reasoning=30)
    models = [(p, model) for p in get_snapshot().providers if p.id in ("openai", "anthropic") for model in p.models]
    assert len(models) > 100
    for provider, model in models:
        for tier in ({}, {"service_tier": "priority"}, {"speed": "fast"}):
            expected = model.calc_price(theirs, provider, price_context=tier).total_price
            assert _listed_price(model, tier).cost(ours) == expected, model.id


@one_worker
def test_the_base_url_chooses_the_providers_price_and_whether_to_ask_for_usage():
    import httpx2

    from holdkeeper.llm.call import plan_call
    from holdkeeper.llm.prices import PriceList, Unpriced

    def planned(host, model, **headers):
        """Nothing is sent."""
        body = {"model": model, "stream": True, "max_tokens": 1}
        return plan_call(
            "chat",
            httpx2.Request("POST", f"https://{host}/", json=body, headers=headers),
            PriceList(None),
            Conversations(),
        )

    assert planned("api.groq.com", "llama-3.3-70b-versatile").hides_usage
    with pytest.raises(Unpriced):
        planned("api.groq.com", "gpt-4o")
    assert not planned("api.mistral.ai", "mistral-large-latest").hides_usage
    assert not planned("127.0.0.1", "gpt-4o", authorization="AWS4-HMAC-SHA256 Signature=0").hides_usage


@one_worker
def test_a_name_that_only_begins_like_a_listed_models_has_no_price():
    from holdkeeper.llm.prices import PriceList

    def has_price(model):
        return PriceList(None).price("http://127.0.0.1/", model, {}) is not None

    versions = ["claude-haiku-4-5-20251001", "claude-sonnet-4-20250514", "claude-opus-4-5@20251101", "GPT-4o"]
    versions += ["claude-3-5-haiku-latest", "gpt-4o-mini-audio-preview-2024-12-17", "gpt-5.2-20251211"]
    versions += ["ft:gpt-4o-mini-2024-07-18:acme::x1", "gpt-4o-mini-2024-07-18.ft-0e20", "gemini-2.5-pro"]
    assert [model for model in versions if not has_price(model)] == []
    lookalikes = ["gpt-5-nano-pro", "claude-opus-4-6-fast", "claude-opus-4-10", "claude-haiku-4-5-max-20270101"]
    assert list(filter(has_price, lookalikes)) == []
