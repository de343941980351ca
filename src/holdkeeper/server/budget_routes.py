"""The routes of one budget or default."""

from holdkeeper.model import Allowance, Balance
from holdkeeper.server.access import Keyed
from holdkeeper.server.bodies import Adjust, BudgetSettings, DefaultSettings, EndGrant, NewGrant, Nothing, SetAllowance
from holdkeeper.server.problems import Problem
from holdkeeper.server.replies import Deletion
from holdkeeper.server.routing import Routes

routes = Routes()


@routes.add("GET", "/v1/budgets/{tenant}", "any key", "unknown_tenant")
async def get_balance(access: Keyed, tenant: str) -> Balance:
    """The budget's figures now, by its cap with the least available. An unused name shows its default's."""
    access.scope.require(tenant)
    return await access.ledger.balance(tenant)


@routes.add("PATCH", "/v1/budgets/{tenant}", "manage", "unknown_tenant", "conflict")
async def set_budget(access: Keyed, tenant: str, body: BudgetSettings) -> Balance:
    """Create a budget, or change the named fields only. The fields in `unset` follow its default again."""
    access.scope.require(tenant, *body.get("also", ()))
    return await access.ledger.set_budget(tenant, **body)


@routes.add("DELETE", "/v1/budgets/{tenant}", "manage", "unknown_tenant", "conflict")
async def delete_budget(access: Keyed, tenant: str) -> Deletion:
    """Drop its settings. Its open holds finish, and its history stays."""
    access.scope.require(tenant)
    return {"deleted": await access.ledger.delete_budget(tenant)}


@routes.add("PATCH", "/v1/defaults/{prefix}", "manage", "unknown_tenant", "conflict")
async def set_default(access: Keyed, prefix: str, body: DefaultSettings) -> Nothing:
    """Set what a tenant with this prefix and no budget takes at its first use, and goes on following."""
    access.scope.require_default(prefix)
    access.scope.require(*body.get("also", ()))
    await access.ledger.set_default(prefix, **body)
    return {}


@routes.add("DELETE", "/v1/defaults/{prefix}", "manage", "unknown_tenant", "conflict")
async def delete_default(access: Keyed, prefix: str) -> Deletion:
    """Its followers that have no caps of their own are unknown again."""
    access.scope.require_default(prefix)
    return {"deleted": await access.ledger.delete_default(prefix)}


@routes.add("POST", "/v1/adjustments", "spend", "unknown_tenant", "conflict")
async def adjust(access: Keyed, body: Adjust) -> Balance:
    """Record a charge that has no hold. It is never refused for want of room.

    A negative one needs a key that can manage, whose prefixes cover every budget that it would count against.
    """
    if body["amount"] < 0 and access.key.can != "manage":
        raise Problem("forbidden", "A negative adjustment needs a key that can manage.")
    access.scope.require(body["tenant"], *body.get("also", ()))
    return await access.ledger.adjust(**body)


@routes.add("POST", "/v1/grants", "manage", "unknown_tenant", "conflict")
async def grant(access: Keyed, body: NewGrant) -> Balance:
    """Add credit to a prepaid budget, or raise each cap of another until it resets. A negative amount takes back."""
    access.scope.require(body["tenant"])
    return await access.ledger.grant(**body)


@routes.add("POST", "/v1/grants/end", "manage", "unknown_tenant")
async def end_grant(access: Keyed, body: EndGrant) -> Balance:
    """Expire what is left of a grant now. Open holds keep what they have reserved of it."""
    access.scope.require(body["tenant"])
    return await access.ledger.end_grant(**body)


@routes.add("GET", "/v1/budgets/{tenant}/allowance", "read", "unknown_tenant")
async def get_allowance(access: Keyed, tenant: str) -> Allowance | None:
    """The terms of its next renewal. It is null if there is no allowance, or it is stopped."""
    access.scope.require(tenant)
    return await access.ledger.allowance(tenant)


@routes.add("PUT", "/v1/budgets/{tenant}/allowance", "manage", "unknown_tenant", "conflict")
async def set_allowance(access: Keyed, tenant: str, body: SetAllowance) -> Balance:
    """Grant `amount` at `start` and at each anniversary, carrying on up to `rollover`.

    The body states all the terms. A change applies from the next renewal, and an amount of null stops it there.
    """
    access.scope.require(tenant)
    return await access.ledger.set_allowance(tenant, **body)
