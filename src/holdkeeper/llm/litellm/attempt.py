"""One call of one model, and its hold."""

import asyncio
from contextlib import suppress
from decimal import Decimal
from typing import Any

from holdkeeper.client.blocks import AsyncHoldBlock
from holdkeeper.llm.bounds import Bounds
from holdkeeper.llm.framing import Framer, data_of, parse
from holdkeeper.llm.litellm.deployment import Deployment, amount_of
from holdkeeper.llm.streams import output_bytes, tokens_in
from holdkeeper.llm.usage import INPUTS, OUTPUTS, counts_of, total

# How long an answer waits for its cost to be recorded. The ledger goes on sending it after that.
_WRITE_SECONDS = 1
_REPORT_SECONDS = 2


class Attempt:
    def __init__(self, hold: AsyncHoldBlock, deployment: Deployment, bounds: Bounds) -> None:
        self.raw_reply: object = None  # as the provider sent it
        self._hold, self._deployment, self._input_tokens = hold, deployment, bounds.typical_tokens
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
        if isinstance(chunk, bytes):  # LiteLLM passes on the messages API's events unparsed
            self._text_bytes += sum(output_bytes(parse(data_of(event))) for event in self._framer.feed(chunk))
        else:
            self._text_bytes += output_bytes(_parsed(chunk))
        input_cost, output_price = self._prices
        self._hold.note(input_cost + output_price * tokens_in(self._text_bytes))

    async def settle(self, litellm_cost: object, reply: object) -> None:
        """Charge LiteLLM's cost. Where it has none, or the usage has an impossible 0, an estimate takes its place."""
        cost, parsed = amount_of(litellm_cost), _parsed(reply)
        usage = parsed["usage"] if isinstance(parsed.get("usage"), dict) else {}
        counts = counts_of("chat" if "prompt_tokens" in usage else self._deployment.kind, usage)
        read, written = total(counts, INPUTS), total(counts, OUTPUTS)
        text_tokens = tokens_in(self._text_bytes or output_bytes(parsed))
        if not cost or not read or (text_tokens and not written):
            cost = max(cost, self._deployment.cost(read or self._input_tokens, written or text_tokens))
        await self.end(cost)

    async def fail(self, litellm_cost: object = None) -> None:
        """An answer that LiteLLM itself rejected, as for not matching a JSON schema, is still paid for."""
        if _parsed(self.raw_reply).get("usage"):
            await self.settle(litellm_cost, self.raw_reply)
        else:
            await self.end(amount_of(litellm_cost) or None)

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
            await self.end()

        self._ending = asyncio.create_task(end_soon())


def _parsed(reply: Any) -> dict[str, Any]:
    with suppress(Exception):  # metering must not break an answer, whatever its shape
        if isinstance(reply, str):
            reply = parse(data_of(reply.encode()))
        return dict(reply if isinstance(reply, dict) else reply.model_dump(mode="json", warnings=False))
    return {}
