"""The mock provider's replies, held against the SDKs' types, which the providers generate from their specifications."""

import json

import anthropic
import httpx2
import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from support.provider import Provider, Reply, Usage

USAGE = Usage(input=100, output=20, cached=30, cache_write=10, reasoning=4)
MESSAGES = [{"role": "user", "content": "Hi"}]
WITH_USAGE = {"stream_options": {"include_usage": True}}


@pytest.fixture
def provider():
    with Provider() as provider:
        provider.default = Reply(usage=USAGE)
        yield provider


@pytest.fixture
def http(provider):
    with httpx2.Client(base_url=provider.openai_url, trust_env=False, timeout=60) as client:
        yield client


def validated(type, texts):
    """No field is missing, unknown or of another type."""
    adapter = TypeAdapter(type)
    return [adapter.validate_json(text, strict=True, extra="forbid") for text in texts]


def events(lines):
    return (line.removeprefix("data: ") for line in lines if line.startswith("data: {"))


@pytest.mark.parametrize(
    ("route", "type"),
    [
        ("chat/completions", ChatCompletion),
        ("responses", Response),
        ("embeddings", openai.types.CreateEmbeddingResponse),
        ("messages", anthropic.types.Message),
    ],
)
def test_a_whole_answer_has_the_published_format(http, route, type):
    [answer] = validated(type, [http.post(route, json={"model": "m", "input": "Hi"}).text])
    assert answer.model == "m"


@pytest.mark.parametrize(
    ("route", "type", "count"),
    [
        ("chat/completions", ChatCompletionChunk, 6),
        ("responses", ResponseStreamEvent, 11),
        ("messages", anthropic.types.RawMessageStreamEvent, 8),
    ],
)
def test_each_event_of_a_stream_has_the_published_format(http, route, type, count):
    stream = http.post(route, json={"model": "m", "stream": True} | WITH_USAGE)
    assert len(validated(type, events(stream.iter_lines()))) == count


def test_errors_have_the_published_formats(provider, http):
    provider.default = Reply(status=500)
    assert validated(openai.types.ErrorObject, [json.dumps(http.post("responses", json={}).json()["error"])])
    assert validated(anthropic.types.ErrorResponse, [http.post("messages", json={}).text])


def test_the_sdks_put_each_stream_together(provider, http):
    gpt = openai.OpenAI(base_url=provider.openai_url, api_key="x", http_client=http)
    with gpt.chat.completions.stream(model="m", messages=MESSAGES, **WITH_USAGE) as stream:
        completion = stream.get_final_completion()
    assert (completion.choices[0].message.content, completion.usage.total_tokens) == ("Hello, world.", 120)
    with gpt.responses.stream(model="m", input="Hi") as stream:
        response = stream.get_final_response()
    assert (response.output_text, response.usage.input_tokens_details.cached_tokens) == ("Hello, world.", 30)
    assert [item.embedding for item in gpt.embeddings.create(model="m", input=["a", "b"]).data] == [[0.25, -0.5, 1]] * 2

    claude = anthropic.Anthropic(base_url=provider.url, api_key="x", http_client=http)
    with claude.messages.stream(model="m", messages=MESSAGES, max_tokens=50) as stream:
        message = stream.get_final_message()
    assert (message.content[0].text, message.usage.input_tokens, message.usage.output_tokens) == (
        "Hello, world.",
        60,
        20,
    )
    assert [request.kind for request in provider.requests] == ["chat", "responses", "embeddings", "messages"]


def test_a_chat_stream_has_usage_only_when_asked(http):
    assert "usage" not in http.post("chat/completions", json={"model": "m", "stream": True}).text


def test_a_stream_waits_and_drops_where_it_is_told_to(provider, http):
    reply = provider.script(Reply(frames=[{"n": 1}, b'data: {"n": 2}\n\n', {"n": 3}], wait_at=1, drop_at=2))
    with http.stream("POST", "chat/completions", json={}) as stream:
        received = events(stream.iter_lines())
        assert next(received) == '{"n": 1}'
        provider.wait_until_waiting()
        reply.go_on()
        assert next(received) == '{"n": 2}'
        with pytest.raises(httpx2.RemoteProtocolError):
            next(received)
