"""What the sealer writes. Reading with `chain` recomputes every hash by the published recipe."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import psycopg
import pytest
from support import holdkeeper, sql, wait_until
from support.holds import seed
from support.sweeping import assert_chained, chain, open_transaction, set_default, tick

from holdkeeper import Ledger, Release
from holdkeeper.audit.chain import seal
from holdkeeper.db.connection import Database
from holdkeeper.testing import lapse, set_clock

HOSTILE_NAMES = [
    "../../etc/passwd",
    "/",
    "..",
    "C:\\con",
    '","kind":"forged',
    "'; DROP TABLE cost_ledger; --",
    "".join(map(chr, range(1, 256))),
    "\x1b[2J\r\n",
    "\u2028\u2029\u202e\ufeff\uffff\U0010ffff",
    "\\u0000 \\n %s {0} @host@",
    "é",
    "e\u0301",
    "株式会社",
    "🦊" * 255,
    " ",
    "NULL",
]


def no_floats(text):
    raise AssertionError(f"{text} is a float")


def exported(url):
    text = holdkeeper(url, "audit", "export").stdout
    assert re.fullmatch(r"[ -~\n]*", text), "only printable ASCII may reach a terminal"
    records = [json.loads(line, parse_float=no_floats) for line in text.splitlines()]
    assert_chained(records)
    return records


def assert_paths_are_unique_and_safe(records):
    paths = {record["path"].lower() for record in records}
    assert len(paths) == len(records)
    for path in paths:
        assert re.fullmatch(r"memories/decisions/ai-invocations/[0-9][a-z0-9_-]{1,250}\.md", path)


def test_an_expiry_has_the_published_form(any_url):
    set_default(any_url, "timezone = 'Asia/Tokyo'")
    with Ledger(any_url) as ledger:
        set_clock(ledger, datetime(2026, 5, 15, 9, 30, 30, tzinfo=UTC))
        [id] = seed(any_url, lapsed=30)
        tick_id = ledger.run_tick().tick_id
    record = exported(any_url)[-3]
    assert list(record) == ["seq", "ts_ns", "op", "path", "extra", "prev_chain", "chain"]
    assert (record["ts_ns"], record["op"]) == (1778837430000000000, "put")
    assert record["path"] == f"memories/decisions/ai-invocations/1778837430000_org-acme_hold-expired_{id}.md"
    assert record["extra"] == {
        "kind": "ai.hold_expired",
        "tenant_id": "org:acme",
        "hold_id": str(id),
        "expires_at": "2026-05-15T09:30:00Z",
        "refund_amount_usd": "0.0085",
        "tick_id": tick_id,
    }


def test_amounts_have_no_exponent_and_no_trailing_zeros(url):
    amounts = {"1e-12": "0.000000000001", "100.00": "100", "0.000": "0", "1e14": "100000000000000"}
    for number, amount in enumerate(amounts, 1):
        seed(url, ids=[number], amount=amount)
    tick(url)
    assert [record["extra"]["refund_amount_usd"] for record in chain(url, "ai.hold_expired")] == [*amounts.values()]


def test_hostile_tenant_names_hash_as_published_and_get_safe_unique_paths(any_url):
    with Ledger(any_url) as ledger:
        set_clock(ledger, datetime(2026, 5, 15, tzinfo=UTC))  # so that time tells no two paths apart
        for name in HOSTILE_NAMES:
            seed(any_url, 2, tenant=name)
        ledger.run_tick()
    records = exported(any_url)
    assert {record["extra"].get("tenant_id") for record in records} == {*HOSTILE_NAMES, None}
    assert_paths_are_unique_and_safe(records)


def test_every_change_is_recorded_without_its_reference_note_or_metadata(url):
    tenant, *others = HOSTILE_NAMES[4:10]
    with Ledger(url) as ledger:
        set_clock(ledger, datetime(2026, 5, 15, tzinfo=UTC))
        for name in others:
            ledger.set_budget(name, cap="100.50", timezone="Europe/Berlin")
        ledger.set_budget(tenant, prepaid=True, also=others)
        ledger.grant(tenant, 50, reference="private-1")
        ledger.adjust(tenant, "-0.5", reference="private-2", note="private")
        settled, released, expired, judged = (
            ledger.reserve(tenant, 1.5, ttl=60, reference=f"private-{name}", metadata={"private": 0.5}).id
            for name in "abcd"
        )
        ledger.heartbeat(settled)
        ledger.resize(settled, 2)
        ledger.progress(settled, 1)
        ledger.settle(settled, 3)
        ledger.refund(settled, 1, reference="private-3", note="private")
        ledger.release(released, "private")
        lapse(ledger, expired)
        ledger.run_tick()
        set_clock(ledger, None)
        ledger.reconcile_holds(older_than=0, reconciler=lambda hold: Release(), timeout=60)
    records = exported(url)
    assert "private" not in json.dumps(records)
    assert_paths_are_unique_and_safe(records)
    about = [record["extra"].get("hold_id") for record in records if record["extra"]["kind"] != "ai.credit_used"]
    assert [about.count(str(id)) for id in (settled, released, expired, judged)] == [5, 2, 4, 2]
    assert about.count(None) == len(others) + 4
    used = [record["extra"]["amount_usd"] for record in records if record["extra"]["kind"] == "ai.credit_used"]
    assert sum(map(float, used)) == -0.5 + 3 - 1


@pytest.mark.parametrize(
    "edit", ["UPDATE holdkeeper.audit SET op = 'x'", "DELETE FROM holdkeeper.audit", "TRUNCATE holdkeeper.audit"]
)
def test_the_table_is_append_only(url, edit):
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match="append-only"):
        sql(url, edit)


def test_writers_never_wait_for_the_chain(url):
    with Ledger(url) as ledger:
        ledger.set_budget("acme", cap=10)
        with open_transaction(url, "SELECT holdkeeper.seal(); LOCK TABLE holdkeeper.audit, holdkeeper.chain_head"):
            ledger.settle(ledger.reserve("acme", 1, ttl=60).id, 1)
            seed(url)
    assert len(chain(url, seal=True)) == 4


def test_open_and_rolled_back_transactions_neither_stall_the_chain_nor_leave_gaps(url):
    insert = "INSERT INTO cost_ledger_hold (tenant_id, estimated_usd) VALUES (%s, 1)"
    with open_transaction(url, insert, "slow"), open_transaction(url, insert, "undone") as undone:
        seed(url, tenant="quick")
        assert len(chain(url, seal=True)) == 1
        undone.rollback()
    assert [record["extra"]["tenant_id"] for record in chain(url, seal=True)] == ["quick", "slow"]


def test_a_tick_seals_its_own_records_behind_a_backlog_of_several_batches(url):
    seed(url, 4500, lapsed=-600)
    seed(url)
    tick(url)
    records = chain(url)
    assert (len(records), records[-1]["extra"]["kind"]) == (4505, "ai.cleanup_run_completed")


def test_sealers_take_turns_when_the_default_isolation_is_serializable(url):
    seed(url, 3)
    set_default(url, "default_transaction_isolation = serializable")
    waiting = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
    with Database(url, timeout=60, retry=False) as database, ThreadPoolExecutor() as pool:
        with open_transaction(url, "SELECT holdkeeper.seal()"):
            second = pool.submit(seal, database)
            wait_until(lambda: sql(url, waiting))
        assert second.result().chain == chain(url)[2]["chain"]


def test_a_records_fields_are_stated_in_the_order_that_the_hash_needs(any_url):
    [(source,)] = sql(any_url, "SELECT prosrc FROM pg_proc WHERE proname = 'record_fields'")
    keys = re.findall(r'"(\w+)":', source)
    assert keys == sorted(set(keys)) and "kind" in keys


def test_a_state_that_was_edited_by_hand_does_not_stop_the_chain(ledger, url):
    hold = ledger.reserve("acme", 1, ttl=60)
    sql(url, "UPDATE cost_ledger_hold SET state = %s", 'was "held"')
    ledger.settle(hold.id, 1)
    tick(url)
    assert exported(url)[-1]["extra"]["state"] == 'was "held"'
