"""A proxy for OpenAI-style chat completions and embeddings that no key or organisation can overspend."""

import json
import logging
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from contextvars import ContextVar
from typing import Annotated

import httpx2
from fastapi import Depends, FastAPI, Header, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from keys import tenant_of

from holdkeeper import AsyncLedger
from holdkeeper.llm import metered_client

log = logging.getLogger("gateway")

ledger = AsyncLedger()
tenant: ContextVar[str] = ContextVar("tenant")
provider = metered_client(
    ledger,
    tenant.get,
    base_url=os.environ["PROVIDER_URL"],
    headers={"authorization": f"Bearer {os.environ['PROVIDER_KEY']}", "content-type": "application/json"},
)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with ledger, provider:
        yield


async def until_response_ends() -> AsyncIterator[AsyncExitStack]:
    """FastAPI closes this after a stream's last byte, or once its client has gone."""
    async with AsyncExitStack() as stack:
        yield stack


app = FastAPI(lifespan=lifespan)


@app.post("/v1/chat/completions")
@app.post("/v1/embeddings")
async def forward(
    request: Request,
    stack: Annotated[AsyncExitStack, Depends(until_response_ends)],
    authorization: Annotated[str, Header()] = "",
) -> Response:
    tenant.set(tenant_of(authorization.removeprefix("Bearer ")))
    call = provider.stream("POST", request.url.path.removeprefix("/v1"), content=await request.body())
    try:
        answer = await stack.enter_async_context(call)
        if answer.is_success and answer.headers.get("content-type", "").startswith("text/event-stream"):
            return StreamingResponse(relay(answer), media_type="text/event-stream")
        await answer.aread()
    except httpx2.RequestError as error:
        return provider_failed(type(error).__name__)

    refusal = answer.headers.get("x-holdkeeper-refusal")
    if refusal == "unknown_tenant":
        return JSONResponse(error_body("invalid_api_key", "This API key is not known."), 401)
    if refusal or answer.status_code in (200, 400, 404, 422, 429):
        headers = {name: answer.headers[name] for name in ("retry-after", "x-should-retry") if name in answer.headers}
        return Response(answer.content, answer.status_code, headers, media_type="application/json")
    # The provider's other errors are not the caller's business, and may quote the gateway's own key.
    return provider_failed(f"status {answer.status_code}")


async def relay(answer: httpx2.Response) -> AsyncIterator[bytes]:
    try:
        async for data in answer.aiter_bytes():
            yield data
    except httpx2.RequestError:
        error = error_body("stream_interrupted", "The stream was cut short. Only what flowed is charged.")
        yield f"\n\ndata: {json.dumps(error)}\n\n".encode()


def provider_failed(cause: str) -> Response:
    log.warning("The provider failed: %s", cause)
    return JSONResponse(error_body("provider_error", "The provider failed."), 502)


def error_body(code: str, message: str) -> dict[str, object]:
    return {"error": {"type": code, "code": code, "message": message}}
