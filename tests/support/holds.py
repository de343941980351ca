"""Seeds holds with plain SQL, and reads their states. All of it suits both kinds of database."""

from uuid import UUID

from support.databases import sql

_SEED = """
    INSERT INTO cost_ledger_hold (id, tenant_id, idempotency_key, estimated_usd, state, created_at, expires_at{})
    SELECT coalesce(ids[n], gen_random_uuid()), tenants[1 + mod(n, cardinality(tenants))],
           coalesce(prefix || n, gen_random_uuid()::text), amount, state,
           now - age * interval '1 s' + (n - count) * interval '1 us', now - lapsed * interval '1 s'{}
    FROM (VALUES (%s::int, %s::uuid[], %s::text[], %s::text, %s::numeric, %s::text, %s::float8, %s::float8))
             given(count, ids, tenants, prefix, amount, state, age, lapsed),
         holdkeeper.clock() now, generate_series(1, count) n
    RETURNING id"""


def is_gateway(url):
    return sql(url, "SELECT kind FROM holdkeeper.installation") == [("gateway",)]


def hold_table(url):
    """For what a view cannot do."""
    return "cost_ledger_hold" if is_gateway(url) else "holdkeeper.hold"


def seed(url, count=1, *, lapsed=10, age=0, tenant="org:acme", amount="0.0085", state="held", ids=(), prefix=None):
    """Insert holds that no worker can renew, and return their ids, sorted.

    Their leases ended `lapsed` seconds ago; with None they have none. `tenant` may be a list, to use in turn.
    `ids` are integers. With a `prefix`, their references are PREFIX1, PREFIX2..., from the oldest on.
    """
    ids = [UUID(int=number) for number in ids]
    tenants = [tenant] if isinstance(tenant, str) else tenant
    required = (", resolved_provider, resolved_model", ", 'p', 'm'") if is_gateway(url) else ("", "")
    rows = sql(url, _SEED.format(*required), len(ids) or count, ids, tenants, prefix, amount, state, age, lapsed)
    return sorted(id for (id,) in rows)


def states(url, by=None):
    """Each hold's state, oldest first: a list, or a dictionary `by` a column."""
    rows = sql(url, f"SELECT {by or 'id'}, state FROM cost_ledger_hold ORDER BY created_at, id")
    return dict(rows) if by else [state for _, state in rows]


def in_state(url, wanted):
    return sorted(id for id, state in states(url, by="id").items() if state == wanted)
