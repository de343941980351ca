"""What a request can reach with its key."""

import copy
from collections import OrderedDict
from typing import Annotated, Self
from uuid import UUID

from fastapi import Security
from fastapi.security import HTTPBearer

from holdkeeper.client.ledger import AsyncLedger
from holdkeeper.client.steps import Change, Steps
from holdkeeper.client.tickets import SETTINGS
from holdkeeper.db.results import Result
from holdkeeper.keys import Key
from holdkeeper.model import Hold
from holdkeeper.server.readers import Readers
from holdkeeper.server.scope import Scope, unknown_hold
from holdkeeper.values import to_hold_id

_MOST_REMEMBERED_HOLDS = 50_000


class KeyLedger(AsyncLedger):
    """A ledger that can act under a key's name and within its prefixes."""

    _prefixes: tuple[str, ...] = ()

    def acting_as(self, key: Key) -> Self:
        """The copy shares this one's connections and batches."""
        acting = copy.copy(self)
        acting._actor, acting._prefixes = f"key:{key.name}", key.prefixes
        return acting

    def _change(self, change: Change) -> Steps[Result]:
        op = change.call["op"]
        if op == "reserve":
            # A client that got a 503 may not repeat it until its hold has expired, and so used up its reference.
            change.withdraws_on_failure = True
        elif self._prefixes and op in SETTINGS:
            change.call["prefixes"] = self._prefixes
        elif self._prefixes and op == "adjust":
            change.call["terms"] = {"prefixes": self._prefixes}
        return super()._change(change)


class HoldTenants:
    """The tenants of recent holds. A hold's tenant never changes, so this spares a key with prefixes a read."""

    def __init__(self) -> None:
        self._by_id: OrderedDict[int, str] = OrderedDict()

    def get(self, id: UUID) -> str | None:
        return self._by_id.get(id.int)

    def remember(self, hold: Hold) -> None:
        self._by_id[hold.id.int] = hold.tenant
        if len(self._by_id) > _MOST_REMEMBERED_HOLDS:
            self._by_id.popitem(last=False)


class Access:
    def __init__(self, key: Key, ledger: KeyLedger, readers: Readers, hold_tenants: HoldTenants) -> None:
        self.key = key
        self.scope = Scope(key.prefixes)
        self.ledger = ledger.acting_as(key)
        self.readers = readers
        self.hold_tenants = hold_tenants

    async def hold(self, id: UUID | str) -> Hold:
        hold_id = to_hold_id(id)
        hold = await self.ledger.get(hold_id)
        if hold is None or hold.tenant not in self.scope:
            raise unknown_hold(hold_id)
        return hold

    async def own_hold(self, id: str) -> UUID:
        """The id, once it is sure that it is not that of an outside hold."""
        hold_id = to_hold_id(id)
        if self.scope.is_limited:
            tenant = self.hold_tenants.get(hold_id)
            if tenant is None or tenant not in self.scope:
                self.hold_tenants.remember(await self.hold(hold_id))
        return hold_id


# The first parameter of each route that needs a key.
Keyed = Annotated[Access, Security(HTTPBearer(scheme_name="key", description="From `holdkeeper key create`."))]
