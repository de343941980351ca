"""What a run of pruning would take, in steps. Nothing here deletes."""

import pickle
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from itertools import chain, islice
from tempfile import TemporaryFile
from typing import Any, TypeAlias, TypeVar

from psycopg.types.json import Jsonb

from holdkeeper.audit.chain import current_head
from holdkeeper.audit.record import Head
from holdkeeper.db.connection import Database
from holdkeeper.errors import HoldkeeperError, InvalidInput
from holdkeeper.sweep import require_visible_holds

T = TypeVar("T")
Step: TypeAlias = dict[str, Any]  # the fields of the SQL type holdkeeper.prune_step
Watch: TypeAlias = Callable[[Iterable[Any], int | None, str], Iterable[Any]]  # of items, their number, and a title

STEP_ROWS = 10_000
STEP_SECONDS = 900
SCAN_SECONDS = 24 * 3600

_LEAST_KEPT = timedelta(days=35)  # a month, and the days by which zones can move its start
_MOST_KEPT = timedelta(days=36_500)
_ROWS_PER_BUDGET = 10  # about as many go with one that is erased
_MOST_NAMED = 20


def unwatched(items: Iterable[T], count: int | None, title: str) -> Iterable[T]:
    return items


def spooled(items: Iterable[T], watch: Watch, title: str) -> Iterator[T]:
    """Take all the items, and only then give them, watched. They wait in a file, since there may be very many."""
    try:
        with TemporaryFile() as spool:
            count = 0
            for item in items:
                pickle.dump(item, spool)
                count += 1
            spool.seek(0)
            if count:
                yield from watch((pickle.load(spool) for _ in range(count)), count, title)
    except OSError as error:
        raise HoldkeeperError(
            f"Cannot write a temporary file ({error.strerror}); make room or set TMPDIR, and prune again."
        ) from None


@dataclass(slots=True)
class Outcome:
    """What went, or would go."""

    before: datetime
    cut_seq: int
    records_owed: int  # old enough, but the relay has not delivered them
    referring_tables: list[str]  # of the host; the holds that their rows refer to stay
    rows: Counter[str] = field(default_factory=Counter)  # by table
    archives: int = 0
    # Deleted budgets with no recent history whose names stay: how many, and for the first few, what has the name.
    names_left: int = 0
    named_in: dict[str, list[str]] = field(default_factory=dict)


class Plan:
    """One cut: a time, and the chain up to a seq."""

    def __init__(self, database: Database, keep_seconds: float, step_rows: int = STEP_ROWS) -> None:
        self._database = database
        self._step_rows = step_rows
        self.has_ledger = database.kind() == "ledger"
        referring_tables = self._referring_tables()
        self._require_sound()
        current_head(database)  # seals, unless this is a read-only copy
        [row] = database.rows(
            """SELECT before, cut.*, latest.number, latest.cut_seq AS start_seq, latest.cut_chain AS start_chain
               FROM (SELECT holdkeeper.clock() - %s::float8 * interval '1 s' AS before) chosen,
                    holdkeeper.choose_cut(before) cut, holdkeeper.last_checkpoint latest""",
            [keep_seconds],
            timeout=STEP_SECONDS,
        )
        self.last_number: int = row["number"]
        self.start = Head(row["start_seq"], row["start_chain"])
        records_owed = row["old_seq"] - row["cut_seq"]
        self.outcome = Outcome(row["before"].astimezone(UTC), row["cut_seq"], records_owed, referring_tables)

    def _referring_tables(self) -> list[str]:
        keys = self._database.rows("SELECT host_table, problem FROM holdkeeper.foreign_keys()")
        if problems := [key["problem"] for key in keys if key["problem"]]:
            raise HoldkeeperError(" ".join(problems))
        return sorted({key["host_table"] for key in keys})

    def _require_sound(self) -> None:
        if self.has_ledger:
            require_visible_holds(self._database)
        [row] = self._database.rows("SELECT holdkeeper.checkpoint_problem() AS problem", timeout=STEP_SECONDS)
        if row["problem"]:
            raise HoldkeeperError(f"{row['problem']} Pruning would hide that; see `holdkeeper check`.")

    def _step(self, after_seq: int, cut_seq: int, **parts: object) -> Step:
        return {"before": self.outcome.before.isoformat(), "after_seq": after_seq, "cut_seq": cut_seq, **parts}

    def _scan(self, query: str, *params: object) -> Iterator[Any]:
        with self._database.connection(SCAN_SECONDS) as connection:
            yield from connection.cursor().stream(query, params)

    def steps(self) -> Iterator[Step]:
        """All but the erasing. None depends on an earlier one being done, so all can be archived first."""
        before, spared = self.outcome.before, []
        if self.has_ledger:
            [(spared,)] = self._scan("SELECT holdkeeper.holds_refunded_nothing(%s)::text[]", before)
            others = self._scan("SELECT holdkeeper.other_steps(%s, %s::integer)", before, self._step_rows)
            for (parts,) in others:
                yield self._step(self.start.seq, self.start.seq, spared_holds=spared, **parts)
        for after in range(self.start.seq, self.outcome.cut_seq, self._step_rows):
            yield self._step(after, min(after + self._step_rows, self.outcome.cut_seq), spared_holds=spared)

    def erasing_steps(self, *, is_foreseen: bool) -> Iterator[Step]:
        """These depend on what the other steps leave. Until those are done, that is only foreseen."""
        if not self.has_ledger:
            return
        cut_seq, seen_seq = self.outcome.cut_seq, current_head(self._database).seq
        query = "SELECT * FROM holdkeeper.deleted_budgets(%s, %s::bigint, %s) ORDER BY name"
        names = self._erasable(self._scan(query, self.outcome.before, cut_seq, is_foreseen))
        while some := list(islice(names, max(self._step_rows // _ROWS_PER_BUDGET, 1))):
            yield self._step(cut_seq, cut_seq, budgets=some, seen_seq=seen_seq)

    def _erasable(self, deleted: Iterable[tuple[str, bool, list[str]]]) -> Iterator[str]:
        """It notes the names that stay."""
        for name, is_erasable, named_in in deleted:
            if named_in or not is_erasable:
                self.outcome.names_left += 1
                if len(self.outcome.named_in) < _MOST_NAMED:
                    self.outcome.named_in[name] = named_in if is_erasable else ["hold"]
            if is_erasable:
                yield name

    def preview(self, watch: Watch = unwatched) -> Outcome:
        query = "SELECT holdkeeper.count_step(holdkeeper.narrowed(holdkeeper.read_step(%s))) AS counts"
        steps = watch(chain(self.steps(), self.erasing_steps(is_foreseen=True)), None, "Planning")
        for step in spooled(steps, watch, "Counting"):
            [row] = self._database.rows(query, [Jsonb(step)], timeout=STEP_SECONDS)
            self.outcome.rows += Counter(row["counts"])
        return self.outcome


def to_keep_seconds(seconds: float) -> float:
    if not _LEAST_KEPT.total_seconds() <= seconds <= _MOST_KEPT.total_seconds():
        raise InvalidInput(
            f"--keep must be from {_LEAST_KEPT.days}d to {_MOST_KEPT.days}d, since caps count a whole month's charges."
        )
    return seconds


def require_owner(database: Database) -> None:
    [row] = database.rows(
        """SELECT pg_has_role(relowner, 'USAGE') AS is_owner, relowner::regrole::text AS owner
           FROM pg_class WHERE oid = 'holdkeeper.installation'::regclass"""
    )
    if not row["is_owner"]:
        raise HoldkeeperError(f"Only the tables' owner can prune; connect as {row['owner']}.")
