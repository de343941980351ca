"""Holds as an operator sees them: what will close each, and what has happened to it."""

from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from typing import Any, TypeAlias
from uuid import UUID

from holdkeeper.db.connection import Database
from holdkeeper.db.results import HOLD_COLUMNS, hold_from_view
from holdkeeper.errors import InvalidInput
from holdkeeper.values import format_duration, to_hold_id, to_text

# The fields of a Hold, with `reserved`, `net_cost` and `closed_by`.
HoldReport: TypeAlias = dict[str, Any]

_COLUMNS = f"{HOLD_COLUMNS}, trim_scale(reserved) AS reserved, trim_scale(net_cost) AS net_cost, covered_by"
_EPOCH = datetime.fromtimestamp(0, UTC)

# One statement reads all the tables. With two, a change that was sealed in between would be missed.
_HISTORY = """
    SELECT seq, NULL::bigint AS id, ts_ns, extra
    FROM (SELECT seq, ts_ns, extra FROM holdkeeper.carried_record
          UNION ALL SELECT seq, ts_ns, extra FROM holdkeeper.audit) sealed
    WHERE (extra ->> 'hold_id') COLLATE "C" = %(hold_id)s::text
    UNION ALL
    SELECT NULL, id, ts_ns, extra FROM holdkeeper.unsealed WHERE hold_id = %(hold_id)s::uuid
    ORDER BY seq, id
"""


def list_holds(
    database: Database,
    *,
    tenant: str | None = None,
    state: str | None = "held",
    prefix: str | None = None,
    largest_first: bool = False,
    limit: int,
    offset: int = 0,
) -> list[HoldReport]:
    """Open holds come oldest first, and others newest first. `tenant` matches any of a hold's budgets."""
    tests = {"%s = ANY (tenant || also)": tenant, "state = %s": state, "starts_with(reference, %s)": prefix}
    given = {test: to_text(value, "a filter") for test, value in tests.items() if value is not None}
    order = "reserved DESC" if largest_first else "held_at" if state == "held" else "held_at DESC"
    return _reports(database, " AND ".join(given) or "true", order, [*given.values(), limit, offset])


def search_holds(
    database: Database, id_or_reference: str, tenant: str | None = None, *, limit: int = 100, offset: int = 0
) -> list[HoldReport]:
    """The hold with this id, or else those with this reference, which several tenants may use."""
    hold_id = None
    with suppress(InvalidInput):
        hold_id = to_hold_id(id_or_reference)
    found = _reports(
        database,
        "(hold_id = %s OR reference = %s) AND coalesce(tenant = %s, true)",
        "held_at DESC",
        [hold_id, to_text(id_or_reference, "a reference"), tenant and to_text(tenant, "tenant"), limit, offset],
    )
    return [hold for hold in found if hold["id"] == hold_id] or found


def history(database: Database, hold_id: UUID) -> list[dict[str, Any]]:
    """The hold's records, in order: each is the record's `extra`, with `seq`, `at` and `by`.

    Changes that are not sealed yet come last, with no `seq`.
    """
    records = database.rows(_HISTORY, {"hold_id": str(hold_id)})
    return [
        {
            "seq": record["seq"],
            "at": _EPOCH + timedelta(microseconds=record["ts_ns"] // 1000),
            "by": _by(record["extra"]),
        }
        | record["extra"]
        for record in records
    ]


def _by(extra: dict[str, Any]) -> str:
    if "tick_id" in extra:
        return f"the sweeper, tick {extra['tick_id']}"
    who = f"policy {extra['policy']}" if "policy" in extra else extra.get("actor")
    return f"{who} (role {extra.get('role')})"


def _reports(database: Database, condition: str, order: str, params: list[object]) -> list[HoldReport]:
    """`params` are those of the condition, then the limit and the offset."""
    # The ids are chosen first, or the view would look up the policy of every hold that matches.
    rows = database.rows(
        f"""SELECT {_COLUMNS} FROM holdkeeper.holds WHERE hold_id = ANY (ARRAY(
                SELECT hold_id FROM holdkeeper.holds WHERE {condition} ORDER BY {order}, hold_id LIMIT %s OFFSET %s))
            ORDER BY {order}, hold_id""",
        params,
        needs="ledger",
    )
    return [
        asdict(hold_from_view(row))
        | {"reserved": row["reserved"], "net_cost": row["net_cost"], "closed_by": _what_will_close(row)}
        for row in rows
    ]


def _what_will_close(row: dict[str, Any]) -> str | None:
    if row["state"] != "held":
        return None
    if row["covered_by"] is not None:
        return f"the policy for '{row['covered_by']}'"
    if row["expires_at"] is None:
        return "nothing but its worker or an operator"
    seconds_left = (row["expires_at"] - row["at"]).total_seconds()
    if seconds_left < 0:
        return f"the next tick; it lapsed {format_duration(-seconds_left)} ago"
    return f"the sweeper, unless renewed in {format_duration(seconds_left)}"
