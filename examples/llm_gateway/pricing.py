"""What a call costs, in dollars: at worst, so far, and in the end."""

from decimal import Decimal

from chat import Chat
from genai_prices import Usage, calc_price, extract_usage
from openai.types import CompletionUsage

# Room for what the provider wraps round a prompt, such as its preamble for tools.
HIDDEN_PROMPT_TOKENS = 256
TYPICAL_BYTES_PER_TOKEN = 4


def price(model: str, usage: Usage) -> Decimal:
    return calc_price(usage, model, provider_id="openai").total_price


def is_priced_by_tokens(model: str) -> bool:
    """False for unknown models, for those that write no text, and for those that pay for searches too."""
    try:
        return price(model, Usage(output_tokens=1)) > 0 and "search" not in model.lower()
    except LookupError:
        return False


def prompt_bytes(chat: Chat) -> int:
    return len(chat.model_dump_json(include={"messages", "tools", "response_format"}, exclude_none=True).encode())


def worst_case(chat: Chat) -> Decimal:
    """Every byte is a token, every choice runs to its limit, and the prompt is cached if that is dearer."""
    prompt = prompt_bytes(chat) + HIDDEN_PROMPT_TOKENS
    output = chat.choices * chat.output_limit
    return max(
        price(chat.model, Usage(input_tokens=prompt, cache_write_tokens=written, output_tokens=output))
        for written in (0, prompt)
    )


def typical_prompt_tokens(chat: Chat) -> int:
    return prompt_bytes(chat) // TYPICAL_BYTES_PER_TOKEN


def billed(model: str, usage: CompletionUsage) -> Decimal:
    """The provider's own count, with cached tokens at their own price."""
    counted = extract_usage({"model": model, "usage": usage.to_dict()}, provider_id="openai", api_flavor="chat")
    return price(model, counted.usage)
