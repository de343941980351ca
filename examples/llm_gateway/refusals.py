"""Errors in the form that OpenAI's clients understand."""

import logging
from typing import Any

import openai
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from pydantic import ValidationError

from holdkeeper import Blocked, OverBudget, Unavailable, UnknownTenant

log = logging.getLogger("gateway")


class UnknownModel(Exception):
    pass


def error_body(code: str, message: str, **details: object) -> dict[str, Any]:
    return {"error": {"type": code, "code": code, "message": message, **details}}


def refuse(status: int, code: str, message: str, **details: object) -> JSONResponse:
    # Left alone, the client would retry a 429, and a budget does not refill in a second.
    headers = {"x-should-retry": "false"} if status < 500 else {}
    return JSONResponse(error_body(code, message, **details), status, headers)


async def explain(request: Request, error: Exception) -> JSONResponse:
    match error:
        case Blocked():  # a kind of OverBudget, so it comes first
            return refuse(403, "budget_blocked", str(error), budget=error.tenant)
        case OverBudget():
            names = ("requested", "cap", "spent", "held", "available")
            numbers = {name: f"{getattr(error, name).normalize():f}" for name in names}
            resets_at = error.resets_at and error.resets_at.isoformat()
            details = {"budget": error.tenant, "period": error.period, "resets_at": resets_at, **numbers}
            return refuse(429, "insufficient_quota", str(error), **details)
        case UnknownTenant():
            return refuse(401, "invalid_api_key", "This API key is not known.")
        case UnknownModel():
            return refuse(404, "model_not_found", f"The model {error} has no price by tokens alone.")
        case ValidationError():
            first = error.errors()[0]
            param = ".".join(map(str, first["loc"])) or "body"
            return refuse(400, "invalid_request_error", f"{param}: {first['msg']}", param=param)
        case Unavailable():
            log.warning("The ledger failed: %s", error)
            return refuse(503, "ledger_unavailable", "The budget cannot be checked just now.")
        case openai.APIStatusError(status_code=400 | 404 | 422 | 429):
            return JSONResponse({"error": error.body}, error.status_code)
    # The provider's other errors are not the caller's business, and may quote the gateway's own key.
    log.warning("The provider failed: %s", type(error).__name__)
    return refuse(502, "provider_error", "The provider failed.")


def explain_errors(app: FastAPI) -> None:
    for kind in (OverBudget, UnknownTenant, UnknownModel, ValidationError, Unavailable, openai.APIError):
        app.add_exception_handler(kind, explain)
