"""With on_outage="allow", a block runs in an outage, and its cost is recorded once when the database is back."""

import gc
import json
import logging
import re
from contextlib import ExitStack
from decimal import Decimal

import psycopg
import pytest
from support import Proxy, holdkeeper, sql, wait_until
from support.clients import (
    cut_off,
    finished,
    locked,
    meet_outage,
    outage_is_over,
    program,
    repeat_from,
    start,
    totals,
    wait_for_outbox,
)
from support.holds import states

from holdkeeper import (
    Blocked,
    Conflict,
    HoldClosed,
    HoldkeeperError,
    InvalidInput,
    Ledger,
    OverBudget,
    SchemaError,
    Unavailable,
    UnknownTenant,
)
from holdkeeper.client import outage, outbox
from holdkeeper.client.calls import reserve_call
from holdkeeper.client.late_holds import check_late_reserve
from holdkeeper.db import schema


@pytest.fixture
def direct(url):
    with Ledger(url) as ledger:
        yield ledger


@pytest.fixture
def cut_ledger(proxy):
    """A ledger that allows outages, in one."""
    with Ledger(proxy.url, timeout=1, on_outage="allow") as ledger:
        cut_off(proxy)
        meet_outage(ledger)
        yield ledger


def recover(proxy, *ledgers):
    proxy.heal()
    for ledger in ledgers:
        wait_for_outbox(ledger)


def work(ledger, *, noted=None, actual=None, tenant="acme", **options):
    with ledger.hold(tenant, 10, ttl=None, **options) as hold:
        if noted is not None:
            hold.note(noted)
        if actual is not None:
            hold.settle(actual)
    return hold


def test_on_outage_comes_from_the_argument_or_the_variable(url, monkeypatch):
    for variable, argument, allows in [("", None, False), ("allow", None, True), ("allow", "refuse", False)]:
        monkeypatch.setenv("HOLDKEEPER_ON_OUTAGE", variable)
        assert Ledger(url, on_outage=argument)._allows_outage is allows
    with pytest.raises(InvalidInput, match="on_outage must be 'refuse' or 'allow', not True"):
        Ledger(url, on_outage=True)
    monkeypatch.setenv("HOLDKEEPER_ON_OUTAGE", "yes")
    with pytest.raises(InvalidInput, match="HOLDKEEPER_ON_OUTAGE must be 'refuse' or 'allow', not 'yes'"):
        Ledger(url)


def test_every_method_works_and_the_cost_reaches_all_budgets(connect, direct, proxy, url, caplog):
    direct.set_budget("team", cap=1, mode="blocked")
    direct.set_budget("project", prepaid=True)
    direct.set_default("user:", cap=0, also=["team"])
    ledger = connect(proxy.url, timeout=1, on_outage="allow")
    cut_off(proxy)
    meet_outage(ledger)
    with ledger.hold("user:1", 10, reference="job", also=["project"], metadata={"model": "m"}) as hold:
        assert (hold.reserved, hold.lost, hold.lapsed) == (False, False, False)
        hold.note(1)
        assert (hold.progress(5).charged, hold.resize(20).amount) == (5, 20)
        assert (hold.settle(3).state, hold.settle("3.0").charged, hold.release().state) == (
            "reconciled",
            3,
            "reconciled",
        )
        with pytest.raises(Conflict):
            hold.settle(4)
        with pytest.raises(HoldClosed):
            hold.resize(1)
    with ledger.hold("acme", 10) as released:
        released.note(1)
        with pytest.raises(InvalidInput):
            released.release("x" * 20_000)
        assert released.release("cached").refund_reason == "cached"
    with pytest.raises(KeyError), ledger.hold("acme", 10) as failed:
        failed.note(2)
        raise KeyError
    ledger.hold("acme", 10).start(deadline=600).end(4)
    gc.disable()  # an idle program may not collect for a long time
    try:
        ledger.hold("acme", 10).start(deadline=600).note(8)
        wait_until(lambda: not ledger._engine().deadlines.members, what="the dropped block to end")
    finally:
        gc.enable()
    for refused in [start(ledger.reserve, "acme", 1, ttl=60), start(ledger.attach(hold.id).__enter__)]:
        assert isinstance(refused.exception(), Unavailable)
    recover(proxy, ledger)
    assert [totals(url, name) for name in ("user:1", "team", "project", "acme")] == [(3, 0)] * 3 + [(15, 0)]
    recorded = direct.get(hold.id)
    assert (recorded.reference, recorded.state, recorded.metadata) == ("job", "reconciled", {"model": "m"})
    assert [direct.get(block.id).refund_reason for block in (released, failed)] == ["cached", "unreserved"]
    assert not sql(url, "SELECT FROM holdkeeper.refusals")
    assert "held" not in states(url) and "ERROR" not in caplog.text
    assert work(ledger, actual=1).reserved
    holdkeeper(url, "check")
    holdkeeper(url, "audit", "verify")


@pytest.mark.parametrize("cost", [{"actual": 3}, {"noted": 3}, {}], ids=["settled", "noted", "free"])
def test_a_reserve_whose_reply_was_lost_is_charged_once_and_closed(proxy, url, cost):
    with Ledger(proxy.url, timeout=2, on_outage="allow") as ledger:
        ledger.balance("acme")
        proxy.refuse()
        lost = proxy.lose_reply('"reserve"')
        hold = work(ledger, **cost)
        assert (lost.is_set(), hold.reserved, totals(url)) == (True, False, (0, 10))
        recover(proxy, ledger)
    assert totals(url) == (sum(cost.values()), 0)
    assert states(url, by="id") == {hold.id: "reconciled" if "actual" in cost else "refunded"}


def test_blocks_with_one_reference_share_one_hold_and_one_cost(cut_ledger, direct, proxy, url, caplog):
    """For each reference: what ran in the outage, and what else happened to it."""
    with Ledger(proxy.url, timeout=1, on_outage="allow") as other:
        meet_outage(other)
        for ledger in (cut_ledger, cut_ledger, other):
            work(ledger, reference="settled thrice", actual=1)
        work(cut_ledger, reference="noted twice", noted=1)
        work(other, reference="noted twice", noted=2)
        work(cut_ledger, reference="failed, then settled", noted=9)
        work(other, reference="failed, then settled", actual=3)
        work(direct, reference="settled before", actual=4)
        work(cut_ledger, reference="settled before", actual=40)
        work(cut_ledger, reference="retried meanwhile", noted=1)
        with direct.hold("acme", 10, reference="retried meanwhile") as retry:
            recover(proxy, cut_ledger, other)
            assert retry.progress(2).state == "held"
            retry.settle(5)
    with pytest.raises(HoldClosed):
        work(direct, reference="settled thrice", actual=1)
    assert dict(sql(url, "SELECT reference, charged FROM holdkeeper.holds")) == {
        "settled thrice": 1,
        "noted twice": 2,
        "failed, then settled": 3,
        "settled before": 4,
        "retried meanwhile": 5,
    }
    assert totals(url) == (15, 0)
    assert "Only one amount can count" in caplog.text and "To repeat it" not in caplog.text


@pytest.mark.parametrize("withdrawn_before", ["reserve", "progress", "the last report"])
def test_a_repeat_of_another_processs_cancelled_reserve_counts_once_and_leaves_no_hold_open(
    cut_ledger, direct, proxy, url, monkeypatch, withdrawn_before
):
    cancelled = direct.reserve("acme", 10, ttl=None, reference="job")
    engine = cut_ledger._engine()
    submit = engine.outbox._submit

    def withdraw_before(step):
        if step == withdrawn_before:
            call = {"op": "withdraw", "hold_id": cancelled.id.hex, "tenant": "acme", "reference": "job"}
            sql(url, f"SELECT holdkeeper.apply_one(%s::json, {schema.VERSION})", json.dumps(call))

    monkeypatch.setattr(engine.outbox, "_submit", lambda ticket: (withdraw_before(ticket.call["op"]), submit(ticket)))
    with cut_ledger.hold("acme", 10, reference="job") as hold:
        hold.progress(2)
        recover(proxy, cut_ledger)
        withdraw_before("the last report")
        assert (totals(url), direct.find("acme", "job").charged) == ((2, 0), 2)
        hold.settle(3)
    wait_for_outbox(cut_ledger)
    assert (totals(url), direct.find("acme", "job").charged) == ((3, 0), 3)
    assert "held" not in states(url)


def test_blocks_that_were_reserved_before_the_outage_go_on_too(connect, direct, proxy, url, caplog, monkeypatch):
    ledger, job = connect(proxy.url, timeout=1, on_outage="allow"), direct.reserve("acme", 10, ttl=None)
    with ExitStack() as blocks:
        first, settled, released, noted = (blocks.enter_context(ledger.hold("acme", 10, ttl=None)) for _ in range(4))
        attached = blocks.enter_context(ledger.attach(job.id))
        cut_off(proxy)
        assert first.settle(1).state == "reconciled"  # it waits, and so finds the outage
        wait_until(ledger._engine().outages.known_outage)
        monkeypatch.delattr(type(ledger._engine()), "_ticket")  # without which no caller can wait for an answer
        assert (settled.progress(5).charged, settled.resize(20).amount, settled.settle(2).charged) == (5, 20, 2)
        with pytest.raises(Conflict):
            settled.settle(3)
        released.note(4)
        with pytest.raises(InvalidInput):
            released.release("x" * 20_000)
        assert (released.release("cached").refund_reason, released.reserved) == ("cached", True)
        noted.note(8)
        attached.note(6)
    assert f"goes on sending ledger.settle(id='{settled.id}', actual='2')" in caplog.text
    recover(proxy, ledger)
    assert totals(url) == (21, 4) and "ERROR" not in caplog.text
    assert states(url, by="id") == {
        **{block.id: "reconciled" for block in (first, settled)},
        **{block.id: "refunded" for block in (released, noted)},
        job.id: "held",
    }


def test_an_exit_that_finds_the_outage_does_not_raise_but_a_locked_budget_does(proxy, url):
    with Ledger(proxy.url, timeout=1, on_outage="allow") as ledger:
        with ledger.hold("acme", 10) as hold, locked(url, "acme"), pytest.raises(Unavailable):
            hold.settle(1)
        with ledger.hold("acme", 10) as hold:
            hold.note(2)
            cut_off(proxy)
        recover(proxy, ledger)
    assert totals(url) == (3, 0)


def test_a_block_that_outlives_the_outage_sends_its_notes_as_it_goes(cut_ledger, proxy, url):
    with cut_ledger.hold("acme", 10, ttl=1) as hold:
        hold.note(1)
        proxy.heal()
        wait_until(lambda: totals(url) == (1, 0))
        hold.note(3)
        wait_until(lambda: totals(url) == (3, 0))
        wait_until(lambda: hold.progress(4) and totals(url) == (4, 0))
        hold.settle(2)
    wait_for_outbox(cut_ledger)
    assert (totals(url), hold.lost, hold.lapsed) == ((2, 0), False, False)


def test_nothing_that_the_database_refuses_is_let_through(direct, url, empty_url):
    direct.set_budget("blocked", cap=100, mode="blocked")
    direct.set_budget("small", cap=1)
    role = f"nobody_{sql(url, 'SELECT current_database()')[0][0]}"
    sql(url, f"""CREATE ROLE "{role}" LOGIN PASSWORD 'right'""")
    for target, tenant, error, words in [
        (url, "small", OverBudget, "too little"),
        (url, "blocked", Blocked, "blocked"),
        (url, "nobody", UnknownTenant, "no budget"),
        (url, "", InvalidInput, "1 to 255"),
        (empty_url, "acme", SchemaError, "migrate"),
        (re.sub("//[^/]*@", f"//{role}:wrong@", url), "acme", HoldkeeperError, "password"),
        (re.sub("//[^/]*@", f"//{role}:right@", url), "acme", HoldkeeperError, "lacks a right"),
    ]:
        with Ledger(target, on_outage="allow") as ledger, pytest.raises(error, match=words):
            work(ledger, tenant=tenant)


def test_an_outage_ends_when_the_database_answers_with_an_error(empty_url):
    with Proxy(empty_url) as proxy, Ledger(proxy.url, timeout=1, on_outage="allow") as ledger:
        proxy.refuse()
        meet_outage(ledger)
        proxy.heal()
        wait_until(lambda: outage_is_over(ledger))
        with pytest.raises(SchemaError):
            work(ledger)


def nested(depth):
    return {"in": nested(depth - 1)} if depth > 1 else {}


def test_bad_input_is_refused_in_an_outage_just_as_the_database_refuses_it(cut_ledger, direct):
    direct.set_default("", cap=None)
    filler = 16_384 - len('{"k": ""}')
    at_the_limits = [  # each field's last good value, and its first bad one
        ("tenant", "é" * 255, "é" * 256),
        ("tenant", "x", ""),
        ("reference", "r" * 255, "r" * 256),
        ("reference", "r", ""),
        ("also", ["x" * 255], ["x" * 256]),
        ("also", ["acme", *"1234567"], list("12345678")),
        ("metadata", {}, []),
        ("metadata", nested(32), nested(33)),
        ("metadata", {"n": [10**4000 - 1]}, {"n": [-(10**4000)]}),
        ("metadata", {"k": "x" * filler}, {"k": "x" * (filler + 1)}),
        ("metadata", {"k": "é\n\x01" + "x" * (filler - 10)}, {"k": "é\n\x01" + "x" * (filler - 9)}),
        ("metadata", {"k": [1e300] * 53 + [1e-300]}, {"k": [1e300] * 54 + [1e-300]}),
    ]
    usual = {"tenant": "acme", "amount": 0, "ttl": 60, "reference": None, "also": (), "metadata": None}
    for field, good, bad in at_the_limits:
        direct.reserve(**usual | {field: good})
        check_late_reserve(reserve_call(**usual | {field: good}))
        with pytest.raises(InvalidInput) as by_database:
            direct.reserve(**usual | {field: bad})
        with pytest.raises(InvalidInput) as in_outage, cut_ledger.hold(**usual | {field: bad}):
            pytest.fail("It ran.")
        assert str(in_outage.value) == str(by_database.value)


def test_a_cost_reaches_all_its_budgets_though_some_are_unknown_or_deleted(cut_ledger, direct, proxy, url, caplog):
    for name in ("deleted", "user:deleted"):
        direct.set_budget(name, cap=1)
        direct.delete_budget(name)
    direct.set_budget("team", cap=100)
    direct.set_default("user:", cap=1, also=["team"])
    work(cut_ledger, tenant="unknown", also=["acme"], actual=1)
    work(cut_ledger, also=["unknown", "deleted", "wallet"], noted=2)
    work(cut_ledger, tenant="deleted", actual=4)
    recover(proxy, cut_ledger)
    direct.record_unreserved("acme", 8, reference="alone", also=["user:deleted"])
    assert (totals(url), totals(url, "team")) == ((11, 0), (8, 0)) and "ERROR" not in caplog.text
    holdkeeper(url, "check")
    for name, spent in [("unknown", 3), ("deleted", 6)]:
        with pytest.raises(UnknownTenant):
            direct.reserve(name, 0, ttl=60)
        direct.set_budget(name, cap=10)
        assert totals(url, name) == (spent, 0)
    direct.set_budget("wallet", prepaid=True)
    holdkeeper(url, "check")


def test_a_cost_that_is_refused_on_arrival_is_logged_and_can_be_replayed(cut_ledger, direct, proxy, url, caplog):
    tenant = "To repeat it: ledger.adjust('acme', 7) #"
    direct.set_default("", cap=1)
    direct.set_budget(tenant, also=list("1234567"))
    work(cut_ledger, tenant=tenant, also=["a ninth"], actual=2)
    recover(proxy, cut_ledger)
    direct.set_budget(tenant, also=[])
    assert caplog.text.count("To repeat it:") == 1
    assert (repeat_from(caplog.text, url), totals(url, tenant), totals(url)) == (1, (2, 0), (0, 0))


def test_the_log_counts_unreserved_blocks_without_a_line_for_each(cut_ledger, proxy, caplog, monkeypatch):
    for _ in range(200):
        work(cut_ledger, actual="0.01")
    monkeypatch.setattr(outage, "_LOG_SECONDS", 0)
    work(cut_ledger, actual="0.01")
    recover(proxy, cut_ledger)
    assert re.findall(r"unreserved[,:] (\d+)", caplog.text) == ["1", "201", "201"]
    assert len(caplog.records) <= 4


@pytest.mark.parametrize(("limit", "value"), [("MOST_KEPT", 10), ("MOST_KEPT_BYTES", 150_000)])
def test_a_full_outbox_refuses_new_blocks_and_drops_no_cost(cut_ledger, proxy, url, monkeypatch, limit, value):
    monkeypatch.setattr(outbox, limit, value)
    with cut_ledger.hold("acme", 10) as running:
        for _ in range(9):
            work(cut_ledger, actual=1, metadata={"text": "x" * 16_000})
        with pytest.raises(Unavailable, match="too many costs are waiting"):
            work(cut_ledger, actual=1)
        running.settle(1)
    recover(proxy, cut_ledger)
    assert (totals(url), cut_ledger._engine().outbox._bytes) == ((10, 0), 0)


def test_replaying_what_close_gave_up_gives_the_right_books_once(direct, proxy, url, caplog):
    direct.set_budget("team", cap=100)
    metadata = {"text": "it's\n'); raise SystemExit #\x1b", "values": [None, True, 0.1]}
    ledger = Ledger(proxy.url, timeout=2, on_outage="allow")
    ledger.balance("acme")
    proxy.refuse()
    proxy.lose_reply('"reserve"')
    landed = work(ledger, reference="landed")
    meet_outage(ledger)
    settled = work(ledger, noted=9, actual=1, also=["team"], metadata=metadata)
    work(ledger, noted=2)
    with ledger.hold("acme", 10) as running:
        running.note(3)
        with pytest.raises(Unavailable, match="3 costs could not be sent"):
            ledger.close()
        running.settle(4)
    assert "Blocks that ran unreserved: 4" in caplog.text and totals(url) == (0, 10)
    assert [repeat_from(caplog.text, url) for _ in range(2)] == [5, 5]
    assert (totals(url), totals(url, "team"), direct.get(landed.id).state) == ((7, 0), (1, 0), "refunded")
    assert direct.get(settled.id).metadata == metadata
    assert "held" not in states(url)


def test_the_debug_log_has_each_cost_and_replaying_those_that_arrived_adds_nothing(cut_ledger, proxy, url, caplog):
    caplog.set_level(logging.DEBUG, "holdkeeper")
    work(cut_ledger, actual=2)
    recover(proxy, cut_ledger)
    [line] = re.findall(r"goes on sending (ledger\..*\))\.$", caplog.text, re.MULTILINE)
    assert (repeat_from(f"To repeat it: {line}", url), totals(url)) == (1, (2, 0))


def test_record_unreserved_joins_a_transaction_and_needs_no_room(direct, url):
    direct.set_budget("full", cap=0, also=["acme"])
    with psycopg.connect(url) as connection:
        direct.using(connection).record_unreserved("full", 5, reference="rolled back", also=["unknown"])
        connection.rollback()
    assert direct.record_unreserved("full", "0.5", reference="job").state == "reconciled"
    assert totals(url) == (Decimal("0.5"), 0)


def test_record_unreserved_refuses_the_id_of_another_references_hold(direct, url):
    taken = direct.record_unreserved("acme", 1, reference="job").id
    for tenant, reference in [("acme", "another"), ("unknown", "job")]:
        with pytest.raises(Conflict, match=f"Hold {taken} has another tenant or reference"):
            direct.record_unreserved(tenant, 2, reference=reference, id=taken)
    assert direct.record_unreserved("acme", 1, reference="job", id=taken).replayed
    assert totals(url) == (1, 0)


def test_a_cost_waits_for_a_transaction_that_is_adding_its_unknown_name(direct, url):
    with psycopg.connect(url) as connection:
        direct.using(connection).record_unreserved("unknown", 1, reference="first")
        with Ledger(url, timeout=0.5) as hasty, pytest.raises(Unavailable):
            hasty.record_unreserved("acme", 2, reference="second", also=["unknown"])
    direct.record_unreserved("acme", 2, reference="second", also=["unknown"])
    direct.set_budget("unknown", cap=10)
    assert (totals(url), totals(url, "unknown")) == ((2, 0), (3, 0))


def test_a_forked_child_reports_through_its_own_threads_and_the_exit_sends_the_rest(proxy, url):
    source = """
        import logging, warnings
        logging.disable(logging.WARNING)
        warnings.simplefilter("ignore")
        os.environ["HOLDKEEPER_ON_OUTAGE"] = "allow"
        ledger = Ledger(timeout=3)
        with ledger.hold("acme", 10) as shared:
            ledger.hold("acme", 10).__enter__().note(1)
            print(shared.reserved)
            input()
            if not os.fork():
                shared.settle(2)
                sys.exit()
            os.wait()
    """
    proxy.refuse()
    with program(proxy.url, source) as process:
        assert process.stdout.readline() == "False\n"
        proxy.heal()
        print(file=process.stdin, flush=True)
        finished(process)
    assert totals(url) == (3, 0) and "held" not in states(url)
