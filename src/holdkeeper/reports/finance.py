"""`spend`, `statement` and `credits`. These check arguments and read rows; the queries are in sql/reports."""

import pickle
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from functools import partial
from reprlib import repr as brief
from tempfile import SpooledTemporaryFile
from typing import Any, Generic, TypeAlias, TypeVar
from zlib import crc32

from psycopg.rows import dict_row

from holdkeeper.db.connection import Database
from holdkeeper.db.results import accepted
from holdkeeper.errors import InvalidInput
from holdkeeper.model import Credits, Entry, Spend
from holdkeeper.values import format_amount, to_limit, to_optional_text, to_text

Row = TypeVar("Row")
Day: TypeAlias = date | str
Prefix: TypeAlias = str | Collection[str] | None

STATEMENT_COLUMNS = tuple(name for name in Entry.__dataclass_fields__ if name != "cursor")

_LARGEST_PAGE = 10_000
_EXPORT_PAGE = 1000  # an entry can have 16 KiB each of note and metadata
_STREAM_SECONDS = 3600
_SPOOL_BYTES = 8 << 20  # kept in memory
_EPOCH = datetime.fromtimestamp(0, UTC)
_MICROSECOND = timedelta(microseconds=1)
_CURSOR = re.compile(r"(([0-9]{1,17})_([0-9]{1,18})_(-?[0-9]{1,40}(?:\.[0-9]{1,12})?)?(?:p([0-9]{1,18}))?)_[0-9a-f]{8}")
_SPEND_ARGUMENTS = "%(first)s::date, %(last)s::date, %(by)s::text, %(tenant)s::text, %(prefixes)s::text[]"
_CURSOR_ARGUMENT = "ROW(%(at)s::timestamptz, %(place)s::bigint, %(opening)s::numeric, %(pruned)s::bigint)"


@dataclass(frozen=True, slots=True)
class Report(Generic[Row]):
    """One query, and how to read its rows."""

    function: str  # a call of the report's SQL function
    params: dict[str, Any]  # its `tenant` is the budget that must be known, if any
    make_row: Callable[..., Row]
    pruned_refusal: str = "NULL"  # SQL for its refusal, if it would need what has been pruned

    @property
    def sql(self) -> str:
        # The outer join leaves a row for the refusal when the report has none. Reading `installation` makes a report
        # wait for a migration before it locks any table that the migration needs.
        return f"""SELECT * FROM coalesce(holdkeeper.report_refusal(%(tenant)s::text), {self.pruned_refusal}) refusal
                   LEFT JOIN holdkeeper.{self.function} WITH ORDINALITY ON true
                   WHERE EXISTS (SELECT FROM holdkeeper.installation) ORDER BY ordinality"""

    def read(self, rows: Iterable[dict[str, Any]]) -> Iterator[Row]:
        for row in rows:
            if refusal := row.pop("refusal"):
                accepted(refusal)
            if row.pop("ordinality"):
                yield self.make_row(**row)

    def fetch(self, database: Database) -> list[Row]:
        return list(self.read(database.rows(self.sql, self.params, needs="ledger")))

    def stream(self, database: Database) -> Iterator[Row]:
        """For a report that may be slow or large. Its rows wait in a file, so a slow reader keeps no snapshot open."""
        with SpooledTemporaryFile(_SPOOL_BYTES) as spool:
            # One attempt: `rows` would wait out an outage for as long as the query may take.
            with database.connection(_STREAM_SECONDS, "ledger") as connection:
                cursor, count = connection.cursor(row_factory=dict_row, binary=True), 0
                for row in cursor.stream(self.sql, self.params):
                    pickle.dump(row, spool)
                    count += 1
            spool.seek(0)
            yield from self.read(pickle.load(spool) for _ in range(count))


def spend(
    first: Day, last: Day, by: str = "tenant", budget: str | None = None, *, prefix: Prefix = None
) -> Report[Spend]:
    if not re.fullmatch(r"tenant|day|budget|metadata\..+", to_text(by, "by"), re.DOTALL):
        raise InvalidInput(f"by must be tenant, day, budget or metadata.KEY, not {brief(by)}.")
    return Report(
        f"spend_report({_SPEND_ARGUMENTS})",
        _days(first, last) | {"by": by, "tenant": to_optional_text(budget, "budget"), "prefixes": _prefixes(prefix)},
        Spend,
        f"holdkeeper.spend_refusal({_SPEND_ARGUMENTS})",
    )


def credits(first: Day, last: Day, tenant: str | None = None, *, prefix: Prefix = None) -> Report[Credits]:
    return Report(
        "credits_report(%(first)s::date, %(last)s::date, %(tenant)s::text, %(prefixes)s::text[])",
        _days(first, last) | {"tenant": to_optional_text(tenant, "tenant"), "prefixes": _prefixes(prefix)},
        Credits,
    )


def statement(
    tenant: str,
    first: Day | None = None,
    last: Day | None = None,
    *,
    after: Entry | str | None = None,
    limit: int = 200,
    newest_first: bool = False,
) -> Report[Entry]:
    limit = to_limit(limit, _LARGEST_PAGE)
    days = _days(date.min if first is None else first, date.max if last is None else last)
    page = {"tenant": to_text(tenant, "tenant"), "limit": limit, "newest_first": bool(newest_first)}
    return Report(
        f"""statement_report(%(tenant)s::text, %(first)s::date, %(last)s::date, {_CURSOR_ARGUMENT},
                             %(limit)s::integer, %(newest_first)s::boolean)""",
        {"first": first and days["first"], "last": last and days["last"]} | page | _position(tenant, after),
        partial(_entry, tenant),
        f"holdkeeper.statement_refusal(%(tenant)s::text, {_CURSOR_ARGUMENT})",
    )


def whole_statement(
    database: Database, tenant: str, first: Day | None = None, last: Day | None = None, *, newest_first: bool = False
) -> Iterator[Entry]:
    """A query for each page, so that a slow reader keeps no snapshot open, which would slow the ledger down."""
    after = None
    while True:
        report = statement(tenant, first, last, after=after, limit=_EXPORT_PAGE, newest_first=newest_first)
        page = report.fetch(database)
        yield from page
        if len(page) < _EXPORT_PAGE:
            return
        after = page[-1]
        page.clear()  # before the next one is read


def _entry(
    budget: str, at: datetime, place: int, opening: Decimal | None, pruned: int | None, metadata: Any, **fields: Any
) -> Entry:
    position = f"{(at - _EPOCH) // _MICROSECOND}_{place}_{'' if opening is None else format_amount(opening)}"
    position += f"p{pruned}" if pruned else ""
    return Entry(at=at.astimezone(UTC), metadata=metadata or {}, cursor=_cursor(budget, position), **fields)


def _cursor(budget: str, position: str) -> str:
    """It carries a balance, which would be wrong if it were cut short or used for another budget. Hence a checksum."""
    return f"{position}_{crc32(f'{budget} {position}'.encode()):08x}"


def _position(budget: str, after: object) -> dict[str, Any]:
    """The fields of the cursor that `_entry` wrote."""
    if after is None:
        return dict.fromkeys(("at", "place", "opening", "pruned"))
    cursor = after.cursor if isinstance(after, Entry) else after
    if not isinstance(cursor, str) or not (found := _CURSOR.fullmatch(cursor)) or cursor != _cursor(budget, found[1]):
        raise InvalidInput(f"after must be an entry of this statement or its cursor, not {brief(after)}.")
    return {
        "at": _EPOCH + int(found[2]) * _MICROSECOND,
        "place": int(found[3]),
        "opening": found[4],
        "pruned": found[5],
    }


def _days(first: object, last: object) -> dict[str, Any]:
    days = {"first": _day(first, "first"), "last": _day(last, "last")}
    if days["first"] > days["last"]:
        raise InvalidInput(f"The first day, {days['first']}, is after the last, {days['last']}; swap them.")
    return days


def _day(value: object, name: str) -> date:
    if isinstance(value, str):
        with suppress(ValueError):
            return date.fromisoformat(value)
    elif isinstance(value, date) and not isinstance(value, datetime):  # a time's day depends on the zone
        return value
    raise InvalidInput(f"{name} must be a date, or text such as '2026-05-15', not {brief(value)}.")


def _prefixes(prefix: object) -> list[str] | None:
    if prefix is None:
        return None
    several = prefix if isinstance(prefix, Collection) and not isinstance(prefix, str) else [prefix]
    return [to_text(one, "prefix") for one in several]
