"""How many connections a ledger uses, and that nothing in the server waits for a client that has gone."""

import asyncio
import signal
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psycopg
import pytest
from support import Proxy, Standby, frozen, migrated, sql, wait_until
from support.clients import finished, locked, program, start, totals, wait_for_renewals, waiters

from holdkeeper import AsyncLedger, Ledger, Unavailable
from holdkeeper.db import pool
from holdkeeper.db.session import Session
from holdkeeper.local import LocalPostgres


def waits_of(url, application):
    """What each of the application's backends is waiting for."""
    ours = "application_name = %s AND datname = current_database()"
    return [event for (event,) in sql(url, f"SELECT wait_event FROM pg_stat_activity WHERE {ours}", application)]


class WithUnixSocket(LocalPostgres):
    """Its buffer is small, so a large reply cannot be written until the client reads."""

    def __init__(self, sockets):
        super().__init__()
        self._option = f"--unix_socket_directories={sockets}"

    def _launch(self, name, data, arguments, *rest):
        return super()._launch(name, data, [*arguments, self._option] if name == "postgres" else arguments, *rest)


LARGE_BATCHES = """
    async def main():
        ledger, metadata = AsyncLedger(sys.argv[1], timeout=60), {"text": "x" * 4000}
        while True:
            await asyncio.gather(*(ledger.reserve("key", 0, ttl=60, metadata=metadata) for _ in range(256)))
    asyncio.run(main())
"""


def test_no_lock_waits_on_a_process_that_is_stopped_in_mid_reply():
    with tempfile.TemporaryDirectory() as sockets:
        Path(sockets).chmod(0o777)  # the server may run as another user
        with WithUnixSocket(sockets) as server:
            url = migrated(server.url)
            over_socket = f"{url}?host={sockets}&application_name=stopped"
            with Ledger(url, timeout=20) as ledger:
                ledger.set_budget("acme", cap=1)
                ledger.set_budget("key", cap=1, also=["acme"])
                with program(url, LARGE_BATCHES, over_socket) as process:

                    def stop_in_mid_reply():
                        process.send_signal(signal.SIGCONT)
                        wait_until(lambda: None in waits_of(url, "stopped"))
                        process.send_signal(signal.SIGSTOP)
                        wait_until(lambda: set(waits_of(url, "stopped")) <= {"ClientRead", "ClientWrite"})
                        return "ClientWrite" in waits_of(url, "stopped")

                    wait_until(stop_in_mid_reply, timeout=90)
                    assert ledger.reserve("acme", 1, ttl=60).state == "held"
                    assert "ClientWrite" in waits_of(url, "stopped")


FOUR_THREADS = """
    from concurrent.futures import ThreadPoolExecutor
    from holdkeeper.db import pool
    pool._STUCK_SECONDS = 60  # a loaded machine must not pass for a silent network

    def work(thread):
        for _ in range(15):
            ledger.set_budget(f"{os.getpid()}:{thread}", cap=None)
            with ledger.hold("acme", 0, ttl=1) as hold:
                ledger.balance("acme")
                hold.settle(1)
            ledger.get(hold.id)

    with Ledger(sys.argv[1], timeout=60) as ledger, ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
"""


def test_processes_of_four_threads_open_two_connections_each(url, proxy):
    with Ledger(url) as ledger:
        ledger.set_budget("acme", cap=None)
    with ExitStack() as stack:
        for process in [stack.enter_context(program(url, FOUR_THREADS, proxy.url)) for _ in range(4)]:
            finished(process)
    assert totals(url) == (240, 0)
    assert proxy.accepted <= 8


def test_idle_connections_close(url, monkeypatch):
    with Ledger(f"{url}?application_name=idle") as ledger:
        with ledger._database.connection(60), ledger._database.connection(60):
            assert len(waits_of(url, "idle")) == 2
        monkeypatch.setattr(pool, "_IDLE_SECONDS", 0)
        wait_until(lambda: len(waits_of(url, "idle")) == 1)
        monkeypatch.setattr(pool, "_LAST_IDLE_SECONDS", 0.1)
        wait_until(lambda: not waits_of(url, "idle"))
        assert ledger.balance("acme").cap == 100


def test_one_connection_serves_renewals_and_all_else_when_no_other_can_be_had(connect, proxy, url, monkeypatch):
    monkeypatch.setattr(pool, "_IDLE_SECONDS", 0)
    connect().set_budget("stuck", cap=1)
    ledger = connect(proxy.url, timeout=60)
    with ledger.hold("acme", 10, ttl=1) as hold:
        proxy.refuse()
        with locked(url, "stuck"):
            blocked = start(ledger.reserve, "stuck", 1, ttl=60)
            wait_until(lambda: waiters(url))
            others = [start(call, "acme", *args) for call, *args in [(ledger.balance,), (ledger.adjust, 1)] * 4]
            wait_for_renewals(url, hold.id, 3)
            assert not any(other.exception() for other in others)
        assert blocked.result().state == "held"
        hold.settle(1)
    assert totals(url) == (5, 0)


def test_thousands_of_leases_are_renewed_in_a_few_round_trips(url, proxy, monkeypatch):
    count, renewed = 3000, []

    def submit(session, kind, calls, *args, real=Session.submit):
        if '"heartbeat"' in calls:
            renewed.append(calls.count('"heartbeat"'))
        return real(session, kind, calls, *args)

    async def main():
        async with AsyncLedger(proxy.url, timeout=60) as ledger:
            blocks = await asyncio.gather(*(ledger.hold("acme", 0, ttl=600).__aenter__() for _ in range(count)))
            proxy.round_trip_seconds = 0.05
            with ledger._engine().open_blocks._visiting:
                for block in blocks:
                    block._hold._lease._due = 0
            await asyncio.to_thread(wait_until, lambda: sum(renewed) >= count)

    monkeypatch.setattr(Session, "submit", submit)
    asyncio.run(main())
    assert len(renewed) <= 6


CALLS = {
    "reserve": lambda ledger: ledger.reserve("acme", 1, ttl=60),
    "set_budget": lambda ledger: ledger.set_budget("acme", cap=1),
    "balance": lambda ledger: ledger.balance("acme"),
    "get": lambda ledger: ledger.get("0" * 32),
}


@pytest.mark.parametrize(
    ("lock", "calls"),
    [
        ("SELECT FROM holdkeeper.budget FOR UPDATE", ["reserve", "set_budget"]),
        ("LOCK TABLE holdkeeper.budget, holdkeeper.hold", ["reserve", "balance"]),
        ("LOCK TABLE holdkeeper.budget, holdkeeper.hold", ["set_budget", "get"]),
        ("LOCK TABLE holdkeeper.installation", ["reserve", "balance"]),
    ],
    ids=["rows", "tables", "tables-again", "version"],
)
def test_waits_for_locks_end_though_no_cancel_reaches_the_server(url, proxy, lock, calls):
    proxy.passes_cancels = False
    with psycopg.connect(url) as maintenance, Ledger(f"{proxy.url}?application_name=gone", timeout=2) as ledger:
        maintenance.execute(lock)
        attempts = [start(CALLS[call], ledger) for call in calls]
        wait_until(lambda: waiters(url))
        assert {type(attempt.exception()) for attempt in attempts} == {Unavailable}
        wait_until(lambda: not waiters(url))


def test_retries_leave_one_backend_for_each_sender_waiting_for_a_missing_standby(own_postgres):
    url = migrated(own_postgres.url)
    with Standby(own_postgres) as standby, Proxy(url) as proxy:
        proxy.passes_cancels = False
        with Ledger(url) as patient:
            patient.set_budget("acme", cap=100)
        with Ledger(f"{proxy.url}?application_name=gone", timeout=2) as ledger, frozen(standby):
            for _ in range(3):
                with pytest.raises(Unavailable):
                    ledger.reserve("acme", 1, ttl=60)
            wait_until(lambda: set(waits_of(url, "gone")) <= {"SyncRep", "ClientRead"})
            assert 1 <= waits_of(url, "gone").count("SyncRep") <= 2  # the lane's, and the caller's own
