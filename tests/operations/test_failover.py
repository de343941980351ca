"""A synchronous standby is promoted under load, and nobody is told."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from decimal import Decimal

import pytest
from support import Daemon, Proxy, Standby, crash, freeze, holdkeeper, migrated, sql, wait_until
from support.databases import with_ports
from support.lone_callers import LoneCallers

from holdkeeper import AsyncLedger, Ledger

LEASE_SECONDS = 4
TIMEOUT = 30
COST = Decimal("0.25")


class Load:
    """Workers that catch no error. `settled` has the ids of each kind's acknowledged settles."""

    def __init__(self, url, block_ttl):
        self.url, self.block_ttl = url, block_ttl
        self.stop = threading.Event()
        self.settled = {"calls": [], "blocks": [], "async blocks": [], "long jobs": []}

    def calls(self, ledger):
        while not self.stop.wait(0.01):
            self.settled["calls"].append(ledger.settle(ledger.reserve("acme", 1, ttl=600).id, COST).id)

    def blocks(self, ledger):
        while not self.stop.wait(0.01):
            with ledger.hold("acme", 1, ttl=self.block_ttl) as block:
                block.progress("0.1")
                self.settled["blocks"].append(block.settle(COST).id)

    def long_job(self, ledger):
        with ledger.hold("acme", 1, ttl=LEASE_SECONDS, reference="long:sync") as block:
            self.stop.wait()
            self.settled["long jobs"].append(block.settle(COST).id)

    async def async_workers(self):
        async def blocks():
            while not self.stop.is_set():
                async with ledger.hold("acme", 1, ttl=self.block_ttl) as block:
                    await asyncio.sleep(0.01)
                    self.settled["async blocks"].append((await block.settle(COST)).id)

        async def long_job():
            async with ledger.hold("acme", 1, ttl=LEASE_SECONDS, reference="long:async") as block:
                await asyncio.to_thread(self.stop.wait)
                self.settled["long jobs"].append((await block.settle(COST)).id)

        async with AsyncLedger(self.url, timeout=TIMEOUT) as ledger:
            await asyncio.gather(long_job(), *(blocks() for _ in range(4)))

    def start(self, stack, far_url):
        ledger = stack.enter_context(Ledger(self.url, timeout=TIMEOUT))
        far_ledger = stack.enter_context(Ledger(far_url, timeout=TIMEOUT))
        pool = stack.enter_context(ThreadPoolExecutor(6))
        stack.callback(self.stop.set)
        self.workers = [pool.submit(work, ledger) for work in [self.calls, self.blocks] * 2]
        self.workers.append(pool.submit(self.long_job, far_ledger))
        self.workers.append(pool.submit(asyncio.run, self.async_workers()))

    def wait_for_more_settles(self):
        before = {kind: len(ids) for kind, ids in self.settled.items() if kind != "long jobs"}

        def each_kind_has_more():
            assert [worker.exception() for worker in self.workers if worker.done()] == []
            return all(len(self.settled[kind]) > count + 10 for kind, count in before.items())

        wait_until(each_kind_has_more, timeout=70)

    def finish(self):
        self.stop.set()
        for worker in self.workers:
            worker.result()
        return [hold_id for ids in self.settled.values() for hold_id in ids]


# A frozen primary is a machine that lost its power: no connection is refused or reset. A reserve whose answer is
# lost there is repeated only after half the timeout, and nothing renews its hold until then.
@pytest.mark.parametrize(("lose", "block_ttl"), [(crash, LEASE_SECONDS), (freeze, TIMEOUT)], ids=["crash", "freeze"])
def test_clients_and_the_daemon_carry_on_through_a_failover(own_postgres, lose, block_ttl):
    primary = own_postgres
    with Ledger(migrated(primary.url)) as ledger:
        ledger.set_budget("acme", cap=1_000_000)
    with Standby(primary) as standby, ExitStack() as stack:
        url = standby.two_host_url()
        daemon = stack.enter_context(Daemon(url))
        load = Load(url, block_ttl)
        # One worker reaches the new primary only after the daemon has ticked there, so its hold depends on the grace.
        far_route = stack.enter_context(Proxy(standby.url))
        far_route.refuse()
        load.start(stack, with_ports(primary.url, primary.port, far_route.port))
        daemon.wait_for("expiry_tick_complete")
        head = daemon.wait_for("expiry_tick_complete", 2)["head"]  # by now its first grace is over
        load.wait_for_more_settles()
        dead_workers = "SELECT hold_id FROM holdkeeper.reserve('acme', 1, make_interval(secs => %s), 'dead')"
        [(abandoned,)] = sql(primary.url, dead_workers, LEASE_SECONDS)

        lose(primary)
        if lose is freeze:
            stack.callback(crash, primary)
        lapsed = "SELECT count(*) FROM cost_ledger_hold WHERE idempotency_key ^@ 'long:' AND expires_at < now()"
        wait_until(lambda: sql(standby.url, lapsed) == [(2,)], what="the outage to outlast the leases", interval=0.2)
        ticks = len(daemon.events("expiry_tick_complete"))
        standby.promote()
        daemon.wait_for("expiry_tick_complete", ticks + 1)
        far_route.heal()

        # Once this hold has expired the grace is over, and any other that was still lapsed has gone with it.
        expired = "SELECT id FROM cost_ledger_hold WHERE state = 'expired'"
        wait_until(lambda: sql(standby.url, expired), timeout=70, what="the daemon to sweep again", interval=0.2)
        assert sql(standby.url, expired) == [(abandoned,)]
        load.wait_for_more_settles()
        acknowledged = load.finish()

        rows = sql(standby.url, "SELECT id, state, actual_usd FROM cost_ledger_hold")
        holds = {hold_id: rest for hold_id, *rest in rows}
        assert holds == {hold_id: ["reconciled", COST] for hold_id in acknowledged} | {abandoned: ["expired", None]}
        assert sql(standby.url, "SELECT spent, held FROM holdkeeper.balance('acme')") == [(COST * len(acknowledged), 0)]
        holdkeeper(url, "audit", "verify", "--head", head)
        holdkeeper(url, "check")
        holdkeeper(url, "status")
        daemon.stop()


def test_eight_processes_of_one_caller_lose_no_acknowledged_call_in_a_failover(own_postgres, tmp_path):
    primary = own_postgres
    with Ledger(migrated(primary.url)) as ledger:
        ledger.set_budget("acme", cap=1_000_000)
    with Standby(primary) as standby, LoneCallers(standby.two_host_url(), ["acme"] * 8, tmp_path) as callers:
        callers.wait_for_more_settles()
        # The standby falls behind, so the primary dies with changes that only it has.
        sql(standby.url, "ALTER SYSTEM SET primary_conninfo = ''")
        sql(standby.url, "SELECT pg_reload_conf()")
        wait_until(lambda: not sql(standby.url, "SELECT FROM pg_stat_wal_receiver"))
        waiting = "SELECT FROM pg_stat_activity WHERE wait_event = 'SyncRep' AND application_name = 'holdkeeper'"
        wait_until(lambda: len(sql(primary.url, waiting)) >= 8, what="every caller to wait for the standby")
        crash(primary)
        standby.promote()
        callers.wait_for_more_settles()
        acknowledged = callers.finish()

        holds = sql(standby.url, "SELECT id, state, actual_usd FROM cost_ledger_hold")
        assert sorted(holds) == sorted((hold_id, "reconciled", COST) for hold_id in acknowledged)
        assert sql(standby.url, "SELECT spent, held FROM holdkeeper.balance('acme')") == [(COST * len(acknowledged), 0)]
        holdkeeper(standby.url, "check")
