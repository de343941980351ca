"""Costs that came while the database could not say whether their key may report them.

Their client may have left, so each is kept, and is checked and sent once the database is back. From then on it is the
ledger that keeps it.
"""

import asyncio
from typing import Any, NamedTuple

from holdkeeper.daemon.logs import log
from holdkeeper.db.results import REFUSALS
from holdkeeper.errors import HoldkeeperError, Unavailable
from holdkeeper.server.access import Access
from holdkeeper.server.keyring import Keyring
from holdkeeper.server.problems import Problem
from holdkeeper.server.routing import Route
from holdkeeper.server.traffic import FREE_TEXT

_MOST_BYTES = 64 << 20
_COST_BYTES = 512  # what each weighs beside its request
_MOST_AT_ONCE = 256
_PAUSE_SECONDS = 0.5


class Cost(NamedTuple):
    """The request's raw bytes, so that a client's repeat compares equal and is kept only once."""

    access: Access
    route: Route
    segment: bytes
    body: bytes

    @property
    def size(self) -> int:
        return _COST_BYTES + len(self.segment) + len(self.body)

    def arguments(self) -> dict[str, Any]:
        return self.route.arguments(self.segment, b"", self.body)

    def log_fields(self) -> dict[str, Any]:
        arguments = self.arguments()
        arguments |= arguments.pop("body")
        shown = {name: value for name, value in arguments.items() if name not in FREE_TEXT}
        return {"operation": self.route.operation, "key": self.access.key.name} | shown


class UncheckedCosts:
    def __init__(self, keyring: Keyring) -> None:
        self._keyring = keyring
        self._costs: dict[Cost, None] = {}  # in the order in which they came
        self._bytes = 0

    def keep(self, cost: Cost) -> None:
        try:
            fields = cost.log_fields()
        except Problem:  # it would be refused anyway
            return
        if cost in self._costs:
            return
        if self._bytes >= _MOST_BYTES:
            log.error("cost_not_recorded", **fields, error="Too many others are waiting for the database.")
        else:
            log.warning("cost_kept", **fields)  # in case this process is killed
            self._costs[cost] = None
            self._bytes += cost.size

    async def keep_sending(self) -> None:
        while True:
            await asyncio.sleep(_PAUSE_SECONDS)
            if self._costs and self._keyring.is_trusted:
                await self._send_all()

    async def close(self) -> None:
        """Try each a last time. Raise if any is left."""
        await self._send_all()
        for cost in self._costs:
            log.error("cost_not_recorded", **cost.log_fields(), error="The server ended before it could check the key.")
        if self._costs:
            raise Unavailable("Some costs could not be sent; the log has a line `cost_not_recorded` for each.")

    async def _send_all(self) -> None:
        """Stop once the database fails."""
        costs = list(self._costs)
        for start in range(0, len(costs), _MOST_AT_ONCE):
            some = costs[start : start + _MOST_AT_ONCE]
            if not self._keyring.is_trusted or not any(await asyncio.gather(*map(self._send, some))):
                return

    async def _send(self, cost: Cost) -> bool:
        """False if it is still unchecked."""
        try:
            self._keyring.require_live(cost.access)
            await cost.route.endpoint(cost.access, **cost.arguments())
        except Exception as error:
            if isinstance(error, (Problem, *REFUSALS)):
                log.error("cost_not_recorded", **cost.log_fields(), error=str(error))
            elif not reached_ledger(cost.route, error):
                return False
        del self._costs[cost]
        self._bytes -= cost.size
        return True


def reached_ledger(route: Route, error: Exception) -> bool:
    """Whether it was the route's own call that failed, rather than a read before it."""
    return isinstance(error, HoldkeeperError) and error.operation == route.operation
