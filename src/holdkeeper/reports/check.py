"""Do the books add up? Each file in sql/check/ is one comparison, and gives a row for each budget and difference.

Each is one statement, and so one snapshot, which makes it right under traffic.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from holdkeeper.audit.chain import current_head, despite_pruning, last_cut, read_chain
from holdkeeper.audit.record import Record
from holdkeeper.audit.verify import Verification, verify
from holdkeeper.db.connection import Database
from holdkeeper.db.scripts import FOLDER, numbered_files
from holdkeeper.sweep import require_visible_holds

_MOST_SECONDS = 24 * 3600
_MOST_LISTED = 100  # from each comparison


@dataclass(frozen=True, slots=True)
class Check:
    ok: bool
    problems: list[str]
    chain: Verification
    budgets: int  # none on a gateway's database, whose totals are the gateway's


def check(database: Database, watch: Callable[[Iterable[Record], int], Iterable[Record]]) -> Check:
    """`watch` may wrap the records, to show progress. Its second argument is roughly how many there are."""

    def verify_to_head() -> Verification:
        head = current_head(database)
        return verify(watch(read_chain(database), head.seq - last_cut(database)), head)

    chain = despite_pruning(verify_to_head)
    problems = _checkpoint_problems(database) if chain.ok else [chain.message]
    budgets = 0
    if database.kind() == "ledger":
        budgets = database.rows("SELECT count(*) FROM holdkeeper.budget")[0]["count"]
        if chain.ok:  # sums over a broken chain would prove nothing
            require_visible_holds(database)  # or hidden holds would be reported as lost
            problems += _mismatches(database)
    return Check(not problems, problems, chain, budgets)


def _checkpoint_problems(database: Database) -> list[str]:
    with database.connection(_MOST_SECONDS) as connection:
        return [problem for (problem,) in connection.execute("SELECT holdkeeper.checkpoint_problem()") if problem]


def _mismatches(database: Database) -> list[str]:
    # One attempt: `rows` would wait out an outage for as long as the query may take.
    with database.connection(_MOST_SECONDS) as connection:
        return [
            f"{'Key' if file.name.endswith('_keys.sql') else 'Budget'} {name!r} {difference}."
            for file in numbered_files(FOLDER / "check")
            for name, difference in connection.execute(f"{file.read_text('utf-8')} ORDER BY 1, 2 LIMIT {_MOST_LISTED}")
        ]
