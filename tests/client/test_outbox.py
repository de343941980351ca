"""A cost that the database has not confirmed is sent until it is, or else logged as the call that repeats it."""

import re
from contextlib import ExitStack, contextmanager
from decimal import Decimal
from uuid import uuid4

import pytest
from support import holdkeeper, sql, wait_until
from support.clients import answering, cut_off, finished, locked, program, repeat_from, start, totals
from support.holds import states

from holdkeeper import Conflict, HoldkeeperError, SchemaError, Unavailable, UnknownTenant
from holdkeeper.client import batcher, outbox


def errors_of(*calls):
    errors = [future.exception() for future in [start(*call) for call in calls]]
    assert all(isinstance(error, HoldkeeperError) for error in errors), errors
    return errors


def adjust(ledger, tenant, amount, **options):
    """One that is kept, since it has a reference of its caller's."""
    return ledger.adjust(tenant, amount, reference=uuid4().hex, **options)


def failing(url, condition):
    return answering(url, f"RAISE {condition}")


@contextmanager
def outage(proxy):
    cut_off(proxy)
    try:
        yield
    finally:
        proxy.heal()


@contextmanager
def newer_schema(url):
    sql(url, "UPDATE holdkeeper.installation SET oldest_client = oldest_client + 100")
    yield
    sql(url, "UPDATE holdkeeper.installation SET oldest_client = oldest_client - 100")


@pytest.mark.parametrize("is_repeated", [False, True], ids=["left", "repeated"])
@pytest.mark.parametrize("fault", ["outage", "disk_full", "insufficient_privilege", "newer_schema"])
def test_a_cost_that_raised_is_sent_until_it_is_taken_and_counts_once(connect, proxy, url, fault, is_repeated):
    first, second = (connect().reserve("acme", 10, ttl=None) for _ in range(2))
    ledger = connect(proxy.url, timeout=1)
    with {"outage": outage(proxy), "newer_schema": newer_schema(url)}.get(fault) or failing(url, fault):
        errors = errors_of((ledger.settle, first.id, 7), (ledger.progress, second.id, 2), (adjust, ledger, "acme", 1))
        assert totals(url) == (0, 20)
    assert "goes on sending ledger.adjust(tenant='acme', amount='1', reference=" in errors[2].__notes__[0]
    for error in errors * is_repeated:
        wait_until(lambda error=error: not start(getattr(ledger, error.operation), **error.arguments).exception())
    wait_until(lambda: totals(url) == (10, 8))
    ledger.close()
    assert (totals(url), states(url)) == ((10, 8), ["reconciled", "held"])


def test_a_cost_outlasts_a_rotated_password(connect, url):
    role = f"rotated_{sql(url, 'SELECT current_database()')[0][0]}"
    sql(url, f"""CREATE ROLE "{role}" LOGIN SUPERUSER PASSWORD 'new'""")
    ledger = connect(re.sub("//[^/]*@", f"//{role}:old@", url))
    with pytest.raises(HoldkeeperError, match="password"):
        adjust(ledger, "acme", 7)
    sql(url, f"""ALTER ROLE "{role}" PASSWORD 'old'""")
    wait_until(lambda: totals(url) == (7, 0))


def test_a_refused_call_an_estimate_and_a_grant_are_not_sent_again(connect, proxy, url):
    direct, ledger = connect(), connect(proxy.url, timeout=1)
    direct.set_budget("credit", prepaid=True)
    with pytest.raises(UnknownTenant):
        adjust(direct, "later", 1)
    direct.set_budget("later", cap=1)
    with outage(proxy):
        errors_of((lambda: ledger.reserve("acme", 1, ttl=None),), (ledger.grant, "credit", 5))
    ledger.close()
    assert (direct.balance("credit").cap, states(url)) == (0, [])
    direct.close()
    assert totals(url, "later") == (0, 0)


def test_an_adjustment_with_no_reference_is_left_to_its_caller_whose_bare_repeat_counts_once(ledger, url):
    with failing(url, "insufficient_privilege"):
        errors_of((lambda: ledger.adjust("acme", 7),))
    ledger.adjust("acme", 7)
    ledger.close()
    assert totals(url) == (7, 0)


def test_costs_kept_for_a_locked_budget_delay_no_other(connect, url, monkeypatch):
    monkeypatch.setattr(outbox, "_MOST_IN_FLIGHT", 4)
    ledger = connect(timeout=120)
    ledger.set_budget("free", cap=1)
    with ExitStack() as stack:
        stuck = [stack.enter_context(ledger.hold("acme", 1, ttl=1)) for _ in range(12)]
        with locked(url, "acme"), ledger.hold("free", 1, ttl=1) as free:
            for block in stuck:
                block.note(1)
            wait_until(lambda: len(ledger._engine().outbox._entries) == len(stuck))
            free.note(1)
            wait_until(lambda: totals(url, "free") == (1, 0))
        wait_until(lambda: totals(url) == (12, 0))


def test_a_kept_cost_that_is_then_refused_is_logged_and_sent_no_more(connect, proxy, url, caplog):
    ledger = connect(proxy.url, timeout=1)
    with outage(proxy):
        errors_of((adjust, ledger, "later", 7))
    wait_until(lambda: "The database refused it" in caplog.text)
    ledger.close()
    connect().set_budget("later", cap=10)
    assert (repeat_from(caplog.text, url), totals(url, "later")) == (1, (7, 0))


def test_a_later_call_on_a_hold_does_not_overtake_its_kept_settle(ledger, url):
    first, second = (ledger.reserve("acme", 10, ttl=None) for _ in range(2))
    with failing(url, "insufficient_privilege"):
        errors_of((ledger.settle, first.id, 7), (ledger.settle, second.id, 2))
        wait_until(lambda: len(ledger._engine().outbox._waiting) == 2)
    assert ledger.release(first.id).state == "reconciled"
    with pytest.raises(Conflict):
        ledger.settle(second.id, 3)
    assert totals(url) == (9, 0)


def test_a_cost_that_always_fails_delays_no_other(connect, proxy, url):
    sql(url, "ALTER TABLE holdkeeper.charge ADD CHECK (amount <> 13)")
    ledger = connect(proxy.url, timeout=1)
    with outage(proxy):
        errors_of(*[(adjust, ledger, "acme", amount) for amount in [13] * 10 + [1] * 20])
    wait_until(lambda: totals(url) == (20, 0))
    with pytest.raises(Unavailable, match="10 costs could not be sent"):
        ledger.close()


def test_a_hold_keeps_one_cost_however_many_calls_fail(ledger, url, caplog):
    first, second = (ledger.reserve("acme", 10, ttl=None) for _ in range(2))
    with failing(url, "insufficient_privilege"):
        for total in (1, 3, 2):
            errors_of((ledger.progress, first.id, total), (ledger.progress, second.id, total))
        for call in [(ledger.settle, second.id, 2), (ledger.settle, second.id, "2.0"), (ledger.progress, second.id, 9)]:
            errors_of(call)
        errors_of((ledger.settle, second.id, 5))
        assert "an earlier one is kept" in caplog.text
        with pytest.raises(Unavailable, match="2 costs could not be sent"):
            ledger.close()
    assert (repeat_from(caplog.text, url), totals(url)) == (2, (5, 7))


def test_costs_beyond_what_can_be_kept_are_logged_as_calls_that_can_be_run(ledger, url, caplog, monkeypatch):
    monkeypatch.setattr(outbox, "MOST_KEPT", 3)
    note = "it's\n'); raise SystemExit #\x1b"
    with failing(url, "insufficient_privilege"):
        errors_of(*[(lambda: adjust(ledger, "acme", "0.5", note=note),)] * 5)
    with pytest.raises(Unavailable, match=r"2 costs could not be sent.*3 others are waiting"):
        ledger.close()
    assert totals(url) == (Decimal("1.5"), 0)
    assert [repeat_from(caplog.text, url) for _ in range(2)] == [2, 2]
    assert totals(url) == (Decimal("2.5"), 0)
    assert sql(url, "SELECT DISTINCT note FROM holdkeeper.receipt WHERE op = 'adjust'") == [(note,)]


def test_a_full_queue_turns_away_estimates_and_no_cost(ledger, url, monkeypatch):
    hold = ledger.reserve("acme", 10, ttl=60)
    monkeypatch.setattr(batcher, "MOST_QUEUED", 0)
    monkeypatch.setattr(batcher.Batcher, "submit_from_blocking_caller", batcher.Batcher.submit)  # as when others wait
    for error in errors_of((lambda: ledger.reserve("acme", 1, ttl=60),), (ledger.resize, hold.id, 20)):
        assert "calls are waiting" in str(error)
    ledger.heartbeat(hold.id)
    ledger.progress(hold.id, 1)
    ledger.adjust("acme", 1)
    ledger.settle(hold.id, 2)
    assert totals(url) == (3, 0)


@pytest.mark.parametrize(("call", "ending"), [("settle", "reconciled"), ("progress", "refunded"), ("note", "refunded")])
def test_a_blocks_last_writes_outlast_an_outage(connect, proxy, url, call, ending):
    with pytest.raises(Unavailable), connect(proxy.url, timeout=1).hold("acme", 10, ttl=None) as hold:
        cut_off(proxy)
        getattr(hold, call)("0.22")
    proxy.heal()
    wait_until(lambda: states(url) == [ending])
    assert (totals(url), hold.lost) == ((Decimal("0.22"), 0), False)


@pytest.mark.parametrize(("call", "argument", "ending"), [("settle", 2, "reconciled"), ("release", "no", "refunded")])
def test_a_block_that_goes_on_has_its_hold_closed_when_the_database_is_back(
    connect, proxy, url, call, argument, ending
):
    ledger = connect(proxy.url, timeout=1)
    with ledger.attach(connect().reserve("acme", 10, ttl=1).id) as hold:
        with outage(proxy), pytest.raises(Unavailable):
            hold.note(2)
            getattr(hold, call)(argument)
        wait_until(lambda: states(url) == [ending])
        wait_until(lambda: hold._state.standing.name != "OPEN")
        assert (totals(url), hold.lost) == ((2, 0), False)


def test_close_raises_and_logs_what_an_outage_keeps_from_it(connect, proxy, url, caplog):
    ledger = connect(proxy.url, timeout=1)
    for total in (1, 2):
        ledger.hold("acme", 10, ttl=None).__enter__().note(total)
    cut_off(proxy)
    errors_of((adjust, ledger, "acme", 4))
    with pytest.raises(Unavailable, match="3 costs could not be sent"):
        ledger.close()
    assert (repeat_from(caplog.text, url), totals(url)) == (3, (7, 17))


def test_closing_hides_no_exception_and_waits_out_no_error_that_is_no_outage(connect, empty_url, caplog):
    with pytest.raises(SchemaError), connect(empty_url, timeout=3600) as ledger:
        adjust(ledger, "acme", 7)
    assert "To repeat it: ledger.adjust(tenant='acme', amount='7'" in caplog.text


def test_close_logs_a_cost_that_no_thread_could_be_started_for(connect, url, caplog, monkeypatch):
    def refuse(*_):
        raise RuntimeError("can't start new thread")

    ledger = connect(timeout=1)
    ledger.hold("acme", 10).__enter__().note(2)
    monkeypatch.setattr(outbox, "start_thread", refuse)
    with pytest.raises(Unavailable, match="1 cost could not be sent"):
        ledger.close()
    assert (repeat_from(caplog.text, url), totals(url)) == (1, (2, 8))


def test_a_command_that_fails_says_so_in_one_line_and_keeps_nothing(url):
    with failing(url, "insufficient_privilege"):
        failed = holdkeeper(url, "budget", "adjust", "acme", "7", expect=1)
    assert len(failed.stderr.splitlines()) == 1


def test_a_block_that_outlives_its_ledger_logs_what_it_cannot_send(connect, proxy, url, caplog):
    ledger = connect(proxy.url, timeout=1)
    with pytest.raises(Unavailable), ledger.hold("acme", 10, ttl=None) as hold:
        ledger.close()
        cut_off(proxy)
        hold.note(2)
    repeat_from(caplog.text, url)
    assert (totals(url), states(url)) == ((2, 0), ["refunded"])


OPEN_BLOCKS = """
    from concurrent.futures import ThreadPoolExecutor
    client, count, ending = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    ledger = globals()[client](timeout=float(sys.argv[4]))

    async def enter_all():
        entered = []
        while left := min(count - len(entered), 1000):
            entered += await asyncio.gather(*(ledger.hold("acme", 0, ttl=None).__aenter__() for _ in range(left)))
        return entered

    if client == "Ledger":
        with ThreadPoolExecutor(100) as threads:
            blocks = list(threads.map(lambda _: ledger.hold("acme", 0, ttl=None).__enter__(), range(count)))
    else:
        blocks = asyncio.run(enter_all())
    print("entered")
    sys.stdin.read()
    for block in blocks:
        block.note(1)
    if ending == "close":
        ledger.close() if client == "Ledger" else asyncio.run(ledger.close())
        os._exit(0)
"""


@pytest.mark.parametrize(("client", "ending"), [("Ledger", "exit"), ("AsyncLedger", "close")])
def test_15000_open_blocks_are_all_charged_at_the_end(url, client, ending):
    with program(url, OPEN_BLOCKS, client, 15_000, ending, 60) as process:
        process.communicate(timeout=150)
    assert (process.returncode, totals(url)) == (0, (15_000, 0))


@pytest.mark.parametrize("client", ["Ledger", "AsyncLedger"])
def test_the_programs_exit_logs_each_cost_that_an_outage_keeps_from_it(url, proxy, client):
    with program(proxy.url, OPEN_BLOCKS, client, 5, "exit", 2) as process:
        assert process.stdout.readline() == "entered\n"
        cut_off(proxy)
        _, log = process.communicate(timeout=60)
    assert (repeat_from(log, url), totals(url)) == (5, (5, 0))


def test_the_programs_exit_sends_the_costs_of_a_ledger_that_it_has_dropped(url):
    source = """
        import gc, logging
        logging.disable(logging.WARNING)
        input()
        try:
            Ledger().adjust("acme", 7, reference="fee")
        except HoldkeeperError:
            print("failed")
        gc.collect()
        sys.stdin.read()
    """
    with program(url, source) as process:
        with failing(url, "insufficient_privilege"):
            print(file=process.stdin, flush=True)
            assert process.stdout.readline() == "failed\n"
        finished(process)
    assert totals(url) == (7, 0)
