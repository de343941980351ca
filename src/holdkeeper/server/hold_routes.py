"""The routes of one hold."""

from holdkeeper.model import Hold
from holdkeeper.server.access import Keyed
from holdkeeper.server.bodies import Progress, Refund, Release, Reserve, Resize, Settle
from holdkeeper.server.fields import HoldId
from holdkeeper.server.problems import Code
from holdkeeper.server.routing import Routes

routes = Routes()

_USUAL_TTL_SECONDS = 60  # as a block's in Python
_OF_ESTIMATES: tuple[Code, ...] = ("over_budget", "blocked", "unknown_tenant", "hold_closed")


@routes.add("POST", "/v1/holds", "spend", *_OF_ESTIMATES, "conflict", is_estimate=True)
async def reserve(access: Keyed, body: Reserve) -> Hold:
    """Take a hold against all its budgets. A repeat gives the same hold, and renews it."""
    access.scope.require(body["tenant"], *body.get("also", ()))
    body.setdefault("ttl", _USUAL_TTL_SECONDS)
    hold = await access.ledger.reserve(**body)
    if access.scope.is_limited:
        access.hold_tenants.remember(hold)
    return access.scope.shown(hold)


@routes.add("GET", "/v1/holds/{id}", "any key", "unknown_hold")
async def get_hold(access: Keyed, id: HoldId) -> Hold:
    """The hold as it is now."""
    return access.scope.shown(await access.hold(id))


@routes.add("POST", "/v1/holds/{id}/heartbeat", "spend", "unknown_hold", "hold_closed")
async def heartbeat(access: Keyed, id: HoldId) -> Hold:
    """Set the lease to now plus its ttl."""
    return access.scope.shown(await access.ledger.heartbeat(await access.own_hold(id)))


@routes.add("POST", "/v1/holds/{id}/progress", "spend", "unknown_hold")
async def progress(access: Keyed, id: HoldId, body: Progress) -> Hold:
    """Charge the cost so far, and renew. `total` is cumulative, so a repeat or a lower one charges nothing."""
    return access.scope.shown(await access.ledger.progress(await access.own_hold(id), **body))


@routes.add("POST", "/v1/holds/{id}/resize", "spend", "unknown_hold", *_OF_ESTIMATES, is_estimate=True)
async def resize(access: Keyed, id: HoldId, body: Resize) -> Hold:
    """Change the estimate. Raising it needs room, like a reserve."""
    return access.scope.shown(await access.ledger.resize(await access.own_hold(id), **body))


@routes.add("POST", "/v1/holds/{id}/settle", "spend", "unknown_hold", "conflict")
async def settle(access: Keyed, id: HoldId, body: Settle) -> Hold:
    """State the hold's whole cost. It is recorded once, even late, even above the estimate."""
    return access.scope.shown(await access.ledger.settle(await access.own_hold(id), **body))


@routes.add("POST", "/v1/holds/{id}/release", "spend", "unknown_hold")
async def release(access: Keyed, id: HoldId, body: Release) -> Hold:
    """Close the hold with no further charge."""
    return access.scope.shown(await access.ledger.release(await access.own_hold(id), **body))


@routes.add("POST", "/v1/holds/{id}/refund", "manage", "unknown_hold", "conflict")
async def refund(access: Keyed, id: HoldId, body: Refund) -> Hold:
    """Give back up to what a closed hold charged. Without `amount`, it is all of it."""
    return access.scope.shown(await access.ledger.refund(await access.own_hold(id), **body))
