"""What a team would write for itself in Python and psycopg: a transaction and a plain audit insert for each change.

It has the driver's defaults, prepared statements included, and keeps no hash chain.
"""

import uuid

from psycopg.types.json import Jsonb

TABLES = """
CREATE TABLE plain_budget (tenant text PRIMARY KEY, cap numeric, spent numeric DEFAULT 0, held numeric DEFAULT 0);
CREATE TABLE plain_hold (
    id uuid PRIMARY KEY DEFAULT gen_random_uuid(), tenant text, reference text, amount numeric, actual numeric,
    state text DEFAULT 'held', created_at timestamptz DEFAULT now(), expires_at timestamptz, closed_at timestamptz,
    reason text, UNIQUE (tenant, reference));
CREATE INDEX ON plain_hold (expires_at) WHERE state = 'held';
CREATE TABLE plain_audit (id bigserial PRIMARY KEY, at timestamptz DEFAULT now(), kind text, extra jsonb);
"""

COPY_HOLDS = """INSERT INTO plain_hold (tenant, reference, amount, expires_at)
                SELECT tenant_id, idempotency_key, estimated_usd, expires_at FROM cost_ledger_hold"""

AUDIT = "INSERT INTO plain_audit (kind, extra) VALUES (%s, %s)"


def tick(connection):
    """The specification's loop: choose 500, then a transaction for each."""
    lapsed = "state = 'held' AND expires_at < now()"
    expired = 0
    for (hold_id,) in connection.execute(f"SELECT id FROM plain_hold WHERE {lapsed} ORDER BY expires_at LIMIT 500"):
        with connection.transaction():
            tenant, amount = connection.execute(
                f"SELECT tenant, amount FROM plain_hold WHERE id = %s AND {lapsed} FOR UPDATE SKIP LOCKED", [hold_id]
            ).fetchone()
            connection.execute(AUDIT, ["expired", _extra(tenant, hold_id, amount)])
            connection.execute(
                "UPDATE plain_hold SET state = 'expired', closed_at = now(), reason = 'tick_expired' WHERE id = %s",
                [hold_id],
            )
        expired += 1
    return expired


# A transaction is a generator of statements, so that the sync and async callers send the same ones.


def reserve(tenant, amount):
    [available] = yield "SELECT cap - spent - held FROM plain_budget WHERE tenant = %s FOR UPDATE", [tenant]
    assert amount <= available
    [hold_id] = yield (
        "INSERT INTO plain_hold (tenant, reference, amount, expires_at)"
        " VALUES (%s, %s, %s, now() + interval '60 s') RETURNING id",
        [tenant, uuid.uuid4().hex, amount],
    )
    yield "UPDATE plain_budget SET held = held + %s WHERE tenant = %s", [amount, tenant]
    yield AUDIT, ["reserved", _extra(tenant, hold_id, amount)]
    return hold_id


def settle(hold_id, actual):
    tenant, amount = yield (
        "UPDATE plain_hold SET state = 'reconciled', actual = %s, closed_at = now()"
        " WHERE id = %s AND state = 'held' RETURNING tenant, amount",
        [actual, hold_id],
    )
    yield "UPDATE plain_budget SET held = held - %s, spent = spent + %s WHERE tenant = %s", [amount, actual, tenant]
    yield AUDIT, ["settled", _extra(tenant, hold_id, actual)]


def transact(connection, statements):
    row = None
    with connection.transaction():
        while True:
            try:
                cursor = connection.execute(*statements.send(row))
            except StopIteration as end:
                return end.value
            row = cursor.fetchone() if cursor.rownumber is not None else None


async def transact_async(connection, statements):
    row = None
    async with connection.transaction():
        while True:
            try:
                cursor = await connection.execute(*statements.send(row))
            except StopIteration as end:
                return end.value
            row = await cursor.fetchone() if cursor.rownumber is not None else None


def _extra(tenant, hold_id, amount):
    return Jsonb({"tenant": tenant, "hold_id": str(hold_id), "amount": str(amount)})
