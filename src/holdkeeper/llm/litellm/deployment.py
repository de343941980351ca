"""The model that LiteLLM has chosen for one attempt, and what LiteLLM would charge for it."""

from contextlib import suppress
from decimal import Decimal
from typing import Any

import litellm
from litellm.constants import OPENAI_FILE_SEARCH_COST_PER_1K_CALLS
from litellm.litellm_core_utils.litellm_logging import use_custom_pricing_for_model

from holdkeeper.llm.bounds import Bounds, Json, Kind, bounds_of

_SAMPLE_TOKENS = 1_000


def amount_of(cost: object) -> Decimal:
    """One of LiteLLM's costs, without the noise of its floats. It is 0 if LiteLLM has none, or an impossible one."""
    return Decimal(f"{cost:.12f}") if isinstance(cost, int | float) and 0 < cost < 1e15 else Decimal(0)


class Deployment:
    def __init__(self, kind: Kind, request: Json) -> None:
        """`request` is the client's, with the settings of the operator's `model_list` entry laid under it."""
        self.kind, self._request = kind, request
        self._info: Json = request.get("model_info") or {}
        self._base_model = self._stated("base_model")

    @property
    def name(self) -> str:
        """The entry's `model_name`, however the client reached it. For a wildcard, the provider and model."""
        metadata = self._request.get("metadata" if self.kind in ("chat", "embeddings") else "litellm_metadata")
        name = metadata.get("deployment_model_name") if metadata and self._info else None
        if name and "*" not in name:
            return str(name)
        model, provider = str(self._request["model"]), self._request.get("custom_llm_provider")
        return f"{provider}/{model.removeprefix(f'{provider}/')}" if provider else model

    @property
    def is_free(self) -> bool:
        return self._is_stated_free("input") and self._is_stated_free("output")

    @property
    def has_price(self) -> bool:
        """LiteLLM gives 0 for a price that it lacks, so only the operator's own 0 counts."""
        has_input_price = self._is_stated_free("input") or self.cost(_SAMPLE_TOKENS, 0) > self.cost(0, 0)
        return has_input_price and (self._is_stated_free("output") or self.output_price(0) > 0)

    def bounds(self) -> Bounds:
        sent = {**self._request, "fallbacks": None}  # each of LiteLLM's own fallbacks gets its own hold
        return bounds_of(self.kind, sent | (self._request.get("extra_body") or {}))

    def worst_case(self, bounds: Bounds) -> Decimal:
        """With every token of the dearest kind that it could be."""
        known = self._known_figures()
        read = bounds.input_tokens(known.get("max_input_tokens"))
        written = bounds.output_tokens(known.get("max_output_tokens"))
        cache_write: dict[str, Any] = {"cache_creation_tokens": read}
        if bounds.asks_to_cache:
            cache_write["cache_creation_token_details"] = {"ephemeral_1h_input_tokens": read}
        input_kinds = [cache_write] + [{"audio_tokens": read}] * bounds.hears
        output_kinds = [{"reasoning_tokens": written}] + [{"audio_tokens": written}] * bounds.speaks

        plain = self.cost(read, written)
        dearest_input = max(plain, *(self.cost(read, written, prompt_tokens_details=k) for k in input_kinds))
        dearest_output = max(plain, *(self.cost(read, written, completion_tokens_details=k) for k in output_kinds))
        web_fees = bounds.web_searches * max(known.get("search_context_cost_per_query", {}).values(), default=0)
        file_fees = bounds.file_searches * OPENAI_FILE_SEARCH_COST_PER_1K_CALLS / 1000
        return dearest_input + dearest_output - plain + amount_of(web_fees + file_fees)

    def output_price(self, input_tokens: int) -> Decimal:
        """For one token. It can depend on the length of the input."""
        return (self.cost(input_tokens, _SAMPLE_TOKENS) - self.cost(input_tokens, 0)) / _SAMPLE_TOKENS

    def cost(self, input_tokens: int, output_tokens: int, **details: object) -> Decimal:
        request = self._request
        surcharges = {name: request[name] for name in ("speed", "inference_geo") if request.get(name)}
        usage = litellm.Usage(input_tokens, output_tokens, input_tokens + output_tokens, **details, **surcharges)
        try:
            cost = litellm.completion_cost(
                litellm.ModelResponse(model=request["model"], usage=usage),
                model=request["model"],
                call_type="aembedding" if self.kind == "embeddings" else "acompletion",
                custom_llm_provider=request.get("custom_llm_provider"),
                custom_pricing=use_custom_pricing_for_model(request),
                router_model_id=self._info.get("id"),
                base_model=self._base_model,
                optional_params={"service_tier": request.get("service_tier")},
            )
        except Exception:  # for a model that it does not know, LiteLLM raises this very class
            return Decimal(0)
        return amount_of(cost)

    def _stated(self, name: str) -> Any:
        return self._info.get(name) if self._request.get(name) is None else self._request[name]

    def _is_stated_free(self, side: str) -> bool:
        return (side, self.kind) == ("output", "embeddings") or self._stated(f"{side}_cost_per_token") == 0

    def _known_figures(self) -> Json:
        """The operator's `model_info`, over what LiteLLM knows of the model."""
        listed: Json = {}
        with suppress(Exception):
            model = self._base_model or self._request["model"]
            listed = litellm.get_model_info(model, self._request.get("custom_llm_provider"))
        return {name: value for figures in (listed, self._info) for name, value in figures.items() if value}
