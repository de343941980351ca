"""The sweeper's acceptance criteria and clauses, on both kinds of database."""

import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

from support import holdkeeper_json, sql
from support.holds import hold_table, in_state, is_gateway, seed
from support.sweeping import (
    STAGES,
    Gate,
    add_trigger,
    assert_expired_once,
    chain,
    counts,
    drop_trigger,
    open_transaction,
    tick,
)
from ulid import ULID

from holdkeeper import Ledger


def rows(url, ids):
    return sql(url, f"SELECT xmin::text, * FROM {hold_table(url)} WHERE id = ANY (%s) ORDER BY id", ids)


def test_ac1_lapsed_holds_expire_with_chained_records_and_spend_is_unchanged(any_url):
    if is_gateway(any_url):
        columns = "tenant_id, period, spent_usd, monthly_cap_usd"
        sql(any_url, f"INSERT INTO cost_ledger ({columns}) VALUES ('org:acme', current_date, 50, 100)")
    else:
        with Ledger(any_url) as ledger:
            ledger.set_budget("org:acme", cap=100)
            ledger.adjust("org:acme", 50, reference="before")
    ids = seed(any_url, 3)

    report = tick(any_url)

    assert counts(report) == (3, 3, 0)
    assert_expired_once(any_url, ids)
    closed = "SELECT refund_reason, refunded_at BETWEEN expires_at AND now(), actual_usd FROM cost_ledger_hold"
    assert sql(any_url, closed) == [("tick_expired", True, None)] * 3
    assert sql(any_url, "SELECT spent_usd FROM cost_ledger") == [(Decimal(50),)]


def test_ac2_live_holds_are_untouched(any_url):
    lapsed, live = seed(any_url, 2), seed(any_url, 3, lapsed=-600)
    before = rows(any_url, live)
    assert counts(tick(any_url)) == (2, 2, 0)
    assert_expired_once(any_url, lapsed)
    assert rows(any_url, live) == before


def test_ac3_closed_holds_are_untouched(any_url):
    closed = [id for state in ("reconciled", "refunded", "expired") for id in seed(any_url, state=state)]
    before = rows(any_url, closed)
    assert counts(tick(any_url)) == (0, 0, 0)
    assert rows(any_url, closed) == before


def test_ac4_a_locked_hold_is_skipped_and_expires_on_the_next_tick(any_url):
    locked, *others = seed(any_url, 3)
    with open_transaction(any_url, "SELECT FROM cost_ledger_hold WHERE id = %s FOR UPDATE", locked):
        assert counts(tick(any_url)) == (2, 2, 0)
        assert in_state(any_url, "held") == [locked]
    assert counts(tick(any_url)) == (1, 1, 0)
    assert_expired_once(any_url, [locked, *others])


def test_ac5_a_failed_audit_write_rolls_back_its_own_hold_only(any_url, caplog):
    first, bad, last = seed(any_url, 3)
    add_trigger(any_url, f"NEW.hold_id = '{bad}'", "RAISE 'injected'", on="BEFORE INSERT ON holdkeeper.audit_pending")

    report = tick(any_url)

    assert counts(report) == (3, 2, 1)
    assert_expired_once(any_url, [first, last])
    [logged] = caplog.records
    assert (logged.event, logged.hold_id, logged.error) == ("expiry_hold_failed", str(bad), "injected")
    drop_trigger(any_url)
    assert counts(tick(any_url)) == (1, 1, 0)
    assert_expired_once(any_url, [first, bad, last])


def test_ac6_a_tick_takes_500_of_5000_and_later_ticks_take_the_rest(any_url):
    ids = seed(any_url, 5000)
    assert counts(tick(any_url)) == (500, 500, 0)
    assert len(in_state(any_url, "held")) == 4500
    assert [tick(any_url).holds_processed for _ in range(10)] == [500] * 9 + [0]
    assert_expired_once(any_url, ids)


def test_clause11_each_tick_has_one_ulid_on_all_its_records(any_url):
    expected, began = [], time.time()
    for _ in range(2):
        seed(any_url, 2)
        tick_id = tick(any_url).tick_id
        assert began - 1 <= ULID.from_str(tick_id).timestamp <= time.time()
        expected += [tick_id] * 7
    extras = [record["extra"] for record in chain(any_url)]
    assert [extra["tick_id"] for extra in extras if extra["kind"] != "ai.hold_reserved"] == expected
    assert len(set(expected)) == 2


def test_clause15_the_record_is_written_before_the_update_in_its_transaction(any_url):
    ids = seed(any_url, 3)
    ours = "hold_id = NEW.id AND kind = 'hold_expired' AND xmin::text::bigint >= txid_current()"
    add_trigger(any_url, "true", f"ASSERT EXISTS (SELECT FROM holdkeeper.audit_pending WHERE {ours})")
    assert counts(tick(any_url)) == (3, 3, 0)
    events = [(record["extra"]["kind"], record["extra"].get("hold_id")) for record in chain(any_url)][-10:]
    assert events == [(stage, str(id)) for id in ids for stage in STAGES] + [("ai.cleanup_run_completed", None)]


def test_clause15_completed_appears_only_after_the_holds_own_commit(any_url):
    first, second = seed(any_url, 2)
    gate = Gate(any_url, second)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(tick, any_url)
        try:
            gate.reached()
            chain(any_url, seal=True)
            assert_expired_once(any_url, [first])
        finally:
            gate.open()
    assert counts(running.result()) == (2, 2, 0)
    assert_expired_once(any_url, [first, second])


def test_clause16_holds_expire_and_are_reported_in_id_order(any_url):
    numbers = [2**127 + 1, 7, 2**128 - 1, 3, 2**64]
    ids = sorted(seed(any_url, ids=[number], lapsed=100 - place)[0] for place, number in enumerate(numbers))
    assert list(tick(any_url).expired_hold_ids) == ids
    texts = list(map(str, ids))
    assert [record["extra"]["hold_id"] for record in chain(any_url, "ai.hold_expired")] == texts
    assert [run["extra"]["expired_hold_ids"] for run in chain(any_url, "ai.cleanup_run_completed")] == [texts]


def test_the_tick_command_prints_the_report(any_url):
    ids = seed(any_url, 2)
    report = holdkeeper_json(any_url, "tick")
    assert report.pop("duration_ms") >= 0
    assert report == {
        "holds_processed": 2,
        "holds_succeeded": 2,
        "holds_failed": 0,
        "tick_id": chain(any_url)[-1]["extra"]["tick_id"],
        "expired_hold_ids": list(map(str, ids)),
    }
