"""Work that ran unreserved gets its hold afterwards, so that its reference guards its cost like any other's.

The first call is a reserve of nothing, which needs no room. If the reference has a hold already, it finds that one.
Ordinary calls then report the cost.
"""

from uuid import UUID

from holdkeeper.client.tickets import Call
from holdkeeper.db.results import Result

RELEASE_REASON = "unreserved"
_TTL_SECONDS = 60  # in case the process dies before it has closed the hold


def late_reserve(reserve: Call) -> Call:
    same = ("op", "hold_id", "tenant", "reference", "also", "metadata", "actor")
    call = {name: reserve[name] for name in same if name in reserve}
    return call | {"amount": "0", "ttl_seconds": _TTL_SECONDS, "after_work": True}


def found_id(answer: Result) -> str:
    return UUID(answer["hold_id"]).hex


def on_found_hold(calls: list[Call], reserve: Call, hold_id: str) -> list[Call]:
    """Address the calls to the hold that the late reserve found. Another caller's hold is theirs to release."""
    is_own = hold_id == reserve["hold_id"]
    return [call | {"hold_id": hold_id} for call in calls if is_own or call["op"] != "release"]
