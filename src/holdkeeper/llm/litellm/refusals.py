"""What the hook refuses before a model is chosen, and how a refusal reaches the client."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from fastapi import HTTPException
from litellm.types.utils import CustomPricingLiteLLMParams

from holdkeeper.errors import HoldkeeperError, InvalidInput, OverBudget, UnknownTenant
from holdkeeper.llm.bounds import Json, Unbounded
from holdkeeper.llm.litellm.settings import UNMETERED

_log = logging.getLogger("holdkeeper")

# By LiteLLM's names for them: calls that read, cancel or delete, and uploads and moderation.
FREE_CALLS = re.compile(
    r"a(get|list|retrieve|cancel|delete)_.*|a(file|video|vector_store|vector_store_file)_"
    r"(list|retrieve|status|content|delete)|acreate_file|a?moderation|list_mcp_tools"
)

_OPERATORS_FIELDS = frozenset(
    {
        # These change the price, or send something other than what was priced.
        *CustomPricingLiteLLMParams.model_fields,
        *("base_model", "model_info", "custom_llm_provider", "user_config", "additional_drop_params"),
        *("model_id", "deployment_id", "context_window_fallback_dict", "complete_response"),
        # LiteLLM copies a request's unknown fields into the record from which it works out and reports the cost.
        *("cache_hit", "response_cost", "additional_response_cost", "combined_usage_object", "litellm_params"),
        *("async_complete_streaming_response", "has_dispatched_final_stream_success", "has_logged_async_success"),
        "standard_callback_dynamic_params",
    }
)
# Only some providers lay `extra_body` over the request, so it may add fields, but none of these, and replace none.
_TOP_LEVEL_FIELDS = ("stream", "stream_options", "max_tokens", "max_completion_tokens", "max_output_tokens")
_FALLBACK_FIELDS = ("fallbacks", "context_window_fallbacks", "content_policy_fallbacks")


class Refusal(HTTPException):
    """An error for the client, which LiteLLM puts in the format of the route."""

    def __init__(self, message: str, status: int = 402) -> None:
        super().__init__(status, message, {"retry-after": "1"} if status == 503 else None)


def refusal_for(error: HoldkeeperError) -> Refusal:
    if isinstance(error, OverBudget | UnknownTenant | Unbounded):
        return Refusal(str(error))
    if isinstance(error, InvalidInput):
        return Refusal(str(error), 400)
    _log.warning("A request was turned away, since nothing could be reserved. %s", error)
    return Refusal("The budget cannot be checked at the moment; try again soon.", 503)


def route_refusal(route: str) -> Refusal:
    return Refusal(f"{route} may cost money and is not metered. The proxy's operator can name it in {UNMETERED}.")


def refuse_overrides(request: Json) -> None:
    """Refuse the fields with which a client could have LiteLLM charge less, or call a model that has no hold."""
    extra_body, router_settings = request.get("extra_body") or {}, _mapping(request.get("router_settings_override"))
    if not isinstance(extra_body, Mapping):
        raise Refusal("`extra_body` must be an object.", 400)
    found = sorted(_OPERATORS_FIELDS.intersection(request))
    taken = {*request, *_TOP_LEVEL_FIELDS} - {"metadata"}  # which LiteLLM adds to every request
    found += [f"extra_body.{name}" for name in extra_body if name in taken]
    if found:
        raise Refusal(f"A metered request cannot set `{found[0]}`; leave it out.", 400)
    if not isinstance(request.get("stream"), bool | None):  # LiteLLM would stream, but not ask for the usage
        raise Refusal("`stream` must be true or false.", 400)
    if "," in str(request.get("model")):
        raise Refusal("A metered request names one model; send a request for each.", 400)
    if not all(_are_plain(holder.get(name)) for holder in (request, router_settings) for name in _FALLBACK_FIELDS):
        raise Refusal("A metered request's fallbacks can set only `model` and `messages`.", 400)


def _mapping(value: object) -> Json:
    return value if isinstance(value, Mapping) else {}


def _are_plain(fallbacks: Any) -> bool:
    """LiteLLM lays a fallback's fields over the request, after it has checked the request."""
    if not isinstance(fallbacks, list):
        return not fallbacks
    entries = [entry for entry in fallbacks if isinstance(entry, Mapping)]
    names_by_model = all(_is_list_of_names(value) for entry in entries for value in entry.values())
    return names_by_model or all(entry.keys() <= {"model", "messages"} for entry in entries)


def _is_list_of_names(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)
