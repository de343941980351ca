"""`metered_client`: an HTTP client that puts each call to a model inside a hold."""

import logging
from collections.abc import Callable, Collection, Mapping
from reprlib import repr as brief
from typing import Any, overload

import httpx2

from holdkeeper.client.ledger import AsyncLedger, Ledger
from holdkeeper.errors import HoldkeeperError, InvalidInput
from holdkeeper.llm.bodies import AsyncBody, Body
from holdkeeper.llm.bounds import Kind
from holdkeeper.llm.call import Call, plan_call
from holdkeeper.llm.conversations import Conversations
from holdkeeper.llm.prices import PriceList, Prices
from holdkeeper.llm.refusals import refusal
from holdkeeper.llm.routes import kind_of
from holdkeeper.llm.tracing import Trace
from holdkeeper.model import Duration
from holdkeeper.values import to_metadata, to_tenants, to_text, to_timeout

_log = logging.getLogger("holdkeeper")

Tenant = str | Callable[[], str]
Also = Collection[str] | Callable[[], Collection[str]]

# Those of both SDKs' own clients.
_DEFAULT_OPTIONS = {
    "timeout": httpx2.Timeout(600, connect=5),
    "limits": httpx2.Limits(max_connections=1000, max_keepalive_connections=100),
    "follow_redirects": True,
}


@overload
def metered_client(
    ledger: Ledger,
    tenant: Tenant,
    *,
    also: Also = (),
    metadata: Mapping[str, Any] | None = None,
    prices: Prices | None = None,
    ttl: Duration = 15,
    **options: Any,
) -> httpx2.Client: ...


@overload
def metered_client(
    ledger: AsyncLedger,
    tenant: Tenant,
    *,
    also: Also = (),
    metadata: Mapping[str, Any] | None = None,
    prices: Prices | None = None,
    ttl: Duration = 15,
    **options: Any,
) -> httpx2.AsyncClient: ...


def metered_client(
    ledger: Ledger | AsyncLedger,
    tenant: Tenant,
    *,
    also: Also = (),
    metadata: Mapping[str, Any] | None = None,
    prices: Prices | None = None,
    ttl: Duration = 15,
    **options: Any,
) -> httpx2.Client | httpx2.AsyncClient:
    """An `http_client` for OpenAI's or Anthropic's SDK that reserves each call's worst case, and settles its cost.

    `tenant` and `also` may be functions, which are asked at each request. `options` go to the httpx2 client.
    """
    terms = _Terms(tenant, also, metadata, prices, ttl)
    if isinstance(ledger, Ledger):
        return MeteredClient(ledger, terms, _DEFAULT_OPTIONS | options)
    if isinstance(ledger, AsyncLedger):
        return AsyncMeteredClient(ledger, terms, _DEFAULT_OPTIONS | options)
    raise InvalidInput(f"ledger must be a Ledger or an AsyncLedger, not {type(ledger).__name__}.")


class _Terms:
    """Who pays for a client's calls, and at what prices."""

    def __init__(
        self, tenant: Tenant, also: Also, metadata: Mapping[str, Any] | None, prices: Prices | None, ttl: Duration
    ) -> None:
        self._tenant = tenant if callable(tenant) else to_text(tenant, "tenant")
        self._also = also if callable(also) else to_tenants(also)
        copy = to_metadata({} if metadata is None else metadata)
        if not isinstance(copy, dict):
            raise InvalidInput(f"metadata must be a JSON object, not {brief(metadata)}.")
        self._metadata = copy
        self._ttl = to_timeout(ttl, "ttl")
        self.longest_unread = 2 * self._ttl
        self._prices = PriceList(prices)
        self._conversations = Conversations()

    def plan(self, kind: Kind, request: httpx2.Request) -> Call | None:
        return plan_call(kind, request, self._prices, self._conversations)

    def hold_arguments(self, call: Call) -> dict[str, Any]:
        return {
            "tenant": _value_of(self._tenant, "tenant"),
            "amount": call.worst_case,
            "also": _value_of(self._also, "also"),
            "metadata": self._metadata | {"model": call.model},
            "ttl": self._ttl,
        }


def _value_of(source: object, name: str) -> object:
    try:
        return source() if callable(source) else source
    except Exception as error:  # an SDK would take it for a failed connection, and retry
        _log.exception("The function given as `%s` raised, so a call to a model is not sent.", name)
        raise InvalidInput(f"The function given as `{name}` raised {type(error).__name__}.") from error


class MeteredClient(httpx2.Client):
    """Meters in `send`, above the transports, so that it makes no difference which of them a request takes."""

    def __init__(self, ledger: Ledger, terms: _Terms, options: Mapping[str, Any]) -> None:
        super().__init__(**options)
        self._ledger, self._terms = ledger, terms

    def send(self, request: httpx2.Request, *, stream: bool = False, **options: Any) -> httpx2.Response:
        trace = Trace(request.extensions.get("trace"))
        request.extensions = {**request.extensions, "trace": trace.blocking}
        try:
            body = self._reserve(request)
        except HoldkeeperError as error:
            return refusal(request, error)
        if body is None:
            return super().send(request, stream=stream, **options)

        try:
            with trace.telling(body.note):
                answer = super().send(body.call.request, stream=True, **options)
        except BaseException:
            body.end(is_billed=trace.awaits_reply)
            raise
        if answer.is_success:
            answer = body.wrap(answer)
        else:
            body.end(is_billed=False)
        if not stream:
            try:
                answer.read()
            finally:
                answer.close()
        return answer

    def _reserve(self, request: httpx2.Request) -> Body | None:
        if kind := kind_of(request):
            request.read()
            if call := self._terms.plan(kind, request):
                block = self._ledger.hold(**self._terms.hold_arguments(call))
                return Body(call, block.start(deadline=self._terms.longest_unread))
        return None


class AsyncMeteredClient(httpx2.AsyncClient):
    """`MeteredClient`, awaited."""

    def __init__(self, ledger: AsyncLedger, terms: _Terms, options: Mapping[str, Any]) -> None:
        super().__init__(**options)
        self._ledger, self._terms = ledger, terms

    async def send(self, request: httpx2.Request, *, stream: bool = False, **options: Any) -> httpx2.Response:
        trace = Trace(request.extensions.get("trace"))
        request.extensions = {**request.extensions, "trace": trace.awaited}
        try:
            body = await self._reserve(request)
        except HoldkeeperError as error:
            return refusal(request, error)
        if body is None:
            return await super().send(request, stream=stream, **options)

        try:
            with trace.telling(body.note):
                answer = await super().send(body.call.request, stream=True, **options)
        except BaseException:
            await body.end(is_billed=trace.awaits_reply)
            raise
        if answer.is_success:
            answer = body.wrap(answer)
        else:
            await body.end(is_billed=False)
        if not stream:
            try:
                await answer.aread()
            finally:
                await answer.aclose()
        return answer

    async def _reserve(self, request: httpx2.Request) -> AsyncBody | None:
        if kind := kind_of(request):
            await request.aread()
            if call := self._terms.plan(kind, request):
                block = self._ledger.hold(**self._terms.hold_arguments(call))
                return AsyncBody(call, await block.start(deadline=self._terms.longest_unread))
        return None
