"""The callbacks that LiteLLM's proxy makes for a request. Each attempt at a model has its own hold."""

import asyncio
import hashlib
import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any
from weakref import WeakValueDictionary

from litellm.integrations.custom_logger import CustomLogger

from holdkeeper.client.ledger import AsyncLedger
from holdkeeper.errors import HoldkeeperError
from holdkeeper.llm.bounds import Json, Kind
from holdkeeper.llm.litellm.attempt import Attempt
from holdkeeper.llm.litellm.deployment import Deployment
from holdkeeper.llm.litellm.refusals import FREE_CALLS, Refusal, refusal_for, refuse_overrides, route_refusal
from holdkeeper.llm.litellm.settings import BUDGETS, UNMETERED, Settings

_KINDS: dict[str, Kind] = {
    "acompletion": "chat",
    "aresponses": "responses",
    "anthropic_messages": "messages",
    "aembedding": "embeddings",
}
# Notes go out with each renewal, at a third of this, so a proxy that is killed loses at most 5 s of a stream.
_TTL_SECONDS = 15


@dataclass
class _Request:
    call_type: str
    call_id: str
    caller: dict[str, str | None]  # the values for the budgets' names
    attempt: Attempt | None = None  # the latest, unless it needs no hold
    refusal: Refusal | None = None  # of the latest attempt
    was_admitted: bool = False


class Hook(CustomLogger):  # type: ignore[misc]  # LiteLLM is not installed where the types are checked
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._settings = settings
        self._ledger = AsyncLedger()
        self._by_token: WeakValueDictionary[str, _Request] = WeakValueDictionary()

    async def async_pre_call_hook(
        self, user_api_key_dict: Any, cache: object, data: dict[str, Any], call_type: str
    ) -> None:
        """A request has been authenticated."""
        if call_type not in _KINDS or "litellm_logging_obj" not in data:
            route = user_api_key_dict.request_route or call_type
            if FREE_CALLS.fullmatch(call_type) or self._settings.lets_through(route):
                return
            raise route_refusal(route)
        refuse_overrides(data)
        _ask_for_usage(data, call_type)
        self._track(_Request(call_type, data["litellm_call_id"], _caller(user_api_key_dict, data)), data)

    def _track(self, request: _Request, data: dict[str, Any]) -> _Request:
        # A client can choose its call id and its metadata, so neither may lead to a hold. LiteLLM makes a logging
        # object for each request. The callbacks that do not get it use a token that stays inside the proxy.
        token = data["proxy_server_request"]["holdkeeper"] = secrets.token_hex(16)
        data["litellm_logging_obj"].holdkeeper_request = self._by_token[token] = request
        return request

    async def async_pre_call_deployment_hook(self, kwargs: dict[str, Any], call_type: Any) -> None:
        """A model has been chosen: at first, for a retry, as a fallback, or for the next turn of a tool loop."""
        if call_type is None or call_type.value not in _KINDS:
            return
        request = _request_of(kwargs) or await self._next_turn(kwargs, call_type.value)
        # Another type of call is the same attempt, which LiteLLM is translating for the provider.
        if request is None or call_type.value != request.call_type:
            return
        if request.attempt:
            await request.attempt.end_unreported()
        if request.was_admitted or not request.refusal:  # a request that was refused outright gets no fallback
            request.attempt = None
            try:
                request.attempt = await self._reserve(request, kwargs)
            except Refusal as refusal:
                request.refusal = refusal
            else:
                request.refusal, request.was_admitted = None, True
        if request.refusal:
            # The router would retry a 503, and would rest the model for all users after a 402.
            # `async_post_call_failure_hook` gives the client the true status.
            raise Refusal(request.refusal.detail, 400)

    async def _next_turn(self, kwargs: dict[str, Any], call_type: str) -> _Request | None:
        """When LiteLLM runs a tool itself, it calls the model again under a new logging object."""
        if not (earlier := self._logged_request(kwargs, kwargs)):
            return None
        if earlier.attempt:
            await earlier.attempt.end_unreported()  # LiteLLM would report this turn's answer for that one too
        own_copy = {"proxy_server_request": dict(kwargs["proxy_server_request"])}  # for this turn's token
        kwargs |= own_copy
        kwargs["litellm_logging_obj"].litellm_params |= own_copy
        return self._track(_Request(call_type, earlier.call_id, earlier.caller), kwargs)

    async def _reserve(self, request: _Request, kwargs: Json) -> Attempt | None:
        deployment = Deployment(_KINDS[request.call_type], kwargs)
        model = deployment.name
        if not (budgets := self._settings.budgets(request.caller | {"model": model})):
            raise Refusal(f"This request has no budget, since it lacks a value for each of the names in {BUDGETS}.")
        if deployment.is_free:
            return None
        if not deployment.has_price:
            if self._settings.lets_through(model):
                return None
            raise Refusal(f"The model {model!r} has no price. The operator can give it one, or name it in {UNMETERED}.")
        try:
            bounds = deployment.bounds()
            hold = self._ledger.hold(
                budgets[0], deployment.worst_case(bounds), ttl=_TTL_SECONDS, also=budgets[1:], metadata={"model": model}
            )
            await hold.start(deadline=self._settings.deadline_seconds)
        except HoldkeeperError as error:
            raise refusal_for(error) from None
        return Attempt(hold, deployment, bounds, kwargs["litellm_logging_obj"].model_call_details)

    def log_post_api_call(self, kwargs: Json, response_obj: object, start_time: object, end_time: object) -> None:
        """A provider has answered, and LiteLLM has yet to read the answer."""
        if attempt := self._logged_attempt(kwargs):
            attempt.raw_reply = kwargs.get("original_response")

    async def async_post_call_success_deployment_hook(self, request_data: Json, response: Any, call_type: Any) -> None:
        """A model has given a whole answer. It is paid for, even if a guardrail or a fallback then replaces it."""
        if attempt := _attempt_of(request_data):
            cost = request_data["litellm_logging_obj"].response_cost_calculator(response, cache_hit=False)
            await attempt.settle(cost, response)

    async def async_post_call_failure_deployment_hook(
        self, request_data: Json, exception: Exception, call_type: object, fallback_depth: int | None = None
    ) -> None:
        """A call of a model has failed. For a later turn of a tool loop, no other callback says so."""
        if attempt := _attempt_of(request_data):
            await attempt.end_unreported()

    async def async_post_call_streaming_iterator_hook(
        self, user_api_key_dict: object, response: AsyncIterator[object], request_data: Json
    ) -> AsyncIterator[object]:
        """A stream is on its way to the client. A fallback may still take it over."""
        may_read_on = False
        try:
            async for chunk in response:
                if attempt := _attempt_of(request_data):
                    attempt.note(chunk)
                yield chunk
        except (GeneratorExit, asyncio.CancelledError):
            # The client has left. LiteLLM reads some streams to their end all the same, so they keep their holds.
            may_read_on = hasattr(response, "outlive_consumer_until_settled")
            raise
        finally:
            if (attempt := _attempt_of(request_data)) and not may_read_on:
                attempt.end_unless_reported()

    async def async_logging_hook(self, kwargs: Json, result: object, call_type: str) -> tuple[Json, object]:
        """A stream is over, or the cache has answered. `no-log` would skip `async_log_success_event`, but not this."""
        if attempt := self._logged_attempt(kwargs):
            if kwargs.get("cache_hit"):
                # A whole answer may be logged after a fallback has replaced it, whose cost must still count.
                await attempt.end(Decimal(0) if kwargs.get("stream") else None)
            elif reply := kwargs.get("async_complete_streaming_response"):
                await attempt.settle(kwargs.get("response_cost"), reply)
        return kwargs, result

    async def async_post_call_failure_hook(
        self, request_data: Json, original_exception: Any, user_api_key_dict: object, traceback_str: str | None = None
    ) -> None:
        """A request has failed for good, perhaps in mid-stream."""
        if not (request := self._request_with_token(request_data)):
            return
        if request.attempt:
            await request.attempt.end_unreported(request_data.get("response_cost"))
        if refusal := request.refusal:
            # After a refused fallback, this is the first model's error. /v1/messages ignores one that is returned.
            original_exception.status_code, original_exception.headers = refusal.status_code, refusal.headers
            original_exception.message = original_exception.detail = refusal.detail
            original_exception.type = None  # so that it follows from the status

    async def close(self) -> None:
        """End every block, and send every cost."""
        attempts = [request.attempt for request in self._by_token.values() if request.attempt]
        await asyncio.gather(*(attempt.end() for attempt in attempts))
        await self._ledger.close()

    def _logged_attempt(self, record: Json) -> Attempt | None:
        request = self._logged_request(record, record.get("litellm_params") or {})
        return request.attempt if request else None

    def _logged_request(self, record: Json, params: Json) -> _Request | None:
        request = self._request_with_token(params)
        # A guardrail's own call of a model may carry a copy of the token.
        return request if request and request.call_id == record.get("litellm_call_id") else None

    def _request_with_token(self, data: Json) -> _Request | None:
        match data:  # a request that failed to authenticate is still as its client wrote it
            case {"proxy_server_request": {"holdkeeper": str(token)}}:
                return self._by_token.get(token)
        return None


def _request_of(data: Json) -> _Request | None:
    """None for a call that the proxy makes for itself, or on a route that is let through."""
    return getattr(data.get("litellm_logging_obj"), "holdkeeper_request", None)


def _attempt_of(data: Json) -> Attempt | None:
    request = _request_of(data)
    return request.attempt if request else None


def _ask_for_usage(data: dict[str, Any], call_type: str) -> None:
    """Under some settings LiteLLM lets a client decline the usage, and would then not see its reasoning tokens."""
    options = data.get("stream_options")
    if call_type == "acompletion" and isinstance(options, dict) and not options.get("include_usage"):
        data |= {"stream_options": options | {"include_usage": True}, "_litellm_strip_stream_usage": True}


def _caller(auth: Any, data: Json) -> dict[str, str | None]:
    key = auth.api_key
    # LiteLLM hashes its own keys, but may leave one that `custom_auth` accepted as it was sent.
    sent = " ".join(data["secret_fields"]["raw_headers"].values()).split()
    if key and not auth.via_virtual_key and key not in map(_digest, sent):
        key = _digest(key)
    return {"user_id": auth.user_id, "team_id": auth.team_id, "end_user": auth.end_user_id, "key": key}


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()
