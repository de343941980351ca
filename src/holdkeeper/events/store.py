"""Events in the database: list them, claim them, and record their delivery. The rules are in 88_delivery.sql."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from holdkeeper.db.connection import Database
from holdkeeper.events.message import Event
from holdkeeper.values import to_text

_DELIVERY = """
    WITH pending AS (
        SELECT seq, at, attempts, last_attempt_at, last_error FROM holdkeeper.event
        WHERE delivery = 'pending' AND EXISTS (SELECT FROM holdkeeper.webhook_in_use)
    ), held_up AS (  -- all but the rejected ones
        SELECT * FROM pending WHERE last_error IS NULL OR seq > (
            SELECT coalesce(max(seq), 0) FROM holdkeeper.event
            WHERE delivery = 'delivered' AND seq > (SELECT min(seq) FROM pending))
    )
    SELECT true AS in_use, extract(epoch FROM moment - seen_at)::float8 AS unattended_seconds,
           (SELECT count(*) FROM pending) AS pending,
           (SELECT count(*) FROM pending) - (SELECT count(*) FROM held_up) AS rejected,
           greatest(extract(epoch FROM moment - (SELECT min(at) FROM held_up)), 0)::float8 AS oldest_pending_seconds,
           (SELECT count(last_error) FROM held_up) AS failing,
           (SELECT coalesce(max(attempts), 0) FROM held_up WHERE last_error IS NOT NULL) AS most_attempts,
           (SELECT last_error FROM pending WHERE last_error IS NOT NULL
            ORDER BY last_attempt_at DESC LIMIT 1) AS last_error,
           (SELECT count(*) FROM holdkeeper.event
            WHERE delivery = 'failed' AND at > moment - interval '96 hours') AS given_up
    FROM holdkeeper.webhook_in_use, holdkeeper.clock() moment
"""


@dataclass(frozen=True, slots=True)
class Claim:
    seq: int
    attempt: int
    event: Event
    is_given_up: bool  # its three days are over, so it is not to be sent


@dataclass(frozen=True, slots=True)
class Outcome:
    claim: Claim
    error: str | None  # None if the event was delivered
    retry_after: float = 0  # the seconds that the receiver asked to wait


@dataclass(frozen=True, slots=True)
class Delivery:
    """How the webhook is doing."""

    in_use: bool = False
    unattended_seconds: float | None = None  # since a daemon with the URL last looked for events
    pending: int = 0
    # Pending events that failed, while a later one was delivered. So the fault is with them, and not with the webhook.
    rejected: int = 0
    oldest_pending_seconds: float = 0  # of those that are not rejected
    failing: int = 0  # pending events that are not rejected, and whose last attempt failed
    most_attempts: int = 0  # of the failing ones
    last_error: str | None = None
    given_up: int = 0  # in the last day


def list_events(
    database: Database, *, tenant: str | None = None, type: str | None = None, delivery: str | None = None, limit: int
) -> list[dict[str, Any]]:
    """Newest first: the rows of the view `holdkeeper.events`, each with its `text`."""
    filters = {"tenant = %s": tenant, "type = %s": type, "delivery = %s": delivery}
    given = {test: to_text(value, "a filter") for test, value in filters.items() if value is not None}
    rows = database.rows(
        f"SELECT * FROM holdkeeper.events WHERE {' AND '.join(given) or 'true'} ORDER BY seq DESC LIMIT %s",
        [*given.values(), limit],
        needs="ledger",
    )
    return [row | {"text": _event(row).sentence()} for row in rows]


def delivery(database: Database) -> Delivery:
    rows = database.rows(_DELIVERY, is_quick=True)
    return Delivery(**rows[0]) if rows else Delivery()


def claim(database: Database, most: int, *, with_retries: bool, seconds: float) -> list[Claim]:
    rows = database.rows(
        """SELECT seq, attempts, delivery, id, at, type, data
           FROM holdkeeper.claim_events(%s::int, %s, %s::float8) ORDER BY seq""",
        [most, with_retries, seconds],
    )
    return [Claim(row["seq"], row["attempts"], _event(row), row["delivery"] == "failed") for row in rows]


def finish(database: Database, ended: Sequence[Outcome]) -> None:
    database.rows(
        "SELECT holdkeeper.finish_attempts(%s::bigint[], %s::int[], %s::text[], %s::float8[])",
        [
            [outcome.claim.seq for outcome in ended],
            [outcome.claim.attempt for outcome in ended],
            [outcome.error for outcome in ended],
            [float(outcome.retry_after) for outcome in ended],
        ],
    )


def retry_now(database: Database) -> None:
    database.rows("SELECT holdkeeper.retry_events()")


def _event(row: dict[str, Any]) -> Event:
    return Event(row["id"], row["at"], row["type"], row["data"])
