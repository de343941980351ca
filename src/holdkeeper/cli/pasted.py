"""Trim what people paste. A name may really have a space at an end, so one that exists exactly as given is kept.

A prefix is never trimmed: the shorter one would match other holds, whose money a policy could then release.
"""

from holdkeeper.db.connection import Database
from holdkeeper.values import Text, to_hold_id, to_text, trim


def tenant(database: Database, text: Text) -> Text:
    # The table, not the view: it also has tenants whose only holds were inserted by hand.
    return _trim_unless_found(database, text, "SELECT FROM holdkeeper.budget WHERE tenant_id = %(text)s")


def hold_reference(database: Database, text: str, of_tenant: str | None) -> str:
    query = "SELECT FROM holdkeeper.holds WHERE reference = %(text)s AND coalesce(tenant = %(tenant)s, true)"
    return _trim_unless_found(database, text, query, tenant=of_tenant and to_text(of_tenant, "tenant"))


def budget_call_reference(database: Database, text: Text, op: str, of_tenant: str) -> Text:
    """If an earlier grant or adjustment had this exact reference, trimming it would move the money again."""
    query = "SELECT FROM holdkeeper.receipt WHERE reference = %(text)s AND op = %(op)s AND tenant_id = %(tenant)s"
    return _trim_unless_found(database, text, query, op=op, tenant=to_text(of_tenant, "tenant"))


def refund_reference(database: Database, text: Text, hold_id: str) -> Text:
    """The same for a refund, whose reference is unique within its hold's tenant."""
    query = """SELECT FROM holdkeeper.receipt WHERE reference = %(text)s AND op = 'refund'
               AND tenant_id = (SELECT tenant FROM holdkeeper.holds WHERE hold_id = %(hold_id)s)"""
    return _trim_unless_found(database, text, query, hold_id=to_hold_id(hold_id))


def _trim_unless_found(database: Database, text: Text, query: str, **params: object) -> Text:
    if text is None or text == trim(text):
        return text
    [row] = database.rows(f"SELECT EXISTS ({query})", params | {"text": to_text(text, "a name")}, needs="ledger")
    return text if row["exists"] else trim(text)
