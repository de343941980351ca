import asyncio
import signal
import time
from contextlib import ExitStack
from decimal import Decimal

import psycopg
import pytest
from support import Daemon, Proxy, sql, wait_until
from support.clients import answering, cut_off, finished, lease_end, locked, program, totals, wait_for_renewals
from support.holds import states

from holdkeeper import AsyncLedger, Ledger
from holdkeeper.db.threads import PolledSet


def test_a_6_s_lease_outlasts_a_47_s_job_on_a_busy_thread_and_a_blocked_loop(url):
    async def job():
        async with AsyncLedger(url) as awaited, awaited.hold("acme", 10, ttl=6) as second:
            with Ledger(url) as ledger, ledger.hold("acme", 10, ttl=6) as first:
                ledger.reserve("acme", 10, ttl=6)  # Nobody renews this one.
                started = time.monotonic()
                while time.monotonic() < started + 7:
                    pass
                time.sleep(40)
                assert not first.lost and not second.lost
                first.settle(1)
            await second.settle(2)

    with Daemon(url) as daemon:
        daemon.wait_for("expiry_tick_complete")
        asyncio.run(job())
        assert len(daemon.events("expiry_tick_complete")) >= 7
    assert states(url) == ["reconciled", "reconciled", "expired"]
    assert totals(url) == (3, 0)


WORKERS = {
    "Ledger": """
        with Ledger() as ledger, ledger.hold("acme", 10, ttl=1) as hold:
            print("working")
            while not hold.lost:
                time.sleep(0.02)
            try:
                ledger.heartbeat(hold.id)
            except HoldClosed:
                print(hold.settle(4).state)
    """,
    "AsyncLedger": """
        async def main():
            async with AsyncLedger() as ledger, ledger.hold("acme", 10, ttl=1) as hold:
                print("working")
                while not hold.lost:
                    await asyncio.sleep(0.02)
                try:
                    await ledger.heartbeat(hold.id)
                except HoldClosed:
                    print((await hold.settle(4)).state)
        asyncio.run(main())
    """,
}


@pytest.mark.parametrize("client", WORKERS)
def test_a_worker_frozen_past_its_lease_finds_it_lost_and_still_pays(url, client):
    with program(url, WORKERS[client]) as worker, Ledger(url) as sweeper:
        assert worker.stdout.readline() == "working\n"
        worker.send_signal(signal.SIGSTOP)
        wait_until(lambda: sweeper.run_tick().holds_succeeded, interval=0.2)
        assert totals(url) == (0, 0)
        worker.send_signal(signal.SIGCONT)
        assert finished(worker) == "expired"
    assert totals(url) == (4, 0)


def test_a_note_goes_with_the_next_renewal(ledger, url):
    with ledger.attach(ledger.reserve("acme", 10, ttl=1).id) as hold:
        hold.note("1.50")
        wait_until(lambda: totals(url) == (Decimal("1.5"), Decimal("8.5")))


def test_renewal_ends_with_the_block(ledger, url):
    with ledger.attach(ledger.reserve("acme", 10, ttl=1).id) as hold:
        wait_for_renewals(url, hold.id)
    wait_until(lambda: ledger.get(hold.id).lapsed)


def test_renewal_retries_at_least_each_second_in_an_outage(connect, proxy, url):
    with connect(proxy.url).hold("acme", 10, ttl=3) as hold:
        proxy.refuse()
        proxy.drop_connections()
        before = proxy.accepted
        wait_until(lambda: proxy.accepted > before)
        for attempts in range(before + 5, before + 11, 2):
            wait_until(lambda attempts=attempts: proxy.accepted >= attempts, timeout=4)
        stale = lease_end(url, hold.id)
        proxy.heal()
        wait_until(lambda: lease_end(url, hold.id) > stale, timeout=3)
        assert not hold.lost
        hold.settle(1)


@pytest.mark.parametrize("fault", [cut_off, Proxy.silence])
def test_lapsed_is_true_while_the_last_confirmed_renewal_is_older_than_the_ttl(connect, proxy, url, fault):
    ledger, observer = connect(proxy.url), connect()
    with ledger.hold("acme", 10, ttl=1) as hold, ledger.hold("acme", 10, ttl=None) as endless:
        fault(proxy)
        wait_until(lambda: observer.get(hold.id).lapsed)
        assert (hold.lapsed, hold.lost, endless.lapsed) == (True, False, False)
        proxy.heal()
        wait_until(lambda: not hold.lapsed)
        hold.settle(1)
        endless.settle(1)


def test_a_renewal_counts_from_when_it_was_sent_and_a_settled_hold_is_not_lapsed(ledger, url):
    # The delay comes first, or renewals would keep the hold locked all the time.
    late = "PERFORM pg_sleep(1.05); RETURN holdkeeper.real_apply(batch, wait_ms, stuck, client_version)"
    with answering(url, late), ledger.hold("acme", 10, ttl=1) as hold:
        assert hold.lapsed
        wait_for_renewals(url, hold.id)
        hold.progress(1)
        assert hold.lapsed
        hold.settle(1)
        assert not hold.lapsed


def test_renewal_waits_for_no_budget_and_no_other_renewal(ledger, url):
    with ExitStack() as stack:
        blocked, free = (stack.enter_context(ledger.hold("acme", 10, ttl=1)) for _ in range(2))
        stack.enter_context(locked(url, "acme"))
        other = stack.enter_context(psycopg.connect(url))
        other.execute("SELECT holdkeeper.heartbeat(%s)", [blocked.id])
        blocked.note(1)
        free.note(2)
        wait_for_renewals(url, free.id, 4)
        other.rollback()
        wait_for_renewals(url, blocked.id)
    assert totals(url) == (3, 0)


def test_renewal_outlives_an_error_that_is_no_outage(ledger, url, caplog):
    with ledger.hold("acme", 10, ttl=1) as hold:
        sql(url, "ALTER FUNCTION holdkeeper.lock_holds RENAME TO away")
        wait_until(lambda: "was not renewed" in caplog.text)
        sql(url, "ALTER FUNCTION holdkeeper.away RENAME TO lock_holds")
        wait_for_renewals(url, hold.id)
        assert not hold.lost


def test_a_polled_set_outlives_an_error_in_one_visit(caplog):
    visits = []

    def visit(member, now):
        visits.append(member)
        if len(visits) == 1:
            raise RuntimeError("can't start new thread")

    polled = PolledSet("test", 0.01, visit)
    polled.add("lease")
    wait_until(lambda: len(visits) > 2)
    polled.discard("lease")
    assert "can't start new thread" in caplog.text
