"""Seal and read the chain in the database."""

from collections.abc import Iterator

from holdkeeper.audit.record import FIELDS, Head, Record
from holdkeeper.db.connection import Database

_PAGE_RECORDS = 1000


def seal(database: Database, upto: int | None = None) -> Head:
    """Seal every change that has committed by now (or up to a mark from an earlier seal), and return the head."""
    while True:
        [row] = database.rows("SELECT * FROM holdkeeper.seal(%s::bigint)", [upto])
        if not row["more"]:
            return Head(row["seq"], row["chain"])
        upto = row["upto"]


def current_head(database: Database) -> Head:
    """Seal first, unless this is a standby or a read-only copy."""
    [row] = database.rows(
        "SELECT seq, chain, current_setting('transaction_read_only')::boolean AS read_only FROM holdkeeper.chain_head"
    )
    return Head(row["seq"], row["chain"]) if row["read_only"] else seal(database)


def read_page(database: Database, after: int | None, upto: int | None = None) -> list[Record]:
    return database.rows(
        f"""SELECT {", ".join(FIELDS)} FROM holdkeeper.audit
            WHERE (%(after)s::bigint IS NULL OR seq > %(after)s) AND (%(upto)s::bigint IS NULL OR seq <= %(upto)s)
            ORDER BY seq LIMIT {_PAGE_RECORDS}""",
        {"after": after, "upto": upto},
    )


def read_chain(database: Database) -> Iterator[Record]:
    """Every record that the table has now, a page at a time, with no long snapshot to hold back a vacuum."""
    [row] = database.rows("SELECT coalesce(max(seq), 0) AS last FROM holdkeeper.audit")
    after = None
    while page := read_page(database, after, row["last"]):
        yield from page
        after = page[-1]["seq"]
