"""One call of one model, and its hold."""

import asyncio
from contextlib import suppress
from decimal import Decimal
from typing import Any

from holdkeeper.client.blocks import AsyncHoldBlock
from holdkeeper.llm.bounds import Bounds, Json, Kind
from holdkeeper.llm.framing import Framer, data_of, parse
from holdkeeper.llm.litellm.deployment import Deployment, amount_of
from holdkeeper.llm.text_size import output_bytes, tokens_in
from holdkeeper.llm.usage import INPUTS, OUTPUTS, counts_of, total

# How long an answer waits for its cost to be recorded. The ledger goes on sending it after that.
_WRITE_SECONDS = 1
_REPORT_SECONDS = 2


class Attempt:
    def __init__(self, hold: AsyncHoldBlock, deployment: Deployment, bounds: Bounds, record: Json) -> None:
        """`record` is what LiteLLM will log of the request. Its attempts share it."""
        self.raw_reply: object = None  # as the provider sent it
        self._hold, self._deployment, self._input_tokens = hold, deployment, bounds.typical_tokens
        self._record, self._earlier_http_response = record, record.get("httpx_response")
        self._framer = Framer(is_stream=True)
        self._text_bytes = 0
        self._prices: tuple[Decimal, Decimal] | None = None  # of the input and of one output token, once it streams
        self._is_settled = False

    def note(self, chunk: object) -> None:
        """Count a chunk that is on its way to the client."""
        if self._is_settled:
            return
        if self._prices is None:
            self._prices = (
                self._deployment.cost(self._input_tokens, 0),
                self._deployment.output_price(self._input_tokens),
            )
        events = self._framer.feed(chunk) if isinstance(chunk, bytes) else [chunk]  # the messages API's are unparsed
        self._text_bytes += sum(output_bytes(_parsed(event)) for event in events)
        input_cost, output_price = self._prices
        self._hold.note(input_cost + output_price * tokens_in(self._text_bytes))

    async def settle(self, litellm_cost: object, reply: object) -> None:
        """Charge LiteLLM's cost. Where it has none, or the usage has an impossible 0, an estimate takes its place."""
        cost, parsed = amount_of(litellm_cost), _parsed(reply) or self._whole_reply()
        usage = parsed["usage"] if isinstance(parsed.get("usage"), dict) else {}
        counts = counts_of(self._format_of(usage), usage)
        read, written = total(counts, INPUTS), total(counts, OUTPUTS)
        text_tokens = tokens_in(self._text_bytes or output_bytes(parsed))
        if not cost or not read or (text_tokens and not written):
            cache_writes = counts["cache_write"] + counts["cache_write_1h"]
            cache = {"cached_tokens": counts["cache_read"], "cache_creation_tokens": cache_writes}
            tokens = (read or self._input_tokens, written or text_tokens)
            cost = max(cost, self._deployment.cost(*tokens, prompt_tokens_details=cache))
        await self.end(cost)

    async def end_unreported(self, partial_cost: object = None) -> None:
        """For a call that failed, or whose cost LiteLLM does not report. A whole answer is paid for even so."""
        if (reply := self._whole_reply()).get("usage"):
            await self.settle(partial_cost, reply)
        else:
            await self.end(amount_of(partial_cost) or None)

    async def end(self, cost: Decimal | None = None) -> None:
        """Without a cost, it charges what has flowed, and a later cost still replaces that."""
        if not self._is_settled:
            self._is_settled = cost is not None
            with suppress(TimeoutError):
                await asyncio.wait_for(self._hold.end(cost), _WRITE_SECONDS)

    def end_unless_reported(self) -> None:
        """LiteLLM reports a stream's cost just after its end, but for some broken streams it never does."""

        async def end_soon() -> None:
            await asyncio.sleep(_REPORT_SECONDS)
            await self.end_unreported()

        if not self._is_settled:
            self._ending = asyncio.create_task(end_soon())

    def _format_of(self, usage: Json) -> Kind:
        """A reply that LiteLLM has not translated is in the provider's format, whatever the route."""
        if "prompt_tokens" in usage or "input_tokens_details" in usage:
            return "chat"
        return "messages" if "cache_read_input_tokens" in usage else self._deployment.kind

    def _whole_reply(self) -> dict[str, Any]:
        """On the messages API, LiteLLM shows the provider's reply to no callback until the request is over."""
        if (response := self._record.get("httpx_response")) is not self._earlier_http_response:
            with suppress(Exception):  # a stream has no `text`
                return _parsed(response.text)  # type: ignore[union-attr]
        return _parsed(self.raw_reply)


def _parsed(reply: Any) -> dict[str, Any]:
    with suppress(Exception):  # metering must not break an answer, whatever its shape
        if isinstance(reply, str | bytes):
            reply = parse(data_of(reply.encode() if isinstance(reply, str) else reply))
        return dict(reply if isinstance(reply, dict) else reply.model_dump(mode="json", warnings=False))
    return {}
