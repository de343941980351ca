"""Calls to a model through the real `metered_client`, with a provider that answers inside the process."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

from chaos.caller import resolved
from holdkeeper import AsyncLedger

MODEL, URL = "simulated", "http://provider.invalid/v1/chat/completions"
INPUT_PRICE, OUTPUT_PRICE = Decimal("0.0001"), Decimal("0.0015")  # of one token
PRICES = {MODEL: {"input": INPUT_PRICE * 10**6, "output": OUTPUT_PRICE * 10**6}}
CHUNKS, CHUNK_TOKENS = 4, 25
CHUNK_TEXT = "word" * CHUNK_TOKENS  # an estimate takes four bytes for a token
KINDS = {"plain": 3, "stream": 4, "abandoned": 2, "error": 1}
# Before each read of a stream. They are long enough for a note to be sent, and for the shortest deadline to pass.
PAUSES_SECONDS = {0: 195, 0.5: 4, 2.3: 1}
# The first client is slow to import, and neither a worker's start nor its other callers should wait for that.
_CLIENT_MAKER = ThreadPoolExecutor(1)


async def call_model(caller, tenant, also, ttl, subject):
    random = caller.random
    provider = _Provider(caller, subject)
    terms = {"also": also, "ttl": ttl, "metadata": {"reference": subject}}  # the client mints the real reference
    ledger = _JournalledLedger(caller, subject)
    client = await asyncio.wrap_future(_CLIENT_MAKER.submit(_client, ledger, tenant, provider, terms))
    body = {"model": MODEL, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": provider.max_tokens}
    request = client.build_request("POST", URL, json=body | {"stream": provider.kind in ("stream", "abandoned")})
    reply = await resolved(client.send(request, stream=provider.kind != "plain"))
    chunks, reads = reply.aiter_bytes() if caller.is_async else reply.iter_bytes(), 0
    while reads != provider.reads_before_hanging_up:
        await asyncio.sleep(*random.choices(list(PAUSES_SECONDS), list(PAUSES_SECONDS.values())))
        if not (await anext(chunks, None) if caller.is_async else next(chunks, None)):
            break
        reads += 1
    await resolved(reply.aclose() if caller.is_async else reply.close())
    caller.witness(subject, "model_reply", status=reply.status_code, refusal=reply.headers.get("x-holdkeeper-refusal"))


def _client(ledger, tenant, provider, terms):
    import httpx2

    from holdkeeper.llm import metered_client

    def answer(request):
        status, chunks = provider.answer(request.content)
        return httpx2.Response(status, content=_awaited(chunks) if isinstance(ledger, AsyncLedger) else iter(chunks))

    return metered_client(ledger, tenant, prices=PRICES, transport=httpx2.MockTransport(answer), **terms)


async def _awaited(chunks):
    for chunk in chunks:
        yield chunk


class _Provider:
    """Answers one call, and journals what that must cost."""

    def __init__(self, caller, subject):
        self._caller, self._subject, random = caller, subject, caller.random
        [self.kind] = random.choices(list(KINDS), list(KINDS.values()))
        self.max_tokens = random.randint(CHUNKS * CHUNK_TOKENS, 1200)
        self.reads_before_hanging_up = random.randrange(CHUNKS) if self.kind == "abandoned" else None
        self._input_tokens, self._output_tokens = random.randint(1, 1000), random.randint(1, self.max_tokens)

    def answer(self, content):
        """The status, and the chunks of the body."""
        least, most = self._cost(content)
        self._caller.witness(self._subject, "model_request", kind=self.kind, least=least, most=most)
        usage = {"prompt_tokens": self._input_tokens, "completion_tokens": self._output_tokens}
        if self.kind == "error":
            return self._caller.random.choice([429, 500]), [b'{"error": {"message": "Try again."}}']
        if self.kind == "plain":
            return 200, [json.dumps({"choices": [{"message": {"content": CHUNK_TEXT}}], "usage": usage}).encode()]
        events = [{"choices": [{"delta": {"content": CHUNK_TEXT}}]}] * CHUNKS
        events.append({"choices": [{"delta": {}, "finish_reason": "stop"}]})
        if json.loads(content).get("stream_options", {}).get("include_usage"):
            events.append({"choices": [], "usage": usage})
        return 200, [f"data: {data}\n\n".encode() for data in [*map(json.dumps, events), "[DONE]"]]

    def _cost(self, content):
        """The least and the most, by the table of charges in docs/llm-clients.md."""
        if self.kind == "error":
            return 0, 0
        if self.kind == "abandoned":  # its prompt is estimated too
            flowed = self.reads_before_hanging_up * CHUNK_TOKENS * OUTPUT_PRICE
            return flowed + INPUT_PRICE, flowed + len(content) // 4 * INPUT_PRICE
        cost = self._input_tokens * INPUT_PRICE + self._output_tokens * OUTPUT_PRICE
        return cost, cost


class _JournalledLedger:
    """Stands for the caller's ledger, and then for one block. It journals the client's calls and passes them on."""

    def __init__(self, caller, subject):
        self._caller, self._subject = caller, subject

    @property
    def __class__(self):
        """`metered_client` goes by this to make a sync or an async client."""
        return type(self._caller.ledger)

    def hold(self, **arguments):
        self._arguments = arguments
        return self

    def start(self, deadline):
        return self._as_the_ledger_would(self._start(deadline))

    def note(self, total):
        _run_at_once(self._caller.in_block(self._subject, self._block, "note", total=total))

    def end(self, actual):
        return self._as_the_ledger_would(self._caller.end(self._subject, "hold", self._block, actual))

    async def _start(self, deadline):
        self._block = await self._caller.start_or_raise(self._subject, "hold", deadline, **self._arguments)
        return self

    def _as_the_ledger_would(self, coroutine):
        return coroutine if self._caller.is_async else _run_at_once(coroutine)


def _run_at_once(coroutine):
    """For one that never waits for an event loop."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value
    raise AssertionError(f"{coroutine} waits for an event loop.")
