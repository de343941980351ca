"""Seal and read the chain in the database."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from holdkeeper.audit.record import FIELDS, Head, Record
from holdkeeper.db.connection import Database
from holdkeeper.errors import HoldkeeperError

T = TypeVar("T")

_PAGE_RECORDS = 1000


class Overtaken(HoldkeeperError):
    """Pruning has removed records that a reader had yet to read."""


def seal(database: Database, upto: int | None = None, between_batches: Callable[[], object] = lambda: None) -> Head:
    """Seal every change that has committed by now (or up to a mark from an earlier seal), and return the head."""
    while True:
        [row] = database.rows("SELECT * FROM holdkeeper.seal(%s::bigint)", [upto])
        if not row["more"]:
            return Head(row["seq"], row["chain"])
        upto = row["upto"]
        between_batches()


def current_head(database: Database) -> Head:
    """Seal first, unless this is a standby, a read-only copy or a role that only reads."""
    [row] = database.rows(
        """SELECT seq, chain, NOT current_setting('transaction_read_only')::boolean
                              AND has_function_privilege('holdkeeper.seal'::regproc, 'EXECUTE') AS can_seal
           FROM holdkeeper.chain_head"""
    )
    return seal(database) if row["can_seal"] else Head(row["seq"], row["chain"])


def read_page(database: Database, after: int | None, upto: int | None = None) -> list[Record]:
    return database.rows(
        f"""SELECT {", ".join(FIELDS)} FROM holdkeeper.audit
            WHERE (%(after)s::bigint IS NULL OR seq > %(after)s) AND (%(upto)s::bigint IS NULL OR seq <= %(upto)s)
            ORDER BY seq LIMIT {_PAGE_RECORDS}""",
        {"after": after, "upto": upto},
    )


def read_chain(database: Database) -> Iterator[Record]:
    """Every record that the table has now, a page at a time, with no long snapshot to hold back a vacuum."""
    [row] = database.rows(
        "SELECT (SELECT coalesce(max(seq), 0) FROM holdkeeper.audit) AS last, cut_seq FROM holdkeeper.last_checkpoint"
    )
    after, next_seq = None, row["cut_seq"] + 1
    while True:
        page = read_page(database, after, row["last"])
        has_gap = page[0]["seq"] > next_seq if page else next_seq <= row["last"]
        if has_gap and last_cut(database) >= max(next_seq, row["cut_seq"] + 1):
            raise Overtaken("Records were pruned while they were being read; try again.")
        if not page:
            return
        yield from page
        after = page[-1]["seq"]
        next_seq = after + 1


def last_cut(database: Database) -> int:
    """The seq of the last record that has been pruned, or 0."""
    cut_seq: int = database.rows("SELECT cut_seq FROM holdkeeper.last_checkpoint")[0]["cut_seq"]
    return cut_seq


def despite_pruning(read: Callable[[], T]) -> T:
    """Call something that reads the chain, and again whenever pruning overtakes it."""
    while True:
        with suppress(Overtaken):
            return read()


@dataclass(frozen=True, slots=True)
class Lags:
    unsealed_seconds: float  # the age of the oldest change that is not in the chain yet
    relay_in_use: bool
    relay_position: int
    relay_lag_records: int
    relay_stalled_seconds: float  # for how long it has had a record to deliver, and has delivered none
    relay_error: str | None


def lags(database: Database) -> Lags:
    [row] = database.rows(
        """SELECT greatest(now_seconds - (SELECT extract(epoch FROM at) FROM holdkeeper.audit_pending
                                          ORDER BY id LIMIT 1), 0)::float8 AS unsealed_seconds,
                  in_use AS relay_in_use, position AS relay_position, last_error AS relay_error,
                  CASE WHEN in_use THEN head.seq - position ELSE 0 END AS relay_lag_records,
                  greatest((SELECT now_seconds - greatest(ts_ns / 1e9, extract(epoch FROM advanced_at))
                            FROM holdkeeper.audit WHERE seq = position + 1 AND in_use), 0)::float8
                      AS relay_stalled_seconds
           -- Each has one row. The planner would guess thousands, and spend 200 ms compiling this.
           FROM (TABLE holdkeeper.chain_head LIMIT 1) head, (TABLE holdkeeper.relay LIMIT 1) relay,
                LATERAL (SELECT leased_until IS NOT NULL AS in_use,
                                extract(epoch FROM holdkeeper.clock()) AS now_seconds) derived"""
    )
    return Lags(**row)
