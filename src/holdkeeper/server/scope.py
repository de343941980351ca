"""A key's prefixes. To the key, the budgets and holds of other tenants do not exist."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TypeVar
from uuid import UUID

from holdkeeper import errors
from holdkeeper.model import Budget, Hold
from holdkeeper.server.problems import Code, Problem, quoted

Linked = TypeVar("Linked", Hold, Budget)

_CODE_BY_REFUSAL: dict[type[errors.HoldkeeperError], Code] = {
    errors.InvalidInput: "invalid_input",
    errors.UnknownTenant: "unknown_tenant",
    errors.UnknownHold: "unknown_hold",
    errors.HoldClosed: "hold_closed",
    errors.Conflict: "conflict",
    errors.Forbidden: "forbidden",
    errors.OverBudget: "over_budget",
    errors.Blocked: "blocked",
}


class Scope:
    def __init__(self, prefixes: tuple[str, ...]) -> None:
        self.is_limited = bool(prefixes)
        self._prefixes = prefixes or ("",)

    def __contains__(self, name: str) -> bool:
        return name.startswith(self._prefixes)

    def require(self, *tenants: str | None) -> None:
        for tenant in tenants:
            if tenant is not None and not tenant.startswith(self._prefixes):
                raise _unknown_tenant(tenant)

    def require_default(self, prefix: str) -> None:
        if prefix not in self:
            raise Problem("not_found", f"There is no default {quoted(prefix)} that this key can use.")

    def prefixes(self, within: str = "") -> list[str]:
        """The prefixes of the names that are inside and begin with `within`. They are sorted, and never overlap."""
        both = {max(own, within) for own in self._prefixes if own.startswith(within) or within.startswith(own)}
        return sorted(prefix for prefix in both if not prefix.startswith(tuple(both - {prefix})))

    def only_inside(self, names: Iterable[str]) -> tuple[str, ...]:
        return tuple(name for name in names if name in self)

    def shown(self, value: Linked) -> Linked:
        """Without its links to outside budgets."""
        return replace(value, also=self.only_inside(value.also)) if self.is_limited and value.also else value

    def shown_budget(self, budget: Budget) -> Budget:
        """Also without the prefix of an outside default."""
        return self.shown(budget if budget.default is None or budget.default in self else replace(budget, default=None))

    def problem_for(self, error: errors.HoldkeeperError) -> Problem | None:
        """None unless it is one of the ledger's refusals."""
        if (code := _CODE_BY_REFUSAL.get(type(error))) is None:
            return None
        if code == "forbidden" and str(error).startswith("Role "):  # the server's own, so it is not about the request
            return None
        if isinstance(error, errors.OverBudget | errors.UnknownTenant) and error.tenant not in self:
            return Problem(code, "A budget that this counts against, outside the key's prefixes, refused it.")
        if isinstance(error, errors.UnknownTenant):
            return _unknown_tenant(error.tenant)
        names = errors.REFUSAL_FIGURES if isinstance(error, errors.OverBudget) else ()
        return Problem(code, str(error), **{name: getattr(error, name) for name in names})


def unknown_hold(id: UUID) -> Problem:
    return Problem("unknown_hold", f"There is no hold {id}.")


def _unknown_tenant(tenant: str) -> Problem:
    detail = f"There is no budget {quoted(tenant)} that this key can use; check the name and the key's prefixes."
    return Problem("unknown_tenant", detail, tenant=tenant)
