"""The reports. They only read, so they work on a standby too."""

from holdkeeper.client.steps import Query, Steps, operation
from holdkeeper.model import Credits, Entry, Spend
from holdkeeper.reports import finance
from holdkeeper.reports.finance import Day, Prefix, Report, Row


class ReportCalls:
    @operation
    def spend(
        self, first: Day, last: Day, by: str = "tenant", budget: str | None = None, *, prefix: Prefix = None
    ) -> Steps[list[Spend]]:
        """What was charged from the day `first` to the day `last`, by "tenant", "day", "budget" or "metadata.KEY".

        `budget` keeps the charges that counted against it, and `prefix` the names that begin so.
        """
        return (yield from _read(finance.spend(first, last, by, budget, prefix=prefix)))

    @operation
    def statement(
        self,
        tenant: str,
        first: Day | None = None,
        last: Day | None = None,
        *,
        after: Entry | str | None = None,
        limit: int = 200,
        newest_first: bool = False,
    ) -> Steps[list[Entry]]:
        """One page of what has touched a budget. For the next, pass the last entry or its `cursor` as `after`."""
        page = finance.statement(tenant, first, last, after=after, limit=limit, newest_first=newest_first)
        return (yield from _read(page))

    @operation
    def credits(
        self, first: Day, last: Day, tenant: str | None = None, *, prefix: Prefix = None
    ) -> Steps[list[Credits]]:
        """What became of prepaid credit from the day `first` to the day `last`, by category."""
        return (yield from _read(finance.credits(first, last, tenant, prefix=prefix)))


def _read(report: Report[Row]) -> Steps[list[Row]]:
    rows = yield Query(report.sql, report.params)
    return list(report.read(rows))
