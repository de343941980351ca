"""A lone call is sent by its caller's own thread, where a signal can arrive at any line."""

import itertools
import sys

import pytest
from support import wait_until
from support.clients import finished, program, start, totals

from holdkeeper import Ledger


class SoftTimeLimitExceeded(Exception):
    pass


def interrupted(call, at_line, handler):
    """Run `handler` on this thread, as a signal would, before the nth line of the sending code. False past the last."""
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_globals["__name__"].startswith(("holdkeeper.db", "holdkeeper.client")):
            return None
        if event == "line" and next(lines) == at_line:
            handler()
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(before)
    return next(lines) > at_line


def test_a_handler_can_make_a_call_wherever_it_interrupts_one(url):
    def adjust():
        ledger.adjust("acme", 1)

    def interrupt_each_line():
        adjust()
        return next(line for line in itertools.count() if not interrupted(adjust, line, adjust))

    with Ledger(url, timeout=20) as ledger:
        lines = start(interrupt_each_line).result(120)
    assert lines > 50
    assert totals(url) == (2 * lines + 2, 0)


def test_an_exception_at_any_line_leaves_a_ledger_that_works_and_a_repeat_that_counts_once(url):
    def time_out():
        raise SoftTimeLimitExceeded

    def interrupt_each_line():
        line = 0
        while True:
            hold = ledger.reserve("acme", 0, ttl=None)
            try:
                if not interrupted(lambda hold=hold: ledger.settle(hold.id, 1), line, time_out):
                    return line
            except SoftTimeLimitExceeded:
                ledger.settle(hold.id, 1)
            wait_until(lambda: not ledger._engine().batcher._open, interval=0.001)
            line += 1

    with Ledger(url, timeout=5) as ledger:
        ledger.set_budget("acme", cap=None)
        lines = start(interrupt_each_line).result(120)
    assert lines > 50
    assert totals(url) == (lines + 1, 0)


@pytest.mark.parametrize(
    ("ending", "spent"), [("ledger.close()", 2), ("ledger.settle(second.id, 3); ledger.close()", 5)]
)
def test_a_sigterm_handler_that_closes_the_ledger_records_the_call_that_it_interrupted(url, proxy, ending, spent):
    source = f"""
        def on_sigterm(*_):
            print("handling")
            {ending}
            os._exit(0)

        signal.signal(signal.SIGTERM, on_sigterm)
        ledger = Ledger(timeout=60)
        first, second = (ledger.reserve("acme", 0, ttl=None) for _ in range(2))
        print("ready")
        input()
        def terminate():
            while not ledger._database.pool.lent:
                time.sleep(0.01)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
        threading.Thread(target=terminate).start()
        ledger.settle(first.id, 2)
    """
    with program(proxy.url, source) as process:
        assert process.stdout.readline() == "ready\n"
        proxy.silence()
        print(file=process.stdin, flush=True)
        assert process.stdout.readline() == "handling\n"
        proxy.drop_connections()
        proxy.heal()
        finished(process)
    assert totals(url) == (spent, 0)
