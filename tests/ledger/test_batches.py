"""A batch is only a faster way to make its calls one by one."""

import random
from uuid import UUID

import pytest
from support.books import apply, utc

from holdkeeper.testing import set_clock

TABLES = [
    "cost_ledger_hold",
    "(SELECT * FROM cost_ledger WHERE spent_usd <> 0)",  # charges that cancel out in one batch make no row
    "(SELECT * FROM holdkeeper.quarter_total WHERE spent <> 0)",
    "(SELECT tenant_id, quarter, quarter_spent FROM holdkeeper.budget WHERE quarter_spent <> 0)",
    "holdkeeper.budgets",
    "holdkeeper.charge",
    "holdkeeper.receipt",
    "holdkeeper.grants",
    "holdkeeper.credit_account",
    "holdkeeper.credit_draw",
    "(SELECT to_jsonb(kept) - 'id' FROM holdkeeper.kept_credit kept)",
]
OPS = ["reserve"] * 3 + ["heartbeat", "progress", "resize", "settle", "release", "refund", "adjust", "grant"]


def random_calls(chance, count, ids):
    """Few names, so that the same hold or reference often comes twice. `ids` grows with each reserve."""
    calls = []
    for _ in range(count):
        call = {"op": chance.choice(OPS), "amount": chance.choice(["0", "2.5", "2.5", "20", "20", "45", "-1"])}
        if call["op"] in ("reserve", "adjust", "grant"):
            call["tenant"] = chance.choice(["acme", "key", "wallet"] * 3 + ["nobody"])
        else:
            call["hold_id"] = chance.choice(ids[-6:])
        if call["op"] in ("reserve", "adjust", "grant", "refund"):
            call["reference"] = chance.choice("abcde")
        if call["op"] == "grant" and chance.random() < 0.5:
            call["terms"] = {"priority": chance.choice([1, 99]), "expires": 60}
        if call["op"] == "reserve":
            ids.append(UUID(int=chance.getrandbits(128)))
            call |= {"hold_id": ids[-1], "ttl_seconds": 60, "also": chance.choice([[], [], ["wallet"]])}
            call["exclusive"] = chance.random() < 0.2
            if chance.random() < 0.3:
                calls += [call, {"op": "withdraw"} | {name: call[name] for name in ("hold_id", "tenant", "reference")}]
                continue
        elif call["op"] in ("settle", "release") and chance.random() < 0.2:
            call["seen_version"] = chance.randrange(2)
        calls += [call] * chance.choice([1, 1, 1, 2])
    return calls


def outcome(ledger, connection, earlier, batches):
    with connection.transaction(force_rollback=True):
        results = apply(connection, earlier)
        ledger.using(connection).end_grant("wallet", "trial")  # so that some holds keep credit
        results += [result for batch in batches for result in apply(connection, batch)]
        tables = [connection.execute(f"SELECT to_jsonb(r) FROM {table} r ORDER BY 1").fetchall() for table in TABLES]
        records = connection.execute("SELECT to_jsonb(r) - 'id' FROM holdkeeper.audit_pending r ORDER BY id").fetchall()
    return results, tables, records


@pytest.mark.parametrize("seed", range(3))
def test_one_batch_gives_the_same_results_and_tables_as_single_calls(ledger, connect, seed):
    set_clock(ledger, utc("2026-05-15 12:00"))
    ledger.set_budget("key", cap=60, period="day", also=["acme"])
    ledger.set_budget("wallet", prepaid=True)
    ledger.grant("wallet", 50, reference="opening")
    ledger.grant("wallet", 30, reference="trial", priority=2)
    connection, chance, statuses = connect(autocommit=True), random.Random(seed), set()
    for _ in range(25):
        ids = [UUID(int=0)]
        earlier, calls = random_calls(chance, 10, ids), random_calls(chance, chance.randint(2, 50), ids)
        singly = outcome(ledger, connection, earlier, [[call] for call in calls])
        assert outcome(ledger, connection, earlier, [calls]) == singly
        statuses |= {result["status"] for result in singly[0]}
    assert statuses >= {"ok", "replayed", "conflict", "over_budget", "hold_closed", "invalid_input", "unknown_hold"}
