"""A stand-in for OpenAI that repeats the last message, a word to a token. A prompt seen before counts as cached.

Some words are orders: `!400`, `!500` and the like fail with that status, `!drop` cuts the connection there,
`!error` sends an error in the stream, `!unmetered` leaves out the usage, and `!wait` pauses until `POST /resume`.
`GET /calls` lists what it was asked.
"""

import asyncio
import json
import re
from collections.abc import AsyncIterator
from typing import Any

from fastapi import FastAPI, Response
from fastapi.responses import JSONResponse, StreamingResponse

Json = dict[str, Any]
FAILURE = {"error": {"type": "mock_error", "message": "The mock provider failed, as asked."}}

app = FastAPI()
calls: list[Json] = []
resumed = asyncio.Event()


@app.get("/calls")
async def list_calls() -> list[Json]:
    return calls


@app.post("/resume")
async def resume() -> None:
    resumed.set()
    resumed.clear()


@app.post("/v1/chat/completions")
async def complete(request: Json) -> Response:
    is_cached = any(call["request"]["messages"] == request["messages"] for call in calls)
    call = {"request": request, "waiting": False}
    calls.append(call)
    prompt = str(request["messages"][-1]["content"])
    if status := re.search(r"!([45]\d\d)", prompt):
        return JSONResponse(FAILURE, int(status[1]))

    words = prompt.split()
    reply = words[: request.get("max_completion_tokens")]
    choices = range(request.get("n") or 1)
    finish = {"finish_reason": "stop" if reply == words else "length"}
    output_tokens = len(choices) * sum(word != "!wait" for word in reply)
    counts = {
        "prompt_tokens": len(words),
        "prompt_tokens_details": {"cached_tokens": len(words) if is_cached else 0},
        "completion_tokens": output_tokens,
        "total_tokens": len(words) + output_tokens,
    }
    usage = None if "!unmetered" in words else counts
    header = {"id": f"chatcmpl-{len(calls)}", "created": 0, "model": request["model"]}

    async def tokens() -> AsyncIterator[str]:
        for word in reply:
            await asyncio.sleep(0.01)
            if word == "!drop":
                raise ConnectionAbortedError("Dropped, as asked.")
            if word == "!wait":
                call["waiting"] = True
                try:
                    await resumed.wait()
                finally:
                    call["waiting"] = False
            else:
                yield word + " "

    def chunk(**fields: object) -> str:
        return f"data: {json.dumps(header | {'object': 'chat.completion.chunk'} | fields, ensure_ascii=False)}\n\n"

    async def stream() -> AsyncIterator[str]:
        async for token in tokens():
            if token == "!error ":
                yield chunk(**FAILURE)
                return
            for index in choices:
                yield chunk(choices=[{"index": index, "delta": {"content": token}}], usage=None)
        for index in choices:
            yield chunk(choices=[{"index": index, "delta": {}, **finish}], usage=None)
        if request.get("stream_options", {}).get("include_usage"):
            await asyncio.sleep(0.1)
            yield chunk(choices=[], usage=usage)
        yield "data: [DONE]\n\n"

    if request.get("stream"):
        return StreamingResponse(stream(), media_type="text/event-stream")
    message = {"role": "assistant", "content": "".join([token async for token in tokens()])}
    answers = [{"index": index, "message": message, **finish} for index in choices]
    return JSONResponse(header | {"object": "chat.completion", "choices": answers, "usage": usage})
