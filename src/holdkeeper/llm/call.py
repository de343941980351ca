"""One request to a model: what to send, the most that it can cost, and what it has cost so far. No I/O."""

import json
from collections import Counter
from decimal import Decimal

import httpx2

from holdkeeper.errors import InvalidInput
from holdkeeper.llm.bounds import Bounds, Json, Kind
from holdkeeper.llm.conversations import Conversations
from holdkeeper.llm.prices import EXACT, Price, PriceList, Unpriced
from holdkeeper.llm.reply import Forwarder, Reply
from holdkeeper.llm.text_size import tokens_in
from holdkeeper.llm.usage import INPUTS, OUTPUTS, Counts, total

_TIER_FIELDS = ("service_tier", "speed", "inference_geo")


def plan_call(kind: Kind, request: httpx2.Request, prices: PriceList, conversations: Conversations) -> "Call | None":
    """None for a model that `prices` makes free. Raises a kind of `InvalidInput` for a call that must not be sent."""
    try:
        match json.loads(request.content):
            case {"model": str(model)} as body if 0 < len(model) <= 255:
                call = Call(kind, request, body, prices, conversations)
                return None if call.is_free else call
    except (ValueError, RecursionError):
        pass
    raise InvalidInput("The request must be a JSON object whose `model` is a name of 1 to 255 characters.")


class Call:
    def __init__(
        self, kind: Kind, request: httpx2.Request, body: Json, prices: PriceList, conversations: Conversations
    ) -> None:
        self.model: str = body["model"]
        self.request = request
        self.reply = Reply(kind)
        self._kind, self._prices, self._conversations = kind, prices, conversations
        self._url = str(request.url.copy_with(query=None))
        self._tier = {field: str(body[field]) for field in _TIER_FIELDS if body.get(field)}
        self._price = price = prices.require(self._url, self.model, self._tier)
        self._require_rates([] if kind == "embeddings" else ["output"])
        self.is_free = price.is_free and prices.is_own(self.model)
        if self.is_free:
            return

        self._bounds = bounds = conversations.bounds_of(kind, body)
        self._require_rates(_special_units(bounds))
        self._most_output = bounds.output_tokens(price.max_output)
        # A provider that is busy may serve a cheaper tier at the standard one.
        self.worst_case = max(map(self._worst_case, (price, prices.require(self._url, self.model, {}))))

        self.is_stream = bool(body.get("stream"))
        self.hides_usage = False
        if kind == "chat" and self.is_stream:
            self._ask_for_usage(body)
        self._priced_at = -1

    def _require_rates(self, units: list[str]) -> None:
        for unit in units:
            if unit not in self._price.rates:
                raise Unpriced(f"The model {self.model!r} has no price for {unit!r}. Give it in `prices`.")

    def _worst_case(self, price: Price) -> Decimal:
        """The most tokens, each at the dearest rate that it could have."""
        bounds = self._bounds
        most_input = bounds.input_tokens(price.context_window)
        inputs = INPUTS if bounds.asks_to_cache or self._kind != "messages" else ("input",)
        dearest_input, dearest_output = (
            max(units, key=lambda unit: price.rate(unit, most_input)) for units in (inputs, OUTPUTS)
        )
        fees = {"request": 1, "web_search": bounds.web_searches, "file_search": bounds.file_searches}
        return price.cost(Counter({dearest_input: most_input, dearest_output: self._most_output, **fees}))

    def _ask_for_usage(self, body: Json) -> None:
        options, request = body.get("stream_options") or {}, self.request
        if not isinstance(options, dict):
            raise InvalidInput("`stream_options` must be an object.")
        sends_usage_unasked = request.url.host == "api.mistral.ai"  # which rejects fields that it does not know
        is_signed = request.headers.get("authorization", "").startswith("AWS4-")  # so its body cannot change
        if options.get("include_usage") or sends_usage_unasked or is_signed:
            return
        content = json.dumps({**body, "stream_options": options | {"include_usage": True}}, separators=(",", ":"))
        headers = httpx2.Headers(request.headers)
        for name in ("content-length", "transfer-encoding"):
            headers.pop(name, None)
        self.request = httpx2.Request(
            request.method, request.url, headers=headers, content=content, extensions=request.extensions
        )
        self.hides_usage = True

    def forwarder_for(self, response: httpx2.Response) -> Forwarder:
        is_stream = self.is_stream or "text/event-stream" in response.headers.get("content-type", "")
        choices = self._bounds.choices if self._kind == "chat" else None
        return Forwarder(self.reply, is_stream=is_stream, hides_usage=self.hides_usage, choices_before_usage=choices)

    def remember(self) -> None:
        """Once the reply is whole, a later request may go on from it."""
        reply = self.reply
        can_go_on = self._kind in ("responses", "messages") and (reply.is_over or not self.is_stream)
        if can_go_on and isinstance(reply.id, str) and (output_tokens := total(reply.counts, OUTPUTS)):
            self._conversations.remember(reply.id, self._bounds, output_tokens)

    def cost_to_note(self) -> Decimal:
        """A note cannot go down, so this allows for a cache that Anthropic's first event may yet show."""
        if self._kind == "messages" and self._bounds.asks_to_cache and not self.reply.changes:
            return self._price.cost(Counter(cache_read=self._bounds.typical_tokens))
        return self.cost()

    def cost(self) -> Decimal:
        """By the provider's counts as far as it has given them, and by an estimate from the text beyond that."""
        reply = self.reply
        if reply.changes != self._priced_at:
            self._price_the_counts()
        if reply.has_failed and not reply.text_bytes and not self._has_counts:
            return Decimal(0)  # as for an error status
        return EXACT.fma(self._output_rate, min(tokens_in(reply.uncounted_bytes), self._output_left), self._counted)

    def _price_the_counts(self) -> None:
        """This is too slow for every chunk, so `cost` works from its results."""
        counts: Counts = self.reply.counts
        self._has_counts, self._priced_at = bool(counts), self.reply.changes
        if not total(counts, INPUTS):
            counts["input"] = self._bounds.typical_tokens
        counts["request"] = 1
        if self._kind == "chat":  # whose usage does not show searches
            counts["web_search"] = self._bounds.web_searches
        price = self._price_of_the_answer()
        self._counted = price.cost(counts)
        self._output_rate = price.rate("output", total(counts, INPUTS))
        self._output_left = max(self._most_output - total(counts, OUTPUTS), 0)

    def _price_of_the_answer(self) -> Price:
        """At the tier that served it, and for the model that wrote it, unless `prices` has the one asked for."""
        tier = self._tier | self.reply.tier
        answered = self.reply.model
        if answered and not self._prices.is_own(self.model):
            price = self._prices.price(self._url, answered, tier)
            if price and price.rates.keys() >= {"input", *_special_units(self._bounds)}:
                return price
        return self._prices.price(self._url, self.model, tier) or self._price


def _special_units(bounds: Bounds) -> list[str]:
    """What the request uses that costs far more than text, so that the price of text cannot stand in for it."""
    uses = {
        "web_search": bounds.web_searches,
        "file_search": bounds.file_searches,
        "input_audio": bounds.hears,
        "output_audio": bounds.speaks,
    }
    return [unit for unit, is_used in uses.items() if is_used]
