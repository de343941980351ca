"""Who is answered, and with which headers.

The token is the first part of every path. A cookie would also go to every other port of this host.
"""

from functools import partial
from secrets import compare_digest

from starlette.applications import Starlette
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import PlainTextResponse
from starlette.routing import Mount
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from holdkeeper.db.connection import Database
from holdkeeper.errors import HoldkeeperError
from holdkeeper.web.routes import ROUTES, error_page

_QUERY_SECONDS = 30
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
}
_REFUSAL = PlainTextResponse("Open the whole address that `holdkeeper ui` printed. It is new at each start.\n", 403)


def support_page(database_url: str | None, token: str) -> ASGIApp:
    pages = Starlette(
        routes=[Mount(f"/{token}", routes=ROUTES)],
        exception_handlers=dict.fromkeys((HoldkeeperError, HTTPException), error_page),
    )
    # A connection for each request and no retry: an outage shows at once, and so does its end.
    pages.state.open_database = partial(Database, database_url, timeout=_QUERY_SECONDS, retry=False)

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        offered = scope["raw_path"].removeprefix(b"/").partition(b"/")[0]
        answer = pages if compare_digest(offered, token.encode()) else _REFUSAL
        await answer(scope, receive, send_with_headers)

    return guarded
