"""The two things for which LiteLLM has no callback: routes that call no hook, and the proxy's stop."""

import asyncio
import logging
from contextlib import suppress
from importlib.metadata import version

from litellm.integrations.custom_logger import CustomLogger
from litellm.litellm_core_utils.logging_worker import GLOBAL_LOGGING_WORKER
from litellm.proxy import proxy_server
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from holdkeeper.errors import Unavailable
from holdkeeper.llm.litellm import TESTED_VERSION
from holdkeeper.llm.litellm.callbacks import Hook
from holdkeeper.llm.litellm.refusals import route_refusal
from holdkeeper.llm.litellm.settings import Settings

_log = logging.getLogger("holdkeeper")

_ROUTES_WITHOUT_HOOKS = (
    "/queue/chat/completions",
    *("/threads/{thread_id}/runs", "/v1/threads/{thread_id}/runs"),
    *("/rag/ingest", "/v1/rag/ingest", "/rag/query", "/v1/rag/query"),
    "/usage/ai/chat",
)
_LAST_REPORTS_SECONDS = 10


def install() -> Hook:
    settings = Settings.from_environment()
    # A callback that LiteLLM does not know would never be made, and calls would go unmetered.
    if unknown := [name for name in vars(Hook) if name.startswith("async_") and not hasattr(CustomLogger, name)]:
        raise ImportError(f"it has no {', '.join(unknown)}")
    if not (installed := version("litellm")).startswith(f"{TESTED_VERSION}."):
        _log.warning(
            "The hook is tested with LiteLLM %s, not %s. Check that calls are charged.", TESTED_VERSION, installed
        )
    hook = Hook(settings)
    for path in _ROUTES_WITHOUT_HOOKS:
        if not settings.lets_through(path):
            _refuse(path)
    _close_at_stop(hook)
    return hook


def _refuse(path: str) -> None:
    async def refuse(request: Request) -> JSONResponse:
        error = {"message": route_refusal(path).detail, "type": "invalid_request_error", "param": None, "code": "402"}
        return JSONResponse({"error": error}, 402)

    proxy_server.app.router.routes.insert(0, Route(path, refuse, methods=["POST"], include_in_schema=False))


def _close_at_stop(hook: Hook) -> None:
    """The ledger's own exit handler never runs, since uvicorn ends its process with the signal that stopped it."""
    shut_down = proxy_server.proxy_shutdown_event

    async def close_and_shut_down(*args: object, **kwargs: object) -> None:
        try:
            with suppress(TimeoutError):  # the costs of the last streams may be in this queue
                await asyncio.wait_for(GLOBAL_LOGGING_WORKER.flush(), _LAST_REPORTS_SECONDS)
            await hook.close()
        except Unavailable as error:
            _log.error("The proxy is stopping with costs unsent. %s", error)
        finally:
            await shut_down(*args, **kwargs)

    proxy_server.proxy_shutdown_event = close_and_shut_down
