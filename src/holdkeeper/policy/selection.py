"""Which open holds to list or ask about, one page at a time, oldest first."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Self
from uuid import UUID

from holdkeeper.db.connection import Database
from holdkeeper.db.results import HOLD_COLUMNS
from holdkeeper.errors import InvalidInput
from holdkeeper.model import Duration, Hold
from holdkeeper.values import format_time, to_limit, to_seconds, to_text

_MOST_IN_PAGE = 100_000
_A_CENTURY = 100 * 365 * 86_400


def cursor_after(hold: Hold) -> str:
    return f"{format_time(hold.held_at)}_{hold.id}"


@dataclass(frozen=True, slots=True)
class Selection:
    older_than: Duration | datetime
    tenant: str | None = None
    reference_prefix: str | None = None
    limit: int = 200
    after: Hold | str | None = None
    covered_by: str | None = None  # only the holds that belong to this recorded prefix
    prefixes: Sequence[str] | None = None  # only the holds whose own tenants begin with one of these

    def query(self) -> tuple[str, list[object]]:
        """The page, and one hold more to show whether another page follows."""
        limit = to_limit(self.limit, _MOST_IN_PAGE)
        condition, params = self._condition()
        matching = f"SELECT {HOLD_COLUMNS}, version FROM holdkeeper.holds WHERE {condition}"
        return f"{matching} ORDER BY held_at, hold_id LIMIT %s", [*params, limit + 1]

    def as_of_now(self, database: Database) -> Self:
        """Leave out the holds that pass `older_than` later, or a slow policy's pass might never end."""
        if isinstance(self.older_than, datetime):
            return self
        [row] = database.rows("SELECT holdkeeper.clock() AT TIME ZONE 'UTC' AS now", needs="ledger")
        age = timedelta(seconds=self._seconds()) - timedelta.resolution  # a hold of just that age is included
        return replace(self, older_than=row["now"].replace(tzinfo=UTC) - age)

    def count_query(self) -> tuple[str, list[object]]:
        condition, params = self._condition()
        return f"SELECT count(*) FROM holdkeeper.holds WHERE {condition}", params

    def _seconds(self) -> float:
        return min(to_seconds(self.older_than, "older_than"), _A_CENTURY)

    def _condition(self) -> tuple[str, list[object]]:
        tests: dict[str, list[object]] = {"state = 'held'": []}
        if not isinstance(self.older_than, datetime):
            tests["held_at <= (SELECT holdkeeper.clock() - make_interval(secs => %s))"] = [self._seconds()]
        elif self.older_than.utcoffset() is None:
            raise InvalidInput("older_than must be a duration, or a datetime with a time zone.")
        else:
            tests["held_at < %s"] = [self.older_than]
        if self.tenant is not None:
            tests["%s = ANY (tenant || also)"] = [to_text(self.tenant, "tenant")]
        if self.reference_prefix is not None:
            tests["starts_with(reference, %s)"] = [to_text(self.reference_prefix, "reference_prefix")]
        if self.covered_by is not None:
            tests["covered_by = %s"] = [self.covered_by]
        if self.prefixes is not None:
            tests["tenant ^@ ANY (%s::text[])"] = [list(self.prefixes)]
        if self.after is not None:
            tests["(held_at, hold_id) > (%s, %s)"] = _position(self.after)
        return " AND ".join(tests), [value for values in tests.values() for value in values]


def _position(after: Hold | str) -> list[object]:
    if isinstance(after, Hold):
        return [after.held_at, after.id]
    try:
        held_at, hold_id = to_text(after, "after").split("_")
        return [datetime.fromisoformat(held_at), UUID(hold_id)]
    except (ValueError, InvalidInput):
        raise InvalidInput("after must be a Hold, or the cursor of a report.") from None
