"""The calls on credit. They prepare arguments and read results; every rule is the database's."""

from datetime import date, datetime
from typing import Any

from holdkeeper.client.budget_calls import BudgetCalls
from holdkeeper.client.steps import Query, Steps, operation
from holdkeeper.client.tickets import Call
from holdkeeper.db.results import GRANT_COLUMNS, balance_from, grant_from_view
from holdkeeper.errors import InvalidInput
from holdkeeper.model import Allowance, Amount, Balance, Duration, Every, Grant
from holdkeeper.reports.credit_outlook import ALLOWANCE_QUERY, allowance_from
from holdkeeper.values import to_amount, to_optional_text, to_seconds, to_text


class CreditCalls(BudgetCalls):
    @operation
    def grant(
        self,
        tenant: str,
        amount: Amount,
        *,
        reference: str | None = None,
        expires: Duration | datetime | None = None,
        priority: int | None = None,
        category: str | None = None,
    ) -> Steps[Balance]:
        """Add credit to a prepaid budget, or raise each cap of another until it resets. A negative amount takes back.

        Credit is spent by lowest `priority` (50 unless given), then soonest expiry, then age.
        """
        call: Call = {"op": "grant"}
        if (expires, priority, category) != (None, None, None):
            call["terms"] = {"expires": _to_expiry(expires), **_shared_terms(priority, category)}
        return (yield from self._change_budget(call, tenant, amount, reference, None))

    @operation
    def end_grant(self, tenant: str, reference: str) -> Steps[Balance]:
        """Expire what is left of a grant now. Open holds keep what they have reserved of it."""
        names = {"tenant": to_text(tenant, "tenant"), "reference": to_text(reference, "reference")}
        return balance_from((yield from self._configure("end_grant", **names)))

    @operation
    def set_allowance(
        self,
        tenant: str,
        amount: Amount | None,
        *,
        every: Every = "month",
        rollover: Amount = 0,
        start: datetime | None = None,
        category: str | None = None,
        priority: int | None = None,
    ) -> Steps[Balance]:
        """Grant `amount` at `start` (now unless given) and at each anniversary, carrying on up to `rollover`.

        The call states all the terms. A change applies from the next renewal, and an amount of None stops it there.
        """
        terms = {
            "amount": None if amount is None else str(to_amount(amount)),
            "every": to_text(every, "every"),
            "rollover": str(to_amount(rollover, "rollover")),
            "start": None if start is None else _to_time(start, "start"),
            **_shared_terms(priority, category),
        }
        answer = yield from self._configure("set_allowance", tenant=to_text(tenant, "tenant"), terms=terms)
        return balance_from(answer)

    @operation
    def grants(self, tenant: str) -> Steps[list[Grant]]:
        """All the credit that a budget has been granted, as it is now, the oldest first."""
        query = f"SELECT {GRANT_COLUMNS} FROM holdkeeper.grants WHERE tenant = %s ORDER BY number"
        return [grant_from_view(row) for row in (yield from self._rows_of_budget(query, tenant))]

    @operation
    def allowance(self, tenant: str) -> Steps[Allowance | None]:
        """The terms of its next renewal, which is at its balance's `resets_at`. None if it has none, or is stopped."""
        rows = yield from self._rows_of_budget(ALLOWANCE_QUERY, tenant)
        return allowance_from(rows[0]) if rows else None

    def _rows_of_budget(self, query: str, tenant: str) -> Steps[list[dict[str, Any]]]:
        rows: list[dict[str, Any]] = yield Query(query, [to_text(tenant, "tenant")])
        if not rows:
            yield from BudgetCalls.balance.steps(self, tenant)  # raises for an unknown tenant
        return rows


def _shared_terms(priority: object, category: object) -> dict[str, object]:
    if priority is not None and (isinstance(priority, bool) or not isinstance(priority, int) or abs(priority) >= 2**63):
        raise InvalidInput("priority must be a whole number from -1,000,000 to 1,000,000.")
    return {"priority": priority, "category": to_optional_text(category, "category")}


def _to_expiry(expires: object) -> str | float | None:
    if isinstance(expires, date):
        return _to_time(expires, "expires")
    if isinstance(expires, str):
        raise InvalidInput("expires must be a duration or a datetime with a time zone, not text.")
    return None if expires is None else to_seconds(expires, "expires")


def _to_time(value: object, name: str) -> str:
    if not isinstance(value, datetime) or value.utcoffset() is None:
        raise InvalidInput(f"{name} must be a datetime with a time zone, such as tzinfo=UTC.")
    return value.isoformat()
