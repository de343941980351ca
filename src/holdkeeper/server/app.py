"""Handle a request: find its route, read its body, check its key, call the route, and reply."""

import asyncio
import time
from functools import cached_property
from typing import Any

from starlette.types import Receive, Scope, Send

from holdkeeper.client.outbox_entry import COSTS
from holdkeeper.daemon.logs import log
from holdkeeper.errors import HoldkeeperError
from holdkeeper.server import budget_routes, hold_routes, list_routes, openapi
from holdkeeper.server.access import Access
from holdkeeper.server.connection import Connection, HungUp
from holdkeeper.server.keyring import Keyring
from holdkeeper.server.problems import Problem, database_problem, overloaded
from holdkeeper.server.replies import Health, encode
from holdkeeper.server.routing import Route, Router
from holdkeeper.server.traffic import HUNG_UP, Traffic
from holdkeeper.server.unchecked_costs import Cost, UncheckedCosts, reached_ledger

ROUTES = [*hold_routes.routes, *budget_routes.routes, *list_routes.routes]

# The requests in flight may weigh this much together: about 2,000 small ones, or 60 of the largest.
_MOST_LOAD_BYTES = 4 << 20
_REQUEST_BYTES = 2048  # what each weighs beside its body
_MOST_UNREAD_BYTES = 64 << 20  # beyond that, no large reply is sent
_LARGE_REPLY_BYTES = 32 << 10

_JSON_HEADERS = b"content-type: application/json\r\n"


class App:
    def __init__(self, keyring: Keyring, unchecked_costs: UncheckedCosts, traffic: Traffic) -> None:
        self._unchecked_costs = unchecked_costs
        self._keyring = keyring
        self._traffic = traffic
        self._load_bytes = 0
        self._routes = [
            *ROUTES,
            Route("GET", "/healthz", "no key", self.health),
            Route("GET", "/openapi.json", "no key", self.get_openapi),
        ]
        self._router = Router(self._routes)

    async def health(self) -> Health:
        """Whether this server has heard from the database in the last 5 seconds."""
        if not self._keyring.is_trusted:
            raise Problem("unavailable", "The server cannot read the database; its log says why.")
        return {"healthy": True}

    async def get_openapi(self) -> dict[str, Any]:
        """This document."""
        return self._document

    @cached_property
    def _document(self) -> dict[str, Any]:
        return openapi.describe(self._routes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.monotonic()
        connection: Connection = scope["state"]["connection"]  # which takes the place of `receive` and `send`
        operation, access = "none", None
        status, code, cause, headers = 200, "ok", None, _JSON_HEADERS
        try:
            route, segment = self._router.find(scope["method"], scope["raw_path"])
            operation, query = route.operation, scope["query_string"]
            body = await connection.read_body()
            if route.needs == "no key":
                reply = encode(await route.endpoint(**route.arguments(segment, query, body)))
            else:
                access = await self._keyring.admit(connection.authorization)
                self._check(route, access)
                reply = encode(await self._call(route, access, connection, route.arguments(segment, query, body), body))
            if route.method == "GET" and len(reply) > _LARGE_REPLY_BYTES:
                _check_room_for_reply(connection)
        except HungUp:
            status, code, reply = HUNG_UP, "hung_up", b""
        except Exception as error:
            problem, cause = _problem_for(error, access)
            if cause and operation in COSTS and not query:
                self._keep_if_unchecked(error, connection.authorization, route, segment, body)
            status, code, headers, reply = problem.status, problem.code, problem.headers, problem.body()
        key_name = access.key.name if access else None
        self._traffic.count(operation, status, code, key_name, cause, time.monotonic() - started)
        connection.reply(status, headers, reply)

    def _check(self, route: Route, access: Access) -> None:
        if route.needs != "any key" and access.key.can not in (route.needs, "manage"):
            raise Problem("forbidden", f"This needs a key that can {route.needs}, and this one can {access.key.can}.")
        # Costs and renewals are for work that has begun, so they are turned away last.
        most_bytes = 2 * _MOST_LOAD_BYTES if route.needs == "spend" and not route.is_estimate else _MOST_LOAD_BYTES
        if self._load_bytes >= most_bytes:
            raise overloaded()

    def _keep_if_unchecked(
        self, error: Exception, authorization: bytes, route: Route, segment: bytes, body: bytes
    ) -> None:
        access = self._keyring.last_known(authorization)
        if access and access.key.can in (route.needs, "manage") and not reached_ledger(route, error):
            self._unchecked_costs.keep(Cost(access, route, segment, body))

    async def _call(
        self, route: Route, access: Access, connection: Connection, arguments: dict[str, Any], body: bytes
    ) -> object:
        """An estimate is cancelled if its client hangs up. Any other call goes on.

        The ledger then withdraws a hold that nobody has learnt of, and frees its reference.
        """
        if route.is_estimate:
            if connection.is_lost:
                raise HungUp
            connection.task_to_cancel = asyncio.current_task()
        self._load_bytes += _REQUEST_BYTES + len(body)
        try:
            return await route.endpoint(access, **arguments)
        except asyncio.CancelledError:
            if connection.is_lost:
                raise HungUp from None
            raise
        finally:
            self._load_bytes -= _REQUEST_BYTES + len(body)
            connection.task_to_cancel = None


def _check_room_for_reply(connection: Connection) -> None:
    if connection.all_unread_bytes() > _MOST_UNREAD_BYTES:
        raise overloaded()


def _problem_for(error: Exception, access: Access | None) -> tuple[Problem, str | None]:
    """The reply, and for a failure of the database, its cause, which only the log may show."""
    if isinstance(error, Problem):
        return error, None
    if isinstance(error, HoldkeeperError):
        refusal = access and access.scope.problem_for(error)
        return (refusal, None) if refusal else (database_problem(error), str(error))
    log.error("request_failed", exc_info=error)
    return Problem("internal_error", "The server has a fault, which its log describes."), None
