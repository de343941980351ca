"""What readers must be told of history that has been pruned."""

from datetime import date, datetime

from holdkeeper.db.connection import Database
from holdkeeper.values import format_time


def pruning_note(database: Database) -> str:
    """A sentence to follow "nothing was found", with a space in front. Empty if nothing has ever been pruned."""
    rows = database.rows("SELECT complete_from FROM holdkeeper.horizon")
    if not rows:
        return ""
    complete_from: datetime = rows[0]["complete_from"]
    return f" Holds that closed before {format_time(complete_from.replace(microsecond=0))} may have been pruned."


def last_pruned_day(database: Database, tenant: str, first: date, last: date) -> date | None:
    """The last of these days on which some of the budget's charges are pruned."""
    query = """SELECT max(day) AS day FROM holdkeeper.pruned_total
               WHERE tenant_id = %s AND day BETWEEN %s AND %s AND charges > 0"""
    day: date | None = database.rows(query, [tenant, first, last], needs="ledger")[0]["day"]
    return day
