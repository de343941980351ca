"""The calls on budgets and defaults. They prepare arguments and read results; every rule is the database's."""

from collections.abc import Collection, Mapping
from typing import Any

from holdkeeper.client.caller import Caller, receipt
from holdkeeper.client.settings import Unchanged, to_settings
from holdkeeper.client.steps import Change, Query, Steps, operation
from holdkeeper.client.tickets import Call
from holdkeeper.db.results import (
    BALANCE_QUERY,
    DEFAULTS_QUERY,
    Result,
    accepted,
    balance_from,
    budget_from_view,
    budgets_query,
)
from holdkeeper.model import Amount, Balance, Budget, Duration, Mode, Period
from holdkeeper.values import new_id, to_amount, to_limit, to_metadata, to_tenants, to_text

_LARGEST_PAGE = 10_000


class BudgetCalls(Caller):
    @operation
    def set_budget(
        self,
        tenant: str,
        *,
        cap: Amount | Unchanged | None = Unchanged.VALUE,
        period: Period | None = None,
        caps: Mapping[Period, Amount | None] | None = None,
        timezone: str | None = None,
        prepaid: bool | None = None,
        also: Collection[str] | None = None,
        mode: Mode | None = None,
        label: str | Unchanged | None = Unchanged.VALUE,
        warn_at: Collection[Amount] | None = None,
        warn_below: Amount | Unchanged | None = Unchanged.VALUE,
        unset: Collection[str] | None = None,
    ) -> Steps[Balance]:
        """Create a budget, or change the named fields only. The fields in `unset` follow its default again.

        A new one needs `cap` (None: unlimited), `caps` or `prepaid`, unless a default matches its name.
        """
        settings = to_settings(cap=cap, period=period, caps=caps, timezone=timezone, prepaid=prepaid, also=also)
        settings |= to_settings(mode=mode, label=label, warn_at=warn_at, warn_below=warn_below, unset=unset)
        answer = yield from self._configure("set_budget", tenant=to_text(tenant, "tenant"), settings=settings)
        return balance_from(answer)

    @operation
    def delete_budget(self, tenant: str) -> Steps[bool]:
        """Drop its settings. Its open holds finish, and its history stays. False if there was no such budget."""
        return _has_changed((yield from self._configure("delete_budget", tenant=to_text(tenant, "tenant"))))

    @operation
    def set_default(
        self,
        prefix: str,
        *,
        cap: Amount | Unchanged | None = Unchanged.VALUE,
        period: Period | None = None,
        caps: Mapping[Period, Amount | None] | None = None,
        timezone: str | None = None,
        prepaid: bool | None = None,
        also: Collection[str] | None = None,
        mode: Mode | None = None,
        label: str | Unchanged | None = Unchanged.VALUE,
        warn_at: Collection[Amount] | None = None,
        warn_below: Amount | Unchanged | None = Unchanged.VALUE,
        delete_after: Duration | str | Unchanged | None = Unchanged.VALUE,
        unset: Collection[str] | None = None,
    ) -> Steps[None]:
        """Set what a tenant with this prefix and no budget takes at its first use, and goes on following."""
        settings = to_settings(cap=cap, period=period, caps=caps, timezone=timezone, prepaid=prepaid, also=also)
        settings |= to_settings(mode=mode, label=label, warn_at=warn_at, warn_below=warn_below, unset=unset)
        settings |= to_settings(delete_after=delete_after)
        yield from self._configure("set_default", prefix=to_text(prefix, "prefix"), settings=settings)

    @operation
    def delete_default(self, prefix: str) -> Steps[bool]:
        """Its followers that have no caps of their own are unknown again. False if there was no such default."""
        return _has_changed((yield from self._configure("delete_default", prefix=to_text(prefix, "prefix"))))

    @operation
    def adjust(
        self,
        tenant: str,
        amount: Amount,
        *,
        reference: str | None = None,
        note: str | None = None,
        also: Collection[str] = (),
        metadata: Mapping[str, Any] | None = None,
    ) -> Steps[Balance]:
        """Record a signed charge that has no hold. It is never refused for want of room."""
        call: Call = {"op": "adjust"}
        if also != ():
            call["also"] = to_tenants(also)
        if metadata is not None:
            call["metadata"] = to_metadata(metadata)
        return (yield from self._change_budget(call, tenant, amount, reference, note))

    @operation
    def balance(self, tenant: str) -> Steps[Balance]:
        """The budget's figures now, by its cap with the least available. An unused name shows its default's."""
        [row] = yield Query(BALANCE_QUERY, [to_text(tenant, "tenant")])
        return balance_from(accepted(row["answer"]))

    @operation
    def budgets(self, prefix: str | None = None, *, after: str | None = None, limit: int = 200) -> Steps[list[Budget]]:
        """One page of budgets, by name. For the next, pass the last one's `tenant` as `after`."""
        rows = yield Query(*budgets_query(prefix, after, to_limit(limit, _LARGEST_PAGE)))
        return [budget_from_view(row) for row in rows]

    @operation
    def defaults(self) -> Steps[dict[str, dict[str, Any]]]:
        """Each default's settings by its prefix, as `set_default` takes them. Amounts are strings."""
        rows = yield Query(DEFAULTS_QUERY, [])
        return {row["prefix"]: row["settings"] for row in rows}

    def _configure(self, op: str, **fields: object) -> Steps[Result]:
        # With a reference of its own, a late retry cannot undo a later change.
        return (yield from self._change(Change({"op": op, "reference": new_id(), **fields})))

    def _change_budget(
        self, call: Call, tenant: str, amount: Amount, reference: str | None, note: str | None
    ) -> Steps[Balance]:
        call |= {"tenant": to_text(tenant, "tenant"), "amount": str(to_amount(amount, signed=True))}
        change = Change(call | receipt(reference, note), has_minted_reference=reference is None)
        return balance_from((yield from self._change(change)))


def _has_changed(answer: Result) -> bool:
    # A replay follows an attempt whose answer was lost, and lists no changes.
    return answer["status"] == "replayed" or bool(answer["changes"])
