"""A stand-in for OpenAI's chat completions that repeats the last message, a word to a token."""

import json
from typing import Any

from fastapi import FastAPI, Response
from fastapi.responses import JSONResponse, StreamingResponse

app = FastAPI()


@app.post("/v1/chat/completions")
async def complete(request: dict[str, Any]) -> Response:
    words = [f"{word} " for word in str(request["messages"][-1]["content"]).split()]
    usage = {"prompt_tokens": len(words), "completion_tokens": len(words), "total_tokens": 2 * len(words)}
    head = {"id": "chatcmpl-1", "created": 0, "model": request["model"]}

    if not request.get("stream"):
        choice = {"index": 0, "message": {"role": "assistant", "content": "".join(words)}, "finish_reason": "stop"}
        return JSONResponse(head | {"object": "chat.completion", "choices": [choice], "usage": usage})

    chunks: list[dict[str, object]] = [{"choices": [{"index": 0, "delta": {"content": word}}]} for word in words]
    chunks.append({"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]})
    if request.get("stream_options", {}).get("include_usage"):
        chunks.append({"choices": [], "usage": usage})
    events = [json.dumps(head | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks] + ["[DONE]"]
    return StreamingResponse((f"data: {event}\n\n" for event in events), media_type="text/event-stream")
