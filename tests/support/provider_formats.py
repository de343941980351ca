"""What OpenAI and Anthropic send: for each route, a function that returns the whole answer and one that streams it."""

import base64
import struct

CREATED = 1_800_000_000


def error(kind, status):
    message = f"The mock provider answered {status}."
    if kind == "messages":
        return {"type": "error", "error": {"type": "api_error", "message": message}}
    return {"error": {"type": "server_error", "message": message, "param": None, "code": None}}


def chat(request, reply):
    choices = [
        {"index": index, "message": {"role": "assistant", "content": reply.text}, "finish_reason": "stop"}
        for index in range(request.get("n") or 1)
    ]
    return _chat_head("chat.completion", request, reply) | {"choices": choices} | _chat_usage(reply.usage)


def chat_stream(request, reply):
    asks_for_usage = (request.get("stream_options") or {}).get("include_usage")
    head = _chat_head("chat.completion.chunk", request, reply) | ({"usage": None} if asks_for_usage else {})

    def chunk(delta, finish_reason=None):
        return head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}

    usage = [head | {"choices": []} | _chat_usage(reply.usage)] if asks_for_usage and reply.usage else []
    texts = [chunk({"content": text}) for text in reply.chunks]
    return [chunk({"role": "assistant", "content": ""})], texts, [chunk({}, "stop"), *usage, "[DONE]"]


def _chat_head(type, request, reply):
    return {"id": "chatcmpl-1", "object": type, "created": CREATED, "model": reply.model or request.get("model")}


def _chat_usage(usage):
    if not usage:
        return {}
    return {
        "usage": {
            "prompt_tokens": usage.input,
            "completion_tokens": usage.output,
            "total_tokens": usage.input + usage.output,
            "prompt_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": usage.cache_write},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        }
    }


def responses(request, reply):
    part = {"type": "output_text", "text": reply.text, "annotations": []}
    usage = reply.usage and {
        "input_tokens": reply.usage.input,
        "output_tokens": reply.usage.output,
        "total_tokens": reply.usage.input + reply.usage.output,
        "input_tokens_details": {"cached_tokens": reply.usage.cached, "cache_write_tokens": reply.usage.cache_write},
        "output_tokens_details": {"reasoning_tokens": reply.usage.reasoning},
    }
    return {
        "id": "resp_1",
        "object": "response",
        "created_at": CREATED,
        "model": reply.model or request.get("model"),
        "status": "completed",
        "output": [{"id": "msg_1", "type": "message", "role": "assistant", "status": "completed", "content": [part]}],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": usage,
    }


def responses_stream(request, reply):
    whole = responses(request, reply)
    [item] = whole["output"]
    [part] = item["content"]
    begun = whole | {"status": "in_progress", "output": [], "usage": None}
    place = {"item_id": item["id"], "output_index": 0, "content_index": 0}
    opening = [
        {"type": "response.created", "response": begun},
        {"type": "response.in_progress", "response": begun},
        {
            "type": "response.output_item.added",
            "output_index": 0,
            "item": item | {"status": "in_progress", "content": []},
        },
        {"type": "response.content_part.added", **place, "part": part | {"text": ""}},
    ]
    texts = [{"type": "response.output_text.delta", **place, "delta": text, "logprobs": []} for text in reply.chunks]
    closing = [
        {"type": "response.output_text.done", **place, "text": reply.text, "logprobs": []},
        {"type": "response.content_part.done", **place, "part": part},
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {"type": "response.completed", "response": whole},
    ]
    for number, event in enumerate([*opening, *texts, *closing]):
        event["sequence_number"] = number
    return opening, texts, closing


def embeddings(request, reply):
    inputs = request["input"]
    is_batch = isinstance(inputs, list) and not isinstance(inputs[0], int)
    vector = [0.25, -0.5, 1.0]
    if request.get("encoding_format") == "base64":
        vector = base64.b64encode(struct.pack("<3f", *vector)).decode()
    data = [{"object": "embedding", "index": n, "embedding": vector} for n in range(len(inputs) if is_batch else 1)]
    usage = {"usage": {"prompt_tokens": reply.usage.input, "total_tokens": reply.usage.input}} if reply.usage else {}
    return {"object": "list", "model": reply.model or request.get("model"), "data": data} | usage


def messages(request, reply):
    return {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": reply.model or request.get("model"),
        "content": [{"type": "text", "text": reply.text}],
        "stop_reason": "end_turn",
        "stop_sequence": None,
    } | _messages_usage(reply.usage)


def messages_stream(request, reply):
    begun = messages(request, reply) | {"content": [], "stop_reason": None}
    last = {"type": "message_delta", "delta": {"stop_reason": "end_turn", "stop_sequence": None}}
    if reply.usage:
        begun["usage"]["output_tokens"] = min(reply.usage.output, 1)
        last["usage"] = {"output_tokens": reply.usage.output}
    opening = [
        {"type": "message_start", "message": begun},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
    ]
    texts = [
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}}
        for text in reply.chunks
    ]
    return opening, texts, [{"type": "content_block_stop", "index": 0}, last, {"type": "message_stop"}]


def _messages_usage(usage):
    if not usage:
        return {}
    return {
        "usage": {
            # Unlike OpenAI's, Anthropic's count of input leaves out the cache.
            "input_tokens": usage.input - usage.cached - usage.cache_write,
            "output_tokens": usage.output,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": usage.cache_write,
        }
    }


WHOLE = {"chat": chat, "responses": responses, "embeddings": embeddings, "messages": messages}
# Each returns three lists of events: those before the text, one for each chunk of it, and those after it.
STREAMED = {"chat": chat_stream, "responses": responses_stream, "messages": messages_stream}
