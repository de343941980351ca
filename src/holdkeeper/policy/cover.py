"""The record of which references a policy covers. Every sweeper leaves those holds alone."""

from typing import Any

from holdkeeper.db.connection import Database
from holdkeeper.errors import Conflict, HoldkeeperError
from holdkeeper.values import to_text


def cover(database: Database, prefix: str, policy_name: str) -> None:
    database.rows("SELECT holdkeeper.cover_prefix(%s::text, %s::text)", [prefix, policy_name], needs="ledger")


def note_run(database: Database, prefix: str, new_failures: int, error: str | None, *, ends_clean_pass: bool) -> bool:
    """False if the prefix is no longer covered."""
    [row] = database.rows(
        "SELECT holdkeeper.note_policy_run(%s::text, %s::integer, %s::text, %s) AS is_covered",
        [prefix, new_failures, error, ends_clean_pass],
    )
    return bool(row["is_covered"])


def covers(database: Database) -> list[dict[str, Any]]:
    return database.rows(
        """SELECT prefix, reconciler, covered_at, last_run_at, failures, last_error,
                  extract(epoch FROM holdkeeper.clock() - coalesce(last_run_at, covered_at))::float8 AS idle_seconds,
                  coalesce(open_holds, 0) AS open_holds, coalesce(lapsed_holds, 0) AS lapsed_holds
           FROM holdkeeper.policy LEFT JOIN (
               SELECT covered_by, count(*) AS open_holds, count(*) FILTER (WHERE expires_at < at) AS lapsed_holds
               FROM holdkeeper.holds
               WHERE state = 'held' AND reference ^@ ANY (ARRAY(SELECT prefix FROM holdkeeper.policy))
               GROUP BY covered_by
           ) counted ON covered_by = prefix
           ORDER BY prefix""",
        needs="ledger",
    )


def drop(database: Database, prefix: str, *, force: bool) -> None:
    [row] = database.rows(
        "SELECT * FROM holdkeeper.drop_prefix(%s::text, %s)",
        [to_text(prefix, "prefix"), force],
        needs="ledger",
    )
    if row["status"] == "unknown":
        raise HoldkeeperError(f"No policy covers the prefix {prefix!r}; see `holdkeeper policy list`.")
    if row["status"] == "lapsed":
        raise Conflict(
            f"{row['lapsed']} holds under {prefix!r} have lapsed, and with no cover the next tick would expire them "
            "even if their work is still running; close them first, or add --force."
        )
