"""A proxy for OpenAI-style chat completions that no key or organisation can overspend."""

import json
import os
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from decimal import Decimal
from typing import Annotated

import openai
import pricing
from chat import Chat
from fastapi import Depends, FastAPI, Header, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from genai_prices import Usage
from keys import tenant_of
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from refusals import UnknownModel, error_body, explain_errors, refuse

from holdkeeper import AsyncHoldBlock, AsyncLedger, Unavailable

# A stream's noted cost is sent at a third of this, so that is the most that a crash loses.
LEASE_SECONDS = float(os.environ.get("LEASE_SECONDS", "15"))

ledger = AsyncLedger()
# No retries: one hold pays for one attempt.
provider = openai.AsyncOpenAI(base_url=os.environ["PROVIDER_URL"], api_key=os.environ["PROVIDER_KEY"], max_retries=0)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with ledger, provider:
        yield


async def until_response_ends() -> AsyncIterator[AsyncExitStack]:
    """FastAPI closes this after a stream's last byte, or once its client has gone."""
    async with AsyncExitStack() as stack:
        yield stack


app = FastAPI(lifespan=lifespan)
explain_errors(app)


@app.post("/v1/chat/completions")
async def complete(
    request: Request,
    stack: Annotated[AsyncExitStack, Depends(until_response_ends)],
    authorization: Annotated[str, Header()] = "",
) -> Response:
    chat = Chat.model_validate_json(await request.body())
    if not pricing.is_priced_by_tokens(chat.model):
        raise UnknownModel(chat.model)

    # However the call ends, this block charges what was noted or settled, and frees the rest.
    tenant = tenant_of(authorization.removeprefix("Bearer "))
    hold = await stack.enter_async_context(
        ledger.hold(tenant, pricing.worst_case(chat), ttl=LEASE_SECONDS, metadata={"model": chat.model})
    )

    if chat.stream:
        chunks = await provider.chat.completions.create(
            **chat.for_provider(), stream=True, stream_options={"include_usage": True}
        )
        await stack.enter_async_context(chunks)
        return StreamingResponse(relay(chat, chunks, hold), media_type="text/event-stream")

    answer: ChatCompletion = await provider.chat.completions.create(**chat.for_provider())
    if answer.usage is None:
        return refuse(502, "provider_error", "The provider reported no usage.")
    await settle(hold, pricing.billed(chat.model, answer.usage))
    return JSONResponse(answer.to_dict(mode="json"))


async def relay(chat: Chat, chunks: AsyncIterable[ChatCompletionChunk], hold: AsyncHoldBlock) -> AsyncIterator[str]:
    """Pass a stream on, noting its cost as it flows."""
    flowed = Usage(input_tokens=pricing.typical_prompt_tokens(chat), output_tokens=0)
    unfinished = chat.choices
    usage = None
    ending: list[str] = []
    with suppress(openai.APIError):  # a stream that breaks is left unfinished
        async for chunk in chunks:
            if hold.lost:
                break
            for choice in chunk.choices:
                flowed.output_tokens += int(any([choice.delta.content, choice.delta.refusal, choice.delta.tool_calls]))
                unfinished -= choice.finish_reason is not None
            hold.note(pricing.price(chat.model, flowed))
            usage = chunk.usage or usage

            if chunk.choices or chat.wants_usage:
                line = event(chunk.model_dump(exclude_unset=True, exclude=None if chat.wants_usage else {"usage"}))
                if unfinished:
                    yield line
                else:  # Many clients hang up at the last finish_reason, so it waits for the usage that follows it.
                    ending.append(line)

    if unfinished:
        yield event(error_body("stream_interrupted", "The stream was cut short. Only what flowed is charged."))
        return
    await settle(hold, pricing.billed(chat.model, usage) if usage else pricing.price(chat.model, flowed))
    yield "".join(ending) + "data: [DONE]\n\n"


async def settle(hold: AsyncHoldBlock, cost: Decimal) -> None:
    # The provider is paid by now, so the answer goes out regardless. The ledger goes on sending the settle.
    with suppress(Unavailable):
        await hold.settle(cost)


def event(data: object) -> str:
    return f"data: {json.dumps(data)}\n\n"
