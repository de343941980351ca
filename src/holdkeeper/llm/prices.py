"""What a model costs, in dollars: by the caller's own `prices`, or else by the list in genai-prices."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from decimal import Context, Decimal, localcontext
from functools import lru_cache
from itertools import chain
from reprlib import repr as brief
from typing import Any

from genai_prices.data_snapshot import get_snapshot
from genai_prices.types import ModelInfo, TieredPrices

from holdkeeper.errors import InvalidInput
from holdkeeper.llm.usage import FEES, INPUTS, OUTPUTS, Counts, total
from holdkeeper.model import Amount
from holdkeeper.values import to_amount, to_text

Prices = Mapping[str, Mapping[str, Amount] | str]
Tier = Mapping[str, str]  # `service_tier`, `speed` and `inference_geo`, as a request or a reply has them

EXACT = Context(prec=50)  # whatever the host has set its own to

_SIZES = ("context_window", "max_output")
# For each of our units: its name in the list, and how many of it the list's price is for.
_LISTED_AS = {unit: (f"{unit}_mtok", 10**6) for unit in INPUTS + OUTPUTS} | {
    "request": ("requests_kcount", 1000),
    "web_search": ("web_searches_kcount", 1000),
    "file_search": ("storage_searches_kcount", 1000),
}
# A unit with no price of its own has this one's.
_PRICED_AS = dict.fromkeys(INPUTS[1:], "input") | dict.fromkeys(OUTPUTS[1:], "output")
_PRICED_AS["cache_write_1h"] = "cache_write"
# These cost no more than the standard price.
_PLAIN_TIERS = ("auto", "default", "flex", "global", "on_demand", "scale", "standard", "standard_only")
# Anthropic adds a tenth to each token's price for this, which the list leaves out.
_IN_THE_US, _US_SURCHARGE = ("inference_geo", "us"), Decimal("1.1")

# What may follow a model's name and leave its price the same.
_VERSION = re.compile(r"([-@](20\d\d-?\d\d-?\d\d|\d\d-\d\d|\d{3,4}|latest|preview|v\d(:\d)?))*$")
_FINE_TUNED = re.compile(r"^ft:|\.ft-")

# The list has no model's longest answer. The first match counts; other models are limited by their context window.
_LONGEST_OUTPUTS = {
    r"gpt-4o|gpt-audio": 16_384,
    r"gpt-4\.1": 32_768,
    r"o[134]\b": 100_000,
    r"gpt-5-pro": 272_000,
    r"gpt-5|gpt-6(\.[123])?-|claude-": 128_000,
    r"gemini-(2\.5|3)": 65_536,
}


class Unpriced(InvalidInput):
    """Something that the request would use has no price."""


@dataclass(frozen=True)
class Price:
    rates: Mapping[str, Mapping[int, Decimal]]  # for one of each unit, by the size of input above which it applies
    context_window: int | None
    max_output: int | None

    @property
    def is_free(self) -> bool:
        return not any(rate for rates in self.rates.values() for rate in rates.values())

    def rate(self, unit: str, input_tokens: int) -> Decimal:
        if rates := self.rates.get(unit):
            return rates[max(above for above in rates if above < input_tokens or not above)]
        return self.rate(_PRICED_AS[unit], input_tokens) if unit in _PRICED_AS else Decimal(0)

    def cost(self, counts: Counts) -> Decimal:
        input_tokens = total(counts, INPUTS)
        with localcontext(EXACT):
            return sum((count * self.rate(unit, input_tokens) for unit, count in counts.items() if count), Decimal(0))


class PriceList:
    def __init__(self, prices: Prices | None) -> None:
        if not isinstance(prices, Mapping | None):
            raise InvalidInput(f"prices must map each model's name to its price, not {brief(prices)}.")
        get_snapshot()  # the list is slow to load, so no request should wait for that
        self._own = {to_text(model, "a model in prices"): _own(model, terms) for model, terms in (prices or {}).items()}

    def price(self, url: str, model: str, tier: Tier) -> Price | None:
        own, listed = self._own.get(model), self._listed(url, model)
        price = _listed_price(listed, tier) if listed else None
        if not isinstance(own, Price):
            return price
        if price is None:
            return replace(own, max_output=own.max_output or own.context_window)
        return Price(own.rates, own.context_window or price.context_window, own.max_output or price.max_output)

    def require(self, url: str, model: str, tier: Tier) -> Price:
        """Raises `Unpriced`, also for a tier that may be dearer than any that the list has."""
        price = self.price(url, model, tier)
        if price is None or "input" not in price.rates:
            raise Unpriced(f"The model {model!r} has no price. In `prices`, give it one, or a listed model's name.")
        if (listed := self._listed(url, model)) and not isinstance(self._own.get(model), Price):
            priced = [condition for variant in listed.price_variants or () for condition in variant.when.items()]
            for field, value in tier.items():
                if value not in _PLAIN_TIERS and (field, value) not in (*priced, _IN_THE_US):
                    raise Unpriced(f"The model {model!r} has no price at {field}={brief(value)}. Give it in `prices`.")
        return price

    def is_own(self, model: str) -> bool:
        return model in self._own

    def _listed(self, url: str, model: str) -> ModelInfo | None:
        loaded_at = get_snapshot().timestamp
        if isinstance(alias := self._own.get(model), str):
            return _find(url, alias, loaded_at) or _find("", alias, loaded_at)
        return _find(url, model, loaded_at)


@lru_cache(maxsize=1024)
def _find(url: str, model: str, loaded_at: datetime) -> ModelInfo | None:
    """The provider is the one at `url`, or for an address that the list does not know, the model's maker.

    `loaded_at` keeps the cache right in a host that updates the list. The list's own look-up would cache without limit.
    """
    providers = get_snapshot().providers
    candidates = chain(
        (provider for provider in providers if re.match(provider.api_pattern, url)),
        (provider for provider in providers if provider.model_match and provider.model_match.is_match(model.lower())),
        (provider for provider in providers if provider.id == "openai"),  # whose rule leaves out its embeddings
    )
    found = next(candidates).find_model(model, all_providers=providers)
    return None if found is None or _only_begins_like(model.lower(), found) else found


def _only_begins_like(name: str, listed: ModelInfo) -> bool:
    """The list matches some names whatever follows them, and would give `gpt-5-nano-pro` the price of `gpt-5-nano`."""
    stem = _VERSION.sub("", name)
    if stem.endswith(_VERSION.sub("", listed.id.lower())) or _FINE_TUNED.search(name):
        return False
    return listed.is_match(f"{name}-unheard-of") and listed.is_match(stem[:-1])


def _listed_price(model: ModelInfo, tier: Tier) -> Price:
    today = vars(model.get_prices(datetime.now(UTC), tier))
    rates = {unit: _rates(today[name], per) for unit, (name, per) in _LISTED_AS.items() if today.get(name) is not None}
    if _IN_THE_US in tier.items():
        for unit in rates.keys() - FEES:
            rates[unit] = {above: EXACT.multiply(rate, _US_SURCHARGE) for above, rate in rates[unit].items()}
    longest = (tokens for pattern, tokens in _LONGEST_OUTPUTS.items() if re.match(f"(ft:)?({pattern})", model.id))
    return Price(rates, model.context_window, next(longest, model.context_window))


def _rates(price: Decimal | TieredPrices, per: int) -> dict[int, Decimal]:
    steps = {0: price} if isinstance(price, Decimal) else {0: price.base} | {t.start: t.price for t in price.tiers}
    return {above: EXACT.divide(rate, per) for above, rate in steps.items()}


def _own(model: str, terms: object) -> Price | str:
    """Check one entry of `prices`."""
    where = f"prices[{model!r}]"
    if isinstance(terms, str) and _find("", terms, get_snapshot().timestamp):
        return terms
    if not isinstance(terms, Mapping):
        raise InvalidInput(
            f'{where} must be a listed model\'s name, or be like {{"input": "0.15", "output": "0.60"}};'
            f" {brief(terms)} is neither."
        )
    for name in terms:
        if name not in _LISTED_AS and name not in _SIZES:
            raise InvalidInput(f"{where} has {brief(name)}, which is not one of {', '.join([*_LISTED_AS, *_SIZES])}.")
    if "input" not in terms:
        raise InvalidInput(f"{where} needs 'input', in dollars for a million tokens.")
    rates = {
        unit: _rates(to_amount(terms[unit], f"{where}[{unit!r}]"), 1 if unit in FEES else 10**6)
        for unit in _LISTED_AS
        if unit in terms
    }
    return Price(rates, *(_size(terms.get(name), f"{where}[{name!r}]") for name in _SIZES))


def _size(value: Any, name: str) -> int | None:
    if value is None or (type(value) is int and value > 0):
        return value
    raise InvalidInput(f"{name} must be a whole number of tokens above 0, not {brief(value)}.")
