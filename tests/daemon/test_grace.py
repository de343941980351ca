"""A lapsed lease is evidence only if its worker had the chance to renew it."""

import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from decimal import Decimal

import pytest
from support import Daemon, environment, frozen, holdkeeper, migrated, sql, wait_until
from support.daemons import count_records
from support.holds import seed, states
from support.sweeping import chain, tick

from holdkeeper import Ledger
from holdkeeper.testing import lapse

OWNER_OF_SIX = """
import contextlib, sys, holdkeeper
with holdkeeper.Ledger() as ledger, contextlib.ExitStack() as stack:
    for _ in range(6):
        stack.enter_context(ledger.hold("acme", "0.17", ttl=5))
    print("holding", flush=True)
    sys.stdin.read()
"""


def wait_for_contact(url, seconds):
    """Until the daemon has been in touch for so long since its last tick."""
    query = "SELECT FROM holdkeeper.daemon WHERE seen_at > last_tick_at + make_interval(secs => %s)"
    wait_until(lambda: sql(url, query, seconds))


def test_six_holds_of_a_killed_owner_come_back_but_a_new_daemon_first_spares_leases(url):
    with Ledger(url) as ledger:
        ledger.set_budget("acme", prepaid=True)
        ledger.grant("acme", 4, reference="credit")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", OWNER_OF_SIX], env=environment(url), **pipes) as owner:
            assert owner.stdout.readline() == b"holding\n"
            owner.kill()
        assert ledger.balance("acme").available == Decimal("2.98")
        wait_until(lambda: sql(url, "SELECT pending FROM holdkeeper.backlog()") == [(6,)])

        with Daemon(url) as daemon:
            assert daemon.wait_for("expiry_tick_complete")["holds_processed"] == 0
            assert ledger.balance("acme").available == Decimal("2.98")
            wait_until(lambda: count_records(url, "ai.hold_expired") == 6)
        assert ledger.balance("acme").available == 4


def test_a_freeze_starts_the_grace_again_for_leases_but_not_for_holds_inserted_by_hand(own_postgres):
    url = migrated(own_postgres.url)
    with Ledger(url) as ledger, Daemon(url) as daemon:
        ledger.set_budget("acme", cap=100)
        lapse(ledger, ledger.reserve("acme", 1, ttl=60).id)
        wait_until(lambda: any(tick["holds_succeeded"] for tick in daemon.events("expiry_tick_complete")))
        ticks = len(daemon.events("expiry_tick_complete"))

        lease = ledger.reserve("acme", 1, ttl=1)
        seed(url, 2)
        with frozen(own_postgres):
            time.sleep(3)  # too short for any call to time out, so only the gap shows it
        assert daemon.wait_for("expiry_tick_complete", ticks + 1)["holds_succeeded"] == 2
        assert ledger.get(lease.id).state == "held"
        wait_until(lambda: ledger.get(lease.id).state == "expired")


def test_no_hold_of_20_workers_expires_when_the_database_stops_for_longer_than_the_lease(own_postgres):
    url = migrated(own_postgres.url)
    with Daemon(url) as daemon, ExitStack() as stack:
        ledgers = [stack.enter_context(Ledger(url)) for _ in range(20)]
        ledgers[0].set_budget("acme", cap=100)
        holds = [stack.enter_context(ledger.hold("acme", 1, ttl=4)) for ledger in ledgers]
        abandoned = ledgers[0].reserve("acme", 1, ttl=60)
        daemon.wait_for("expiry_tick_complete", 2)  # the grace of its start is over
        lapse(ledgers[0], abandoned.id)

        own_postgres.stop()
        ticks = len(daemon.events("expiry_tick_complete"))
        time.sleep(4.5)
        own_postgres.start()
        assert daemon.wait_for("expiry_tick_complete", ticks + 1)["holds_processed"] == 0
        wait_until(lambda: ledgers[0].get(abandoned.id).state == "expired")
        for hold in holds:
            assert not hold.lost
            hold.settle(1)
    assert Counter(states(url)) == {"reconciled": 20, "expired": 1}
    holdkeeper(url, "check")


def test_a_tick_follows_when_the_grace_ends_so_a_daemon_that_is_restarted_often_still_expires_leases(url):
    with Ledger(url) as ledger:
        ledger.set_budget("acme", cap=100)
        lapse(ledger, ledger.reserve("acme", 1, ttl=60).id)
    with Daemon(url, "--tick-seconds", 300, command=["cost_hold_expiry"]) as daemon:
        daemon.wait_for("expiry_tick_complete", 2)
        wait_for_contact(url, 2)
    assert [tick["holds_succeeded"] for tick in daemon.events("expiry_tick_complete")] == [0, 1]


def test_no_tick_follows_a_grace_that_spared_nothing(url):
    with Ledger(url) as ledger:
        ledger.set_budget("acme", cap=100)
        ledger.reserve("acme", 1, ttl=600)
        lapse(ledger, ledger.reserve("acme", 1, ttl=60, reference="job:1").id)
    sql(url, "SELECT holdkeeper.cover_prefix('job:', 'on another node')")
    seed(url, 501)
    with Daemon(url, "--tick-seconds", 300, command=["cost_hold_expiry"]) as daemon:
        daemon.wait_for("expiry_tick_complete")
        wait_for_contact(url, 7)
    assert len(daemon.events("expiry_tick_complete")) == 1


@pytest.mark.parametrize("run", [tick, lambda url: holdkeeper(url, "tick")], ids=["run_tick", "command"])
def test_a_tick_outside_the_daemon_lets_a_living_worker_renew_first(url, run):
    with Ledger(url) as ledger, ThreadPoolExecutor() as pool:
        ledger.set_budget("acme", cap=100)
        living, dead = (ledger.reserve("acme", 1, ttl=60) for _ in range(2))
        for hold in (living, dead):
            lapse(ledger, hold.id)
        ticking = pool.submit(run, url)
        wait_until(lambda: chain(url), what="the tick's first write")
        ledger.heartbeat(living.id)
        ticking.result()
    assert states(url) == ["held", "expired"]
