"""The support page's one search: what does this pasted text name?"""

from typing import Any

from holdkeeper.db.connection import Database
from holdkeeper.values import to_text, trim

# The receipt of a refund of everything has no amount. Once its hold is pruned, that is unknown.
_RECEIPTS = """
    SELECT op AS kind, tenant_id AS tenant, reference, hold_id, note, at, holdkeeper.local_day(budget, at) AS day,
           coalesce(amount, (SELECT -sum(amount) FROM holdkeeper.charge
                             WHERE (hold_id, kind) = (receipt.hold_id, 'refund')
                               AND reference = receipt.reference COLLATE "default"),
                    (SELECT 0 FROM holdkeeper.hold WHERE id = receipt.hold_id)) AS amount
    FROM holdkeeper.receipt JOIN holdkeeper.budget USING (tenant_id)
    WHERE reference = %s AND op IN ('grant', 'refund', 'adjust')
    ORDER BY at DESC, tenant_id, op LIMIT %s OFFSET %s
"""

_IS_EXACT = """
    SELECT EXISTS (SELECT FROM holdkeeper.budget WHERE tenant_id = %(text)s)
        OR EXISTS (SELECT FROM holdkeeper.holds WHERE reference = %(text)s)
        OR EXISTS (SELECT FROM holdkeeper.receipt WHERE reference = %(text)s) AS is_exact
"""


def trim_unless_exact(database: Database, text: str) -> str:
    """Pasted text often has a space at an end. A name or a reference may too, so one that exists as given is kept."""
    [row] = database.rows(_IS_EXACT, {"text": to_text(text, "the search")}, needs="ledger")
    return text if row["is_exact"] else trim(text)


def receipts(database: Database, reference: str, *, limit: int, offset: int) -> list[dict[str, Any]]:
    """The grants, refunds and adjustments with this reference, newest first."""
    return database.rows(_RECEIPTS, [reference, limit, offset], needs="ledger")
