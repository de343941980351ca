"""A call that is not sent, as an HTTP error that the provider's SDK raises at once."""

import json
import logging

import httpx2

from holdkeeper.errors import (
    REFUSAL_FIGURES,
    Blocked,
    HoldkeeperError,
    InvalidInput,
    OverBudget,
    Unavailable,
    UnknownTenant,
)
from holdkeeper.llm.bounds import Unbounded
from holdkeeper.llm.prices import Unpriced
from holdkeeper.llm.routes import UnmeteredRoute
from holdkeeper.values import json_default

_log = logging.getLogger("holdkeeper")

# Each kind of error comes before those that it is a kind of.
_ANSWERS: dict[type[HoldkeeperError], tuple[int, str]] = {
    Blocked: (402, "blocked"),
    OverBudget: (402, "over_budget"),
    UnknownTenant: (402, "unknown_tenant"),
    Unpriced: (402, "unpriced"),
    Unbounded: (402, "unbounded"),
    UnmeteredRoute: (402, "unmetered_route"),
    InvalidInput: (400, "invalid_input"),
    Unavailable: (503, "ledger_unavailable"),
    HoldkeeperError: (500, "ledger_error"),
}
_TYPES = {400: "invalid_request_error", 402: "billing_error"}


def refusal(request: httpx2.Request, error: HoldkeeperError) -> httpx2.Response:
    status, code = next(answer for kind, answer in _ANSWERS.items() if isinstance(error, kind))
    message = str(error)
    if isinstance(error, OverBudget) and error.available > 0:
        message += " That is the call's worst case, which a lower max_tokens, or this API's name for it, makes smaller."
    if status >= 500:  # its own words may name the database, and hosts pass these replies on
        _log.warning("A call to a model is not sent, because the ledger failed: %s", error)
        cause = "did not answer" if status == 503 else f"failed with {type(error).__name__}"
        message = f"The call was not sent, because the budget ledger {cause}. The log `holdkeeper` has the details."

    details = {"type": _TYPES.get(status, "api_error"), "code": code, "message": message}
    figures = {name: getattr(error, name) for name in REFUSAL_FIGURES if hasattr(error, name)}
    if "anthropic-version" in request.headers:
        body: dict[str, object] = {"type": "error", "error": details | figures}
    else:
        body = {"error": details | {"param": None} | figures}
    headers = {"content-type": "application/json", "x-should-retry": "false", "x-holdkeeper-refusal": code}
    return httpx2.Response(status, headers=headers, content=json.dumps(body, default=json_default), request=request)
