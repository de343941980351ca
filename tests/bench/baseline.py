"""What a careful team would write for itself in Python and psycopg.

Each call is one transaction of prepared statements: a conditional UPDATE of each budget, the hold's row, and an audit
insert that is built in SQL. It keeps no hash chain.
"""

import uuid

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

AUDIT = """INSERT INTO plain_audit (kind, extra)
           VALUES (%s, jsonb_build_object('tenant', %s::text, 'hold_id', %s::uuid, 'amount', %s::numeric))"""


def tick(connection):
    """The specification's loop: choose 500, then a transaction for each."""
    lapsed = "state = 'held' AND expires_at < now()"
    expired = 0
    for (hold_id,) in connection.execute(f"SELECT id FROM plain_hold WHERE {lapsed} ORDER BY expires_at LIMIT 500"):
        with connection.transaction():
            tenant, amount = connection.execute(
                f"SELECT tenant, amount FROM plain_hold WHERE id = %s AND {lapsed} FOR UPDATE SKIP LOCKED", [hold_id]
            ).fetchone()
            connection.execute(AUDIT, ["expired", tenant, hold_id, amount])
            connection.execute(
                "UPDATE plain_hold SET state = 'expired', closed_at = now(), reason = 'tick_expired' WHERE id = %s",
                [hold_id],
            )
        expired += 1
    return expired


# A transaction is a generator of statements, so that the sync and async callers send the same ones.


def reserve(budgets, amount):
    """`budgets` are the tenant, and then its organisation if it has one."""
    for name in budgets:
        fits = "UPDATE plain_budget SET held = held + %s WHERE tenant = %s AND cap - spent - held >= %s"
        assert (yield fits, [amount, name, amount]).rowcount
    hold_id = uuid.uuid4()
    yield (
        "INSERT INTO plain_hold (id, tenant, reference, amount, expires_at)"
        " VALUES (%s, %s, %s, %s, now() + interval '60 s')",
        [hold_id, budgets[0], hold_id.hex, amount],
    )
    yield AUDIT, ["reserved", budgets[0], hold_id, amount]
    return hold_id


def settle(budgets, hold_id, amount, actual):
    closes = (
        "UPDATE plain_hold SET state = 'reconciled', actual = %s, closed_at = now() WHERE id = %s AND state = 'held'"
    )
    assert (yield closes, [actual, hold_id]).rowcount
    for name in budgets:
        yield "UPDATE plain_budget SET held = held - %s, spent = spent + %s WHERE tenant = %s", [amount, actual, name]
    yield AUDIT, ["settled", budgets[0], hold_id, actual]


def transact(connection, statements):
    cursor = None
    with connection.transaction():
        while True:
            try:
                cursor = connection.execute(*statements.send(cursor), prepare=True)
            except StopIteration as end:
                return end.value


async def transact_async(connection, statements):
    cursor = None
    async with connection.transaction():
        while True:
            try:
                cursor = await connection.execute(*statements.send(cursor), prepare=True)
            except StopIteration as end:
                return end.value
