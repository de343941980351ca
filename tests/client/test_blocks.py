import gc
import threading
from contextlib import suppress
from decimal import Decimal

import pytest
from support import wait_until
from support.clients import cut_off, locked, outage_is_over, start, totals, waiters
from support.holds import states

from holdkeeper import Conflict, HoldClosed, HoldkeeperError, InvalidInput, Ledger, OverBudget, Unavailable
from holdkeeper.testing import lapse


def test_a_block_reserves_charges_progress_resizes_and_settles(ledger, url, caplog):
    with ledger.hold("acme", "0.50") as hold:
        assert totals(url) == (0, Decimal("0.5"))
        hold.progress("0.12")
        assert totals(url) == (Decimal("0.12"), Decimal("0.38"))
        assert hold.resize(2).amount == 2
        assert hold.settle("0.31").state == "reconciled"
    assert totals(url) == (Decimal("0.31"), 0)
    assert not hold.lost
    assert not caplog.records


def test_a_refused_block_never_runs(ledger, url):
    with pytest.raises(OverBudget), ledger.hold("acme", 101):
        pytest.fail("It ran.")
    assert states(url) == []


def test_a_stream_that_notes_1_50_and_loses_its_client_pays_1_50(ledger, url):
    with pytest.raises(ConnectionResetError), ledger.hold("acme", 10) as hold:
        hold.note("1.50")
        hold.note("0.20")
        assert totals(url) == (0, 10)
        raise ConnectionResetError
    assert totals(url) == (Decimal("1.5"), 0)


def test_a_block_that_reports_nothing_pays_nothing_and_is_warned_of(ledger, url, caplog):
    with ledger.hold("acme", 10) as hold:
        pass
    assert (totals(url), states(url)) == ((0, 0), ["refunded"])
    assert [(record.levelname, str(hold.id) in record.message) for record in caplog.records] == [("WARNING", True)]


def test_a_block_that_failed_released_or_was_settled_by_id_is_not_warned_of(ledger, url, caplog):
    with pytest.raises(KeyError), ledger.hold("acme", 10):
        raise KeyError
    with ledger.hold("acme", 10) as hold:
        hold.release("cached")
    with ledger.hold("acme", 10) as hold:
        ledger.settle(hold.id, 3)
    assert totals(url) == (3, 0)
    assert not caplog.records


def test_a_settle_stands_for_whatever_was_noted(ledger, url):
    with ledger.hold("acme", 10) as hold:
        hold.note(5)
        hold.settle(2)
    assert totals(url) == (2, 0)


@pytest.mark.parametrize("actual", [None, float("nan"), -1])
def test_a_settle_with_a_bad_amount_was_not_attempted_so_the_exit_releases(ledger, url, actual):
    with pytest.raises(InvalidInput), ledger.hold("acme", 10, ttl=None) as hold:
        hold.note(1)
        hold.settle(actual)
    assert (totals(url), states(url)) == ((1, 0), ["refunded"])


@pytest.mark.parametrize("reason", [7, "x" * 20_000], ids=["no text", "too long"])
def test_a_release_with_a_bad_reason_leaves_the_release_to_the_exit(ledger, url, reason):
    with pytest.raises(InvalidInput), ledger.hold("acme", 10, ttl=None) as hold:
        hold.release(reason)
    assert (states(url), hold.lost) == (["refunded"], False)


def test_a_block_that_was_not_entered_says_so(ledger):
    with pytest.raises(HoldkeeperError, match="until it is entered"):
        ledger.hold("acme", 10).settle(1)


def test_an_ended_block_takes_no_note_and_no_second_entry(ledger):
    with ledger.hold("acme", 10) as hold:
        hold.note(1)
    with pytest.raises(HoldkeeperError, match="has ended"):
        hold.note(2)
    with pytest.raises(HoldkeeperError, match="entered once"), hold:
        pass


def test_a_retried_task_attaches_again_and_a_second_worker_gets_conflict(ledger, connect, url):
    queued = ledger.reserve("acme", 10, ttl=60, reference="job:1")
    with pytest.raises(KeyError), ledger.attach(queued.id) as first:
        first.note(1)
        raise KeyError
    assert totals(url) == (1, 9)
    with ledger.attach(str(queued.id)) as retry:
        assert retry.id == queued.id
        with pytest.raises(Conflict), connect().hold("acme", 10, reference="job:1"):
            pass
        assert states(url) == ["held"]
        retry.settle(4)
    assert totals(url) == (4, 0)
    with pytest.raises(HoldClosed), ledger.attach(queued.id):
        pass


def test_attach_closes_nothing_when_another_thread_reports_during_its_exit(ledger, url):
    block = ledger.attach(ledger.reserve("acme", 10, ttl=60).id)
    block.__enter__().note(1)
    with locked(url, "acme"):
        leaving = start(block.__exit__, None, None, None)
        wait_until(lambda: waiters(url))
        reporting = start(block.progress, 2)
        wait_until(lambda: block._state.noted == 2)
    leaving.result(), reporting.result()
    assert (totals(url), states(url)) == ((2, 8), ["held"])


def test_a_settle_that_raises_unavailable_keeps_the_hold_and_can_be_repeated(connect, proxy, url):
    ledger = connect(proxy.url, timeout=1)
    with pytest.raises(Unavailable) as raised, ledger.hold("acme", 10) as hold:
        cut_off(proxy)
        hold.settle(7)
    assert (totals(url), states(url)) == ((0, 10), ["held"])
    getattr(connect(), raised.value.operation)(**raised.value.arguments)
    proxy.heal()
    assert totals(url) == (7, 0)


@pytest.mark.parametrize(("call", "state"), [("settle", "reconciled"), ("progress", "refunded")])
def test_the_exit_sends_what_is_unconfirmed(connect, proxy, url, call, state):
    ledger = connect(proxy.url, timeout=1.5)
    with ledger.hold("acme", 10) as hold:
        cut_off(proxy)
        with pytest.raises(Unavailable):
            getattr(hold, call)(7)
        proxy.heal()
        wait_until(lambda: outage_is_over(ledger))
    assert (totals(url), states(url)) == ((7, 0), [state])


def test_a_failed_exit_logs_the_cost_and_leaves_the_blocks_own_exception(connect, proxy, url, caplog):
    with pytest.raises(KeyError), connect(proxy.url, timeout=1).hold("acme", 10) as hold:
        hold.note("1.25")
        cut_off(proxy)
        raise KeyError
    assert "1.25" in caplog.text
    assert states(url) == ["held"]
    proxy.heal()


@pytest.mark.parametrize("call", ["note", "settle"])
def test_a_cost_that_an_outage_kept_from_the_exit_is_recorded_after_it(connect, proxy, url, call):
    with pytest.raises(Unavailable), connect(proxy.url, timeout=1).hold("acme", 10, ttl=1) as hold:
        cut_off(proxy)
        getattr(hold, call)(7)
    wait_until(lambda: connect().run_tick().holds_succeeded)
    proxy.heal()
    wait_until(lambda: totals(url) == (7, 0))
    assert connect().settle(hold.id, 7).charged == 7
    assert (totals(url), states(url)) == ((7, 0), ["expired"])


def test_a_failed_exit_of_a_block_that_ended_normally_raises_what_repeats_it(connect, proxy, url):
    with pytest.raises(Unavailable) as raised, connect(proxy.url, timeout=1).hold("acme", 10) as hold:
        hold.note(2)
        cut_off(proxy)
    getattr(connect(), raised.value.operation)(**raised.value.arguments)
    assert totals(url) == (2, 8)
    proxy.heal()


def test_closing_the_ledger_first_loses_nothing_that_a_block_reports(ledger, url):
    with ledger.hold("acme", 10) as hold:
        hold.note(1)
        ledger.close()
        assert totals(url) == (1, 9)
        hold.note(2)
    assert totals(url) == (2, 0)


def test_lost_turns_true_when_someone_else_closes_the_hold(ledger, url):
    with ledger.hold("acme", 10, ttl=1) as hold:
        assert not hold.lost
        ledger.release(hold.id)
        wait_until(lambda: hold.lost)
        hold.note(3)
    assert totals(url) == (3, 0)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (["release"], ["release"]),
        (["release", "stuck"], ["release"]),
        (["release"], ["settle", 2]),
        (["settle", 2], ["release"]),
        (["settle", 2], ["settle", 2]),
        (["settle", 3], ["settle", 2]),
        (["release"], None),
    ],
    ids=str,
)
def test_lost_turns_true_when_the_blocks_own_closing_call_finds_the_hold_closed(ledger, theirs, ours):
    with ledger.hold("acme", 10) as hold:
        getattr(ledger, theirs[0])(hold.id, *theirs[1:])
        if ours:
            with suppress(Conflict):
                getattr(hold, ours[0])(*ours[1:])
    assert hold.lost


@pytest.mark.parametrize("first", [["release"], ["release", "cached"], ["settle", 2]], ids=str)
def test_a_block_does_not_take_its_own_calls_for_someone_elses(connect, proxy, first):
    with connect(proxy.url).hold("acme", 10) as hold:
        lost = proxy.lose_reply(f'"{first[0]}"')
        getattr(hold, first[0])(*first[1:])
        assert lost.is_set()
        hold.release("again")
        hold.settle(2)
        hold.settle(2)
        with pytest.raises(Conflict):
            hold.settle(3)
        with pytest.raises(HoldClosed):
            hold.resize(1)
    assert not hold.lost


def test_progress_finds_that_the_hold_has_expired(ledger, url):
    with ledger.hold("acme", 10) as hold, Ledger(url) as operator:
        lapse(operator, hold.id)
        operator.run_tick()
        hold.progress(2)
        assert hold.lost
    assert totals(url) == (2, 0)


def stream_in_a_with(ledger):
    with ledger.hold("acme", 10) as hold:
        hold.note("1.50")
        yield


def stream_that_calls_end(ledger):
    hold = ledger.hold("acme", 10).start(deadline=600)
    try:
        yield
    finally:
        hold.end("1.50")


@pytest.mark.parametrize("stream", [stream_in_a_with, stream_that_calls_end])
def test_a_dropped_stream_is_charged_even_if_it_is_collected_on_the_ledgers_own_thread(url, monkeypatch, stream):
    with Ledger(url, timeout=5) as ledger:
        worker, collected_on = ledger._engine().batcher._calls._workers[0], []

        def collect_and_send(*args, send=worker.send):
            collected_on.append(threading.current_thread())
            gc.collect()
            return send(*args)

        cycle = [stream(ledger)]
        next(cycle[0])
        cycle.append(cycle)
        monkeypatch.setattr(worker, "send", collect_and_send)
        ledger._database.pool.close_idle()  # so that the next call goes through the lane
        del cycle
        ledger.adjust("acme", 1)
    assert collected_on
    assert totals(url) == (Decimal("2.5"), 0)


@pytest.mark.parametrize("stream", [stream_in_a_with, stream_that_calls_end])
def test_a_closed_stream_is_charged_even_if_no_thread_can_be_started_for_it(url, monkeypatch, stream):
    def no_thread(*args):
        raise RuntimeError("can't start new thread")

    with Ledger(url) as ledger:
        next(begun := stream(ledger))
        monkeypatch.setattr(ledger._engine(), "start_background_write", no_thread)
        begun.close()
        wait_until(lambda: totals(url) == (Decimal("1.5"), 0))
