"""Once an outage has outlasted a call's timeout, new reserves fail at once. Nothing else counts as an outage."""

import asyncio
import gc
import signal
import time
from contextlib import contextmanager

import psycopg
import pytest
from support import frozen, migrated, sql, wait_until
from support.clients import cut_off, finished, locked, meet_outage, outage_is_over, program, run_program, totals

from holdkeeper import AsyncLedger, Ledger, Unavailable
from holdkeeper.client import batcher
from holdkeeper.db import connection

NOT_SENT = "this reserve was not sent"


def reserves_fail_at_once(ledger):
    with pytest.raises(Unavailable, match=NOT_SENT):
        ledger.reserve("acme", 1, ttl=None)
    with pytest.raises(Unavailable, match=NOT_SENT) as raised, ledger.hold("acme", 1, reference="job"):
        pytest.fail("It ran.")
    return raised.value


@pytest.mark.parametrize("fault", ["refuse", "silence"])
def test_a_ledger_made_in_an_outage_fails_fast_and_finds_its_end_while_idle(connect, proxy, url, fault):
    getattr(proxy, fault)()
    ledger = connect(proxy.url, timeout=1)
    with pytest.raises(Unavailable, match="outcome is unknown"):
        ledger.reserve("acme", 1, ttl=None)
    wait_until(ledger._engine().outages.known_outage)
    error = reserves_fail_at_once(ledger)
    proxy.heal()
    wait_until(lambda: outage_is_over(ledger))
    with getattr(ledger, error.operation)(**error.arguments) as hold:
        hold.settle(2)
    assert totals(url) == (2, 0)


def test_a_frozen_or_read_only_server_is_an_outage_that_lets_blocks_through_only_on_request(own_postgres):
    url = migrated(own_postgres.url)

    @contextmanager
    def read_only():
        with psycopg.connect(url, autocommit=True) as admin:
            admin.execute("ALTER SYSTEM SET default_transaction_read_only = on")
            admin.execute("SELECT pg_reload_conf()")
            wait_until(lambda: sql(url, "SHOW transaction_read_only") == [("on",)])
            yield
            admin.execute("ALTER SYSTEM RESET default_transaction_read_only")
            admin.execute("SELECT pg_reload_conf()")

    with Ledger(url) as patient:
        patient.set_budget("acme", cap=100)
    with Ledger(url, timeout=1) as refusing, Ledger(url, timeout=1, on_outage="allow") as allowing:
        for spent, fault in enumerate([frozen(own_postgres), read_only()], 1):
            with fault:
                meet_outage(refusing, allowing)
                reserves_fail_at_once(refusing)
                with allowing.hold("acme", 5, ttl=None) as hold:
                    hold.settle(1)
            wait_until(lambda: outage_is_over(refusing) and outage_is_over(allowing))
            wait_until(lambda spent=spent: totals(url) == (spent, 0))


@pytest.mark.parametrize("waiter", ["read", "renewal"])
def test_a_read_or_a_renewal_can_be_the_call_that_meets_the_outage(proxy, waiter):
    with Ledger(proxy.url, timeout=1) as ledger:
        wait_until(lambda: ledger.balance("acme"))
        if waiter == "renewal":
            ledger.hold("acme", 1, ttl=1).__enter__()
        cut_off(proxy)
        if waiter == "read":
            with pytest.raises(Unavailable):
                ledger.balance("acme")
        wait_until(ledger._engine().outages.known_outage)
        reserves_fail_at_once(ledger)


@pytest.mark.parametrize("cause", ["locked budget", "locked table", "slow call", "full queue"])
def test_a_database_that_answers_is_in_no_outage(url, cause, monkeypatch):
    with Ledger(url, timeout=2, on_outage="allow") as ledger:
        ledger.set_budget("other", cap=1)
        if cause == "slow call":
            sql(url, "ALTER TABLE holdkeeper.hold ADD CHECK (tenant_id = 'other' OR pg_sleep(30)::text = '')")
        with locked(url, *["acme"] * (cause == "locked budget")) as transaction, monkeypatch.context() as patch:
            if cause == "locked table":
                transaction.execute("LOCK TABLE holdkeeper.hold")
            elif cause == "full queue":
                patch.setattr(batcher, "MOST_QUEUED", 0)
                patch.setattr(batcher.Batcher, "submit_from_blocking_caller", batcher.Batcher.submit)
            with pytest.raises(Unavailable), ledger.hold("acme", 1):
                pytest.fail("It ran unreserved.")
            assert not ledger._engine().outages.confirmed_silence()
        with ledger.hold("other", 1) as hold:
            assert hold.reserved
            hold.settle(1)


def test_a_task_that_retries_at_once_lets_the_others_run(proxy):
    async def retry_until_healed(ledger):
        asyncio.get_running_loop().call_soon(proxy.heal)
        while True:
            try:
                return await ledger.reserve("acme", 1, ttl=60)
            except Unavailable:
                continue

    proxy.refuse()
    meet_outage(ledger := AsyncLedger(proxy.url, timeout=0.5))
    assert asyncio.run(retry_until_healed(ledger)).state == "held"
    asyncio.run(ledger.close())


def test_a_ledger_that_is_dropped_stops_probing(proxy):
    proxy.refuse()
    meet_outage(ledger := Ledger(proxy.url, timeout=0.5))
    prober = ledger._engine().outages._prober
    del ledger
    wait_until(lambda: gc.collect() is not None and not prober.is_alive(), interval=0.5)


IN_OUTAGE = """
    import psutil, warnings
    warnings.simplefilter("ignore")
    ledger = Ledger(timeout=1)
    def reserve():
        try:
            return ledger.reserve("acme", 1, ttl=60).state
        except Unavailable as error:
            return "not sent" if "not sent" in str(error) else "timed out"
    while reserve() != "not sent":
        pass
"""


def test_no_thread_or_connection_is_left_after_close_or_in_a_forked_child(proxy):
    source = """
    if not os.fork():
        print(threading.active_count(), reserve())
        ledger.close()
        os._exit(0)
    os.wait()
    ledger.close()
    print([thread.name for thread in threading.enumerate() if "probe" in thread.name])
    while threading.active_count() > 1 or psutil.Process().net_connections():
        time.sleep(0.05)
    """
    proxy.silence()
    assert run_program(proxy.url, IN_OUTAGE + source).splitlines() == ["1 timed out", "[]"]


def test_a_process_that_was_suspended_does_not_trust_what_it_knew(proxy):
    source = """
    print("stopping")
    os.kill(os.getpid(), signal.SIGSTOP)
    while (outcome := reserve()) == "timed out":
        pass
    print(outcome)
    """
    proxy.refuse()
    with program(proxy.url, IN_OUTAGE + source) as process:
        assert process.stdout.readline() == "stopping\n"
        time.sleep(1.5)  # long enough to count as a suspension
        proxy.heal()
        process.send_signal(signal.SIGCONT)
        assert finished(process) == "held"


def test_end_waits_for_nothing_in_a_known_outage(connect, proxy, url, caplog, monkeypatch):
    ledger = connect(proxy.url, timeout=1)
    hold = ledger.hold("acme", 10, ttl=None).start(deadline=600)
    cut_off(proxy)
    meet_outage(ledger)
    monkeypatch.delattr(type(ledger._engine()), "start_background_write")
    hold.end(2)
    assert "goes on sending ledger.settle(" in caplog.text
    proxy.heal()
    wait_until(lambda: totals(url) == (2, 0))


def test_an_exit_that_would_raise_nothing_waits_for_nothing_in_a_known_outage(connect, proxy, url, monkeypatch):
    ledger = connect(proxy.url, timeout=1)
    with pytest.raises(Unavailable), ledger.hold("acme", 10, ttl=None) as failing:
        failing.note(1)
        with ledger.hold("acme", 10, ttl=None) as settled:
            cut_off(proxy)
            try:
                settled.settle(2)
            finally:
                wait_until(ledger._engine().outages.known_outage)
                monkeypatch.setattr(type(settled._hold), "finish", lambda *_, **__: pytest.fail("It waited."))
    proxy.heal()
    wait_until(lambda: totals(url) == (3, 0))


def test_an_outage_ends_though_the_database_is_too_slow_for_a_first_attempt(proxy, monkeypatch):
    monkeypatch.setattr(connection, "_FIRST_ATTEMPT_SECONDS", 0.2)
    with Ledger(proxy.url, timeout=2) as ledger:
        proxy.refuse()
        meet_outage(ledger)
        proxy.round_trip_seconds = 0.25
        proxy.heal()
        wait_until(lambda: outage_is_over(ledger))
