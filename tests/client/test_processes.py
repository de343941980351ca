import asyncio
import signal
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import pytest
from support import wait_until
from support.clients import finished, locked, program, run_program, start, totals, waiters
from support.holds import states

from holdkeeper import AsyncLedger, HoldkeeperError


def test_threads_share_a_ledger(ledger, url):
    def work(thread):
        for job in range(10):
            with ledger.hold("acme", 1, reference=f"{thread}:{job}") as hold:
                assert ledger.get(hold.id).reference == f"{thread}:{job}"
                assert hold.settle("0.25").id == hold.id

    for worker in [start(work, thread) for thread in range(16)]:
        worker.result()
    assert totals(url) == (40, 0)


def test_event_loops_share_an_async_ledger(url):
    ledger = AsyncLedger(url)

    async def work():
        await asyncio.gather(*(ledger.adjust("acme", 1) for _ in range(10)))

    for worker in [start(asyncio.run, work()) for _ in range(4)]:
        worker.result()
    asyncio.run(ledger.close())
    assert totals(url) == (40, 0)


def test_a_fork_with_calls_in_flight_repeats_none_and_spoils_no_connection(url):
    source = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        ledger, awaited, stop, made = Ledger(), AsyncLedger(), threading.Event(), []
        ledger.set_budget("acme", cap=None)

        def work(call):
            while not stop.is_set():
                made.append(call())
                ledger.balance("acme")

        calls = [lambda: ledger.adjust("acme", 1), lambda: asyncio.run(awaited.adjust("acme", 1))]
        threads = [threading.Thread(target=work, args=[call]) for call in calls * 2]
        for thread in threads:
            thread.start()
        while len(made) < 8:
            time.sleep(0.01)
        for _ in range(6):
            if not (child := os.fork()):
                for call in calls:
                    call()
                asyncio.run(awaited.balance("acme"))
                ledger.close()
                sys.exit()
            assert os.waitpid(child, 0)[1] == 0
        stop.set()
        for thread in threads:
            thread.join()
        print(len(made) + 12)
    """
    made = int(run_program(url, source))
    assert totals(url) == (made, 0)


def test_a_child_forked_in_a_block_can_report_but_leaves_the_hold_to_its_parent(url):
    source = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        with Ledger() as ledger, ledger.hold("acme", 10, ttl=1) as hold:
            if not (child := os.fork()):
                hold.progress(2)
                try:
                    hold.note(3)
                except HoldkeeperError as error:
                    print(error)
                sys.exit()
            assert os.waitpid(child, 0)[1] == 0
            after = ledger.get(hold.id)
            while ledger.get(hold.id).expires_at == after.expires_at:
                time.sleep(0.02)
            print(after.state, after.charged, hold.settle(4).state)
    """
    refusal, parent = run_program(url, source).splitlines()
    assert "call progress or settle" in refusal
    assert parent == "held 2 reconciled"


INTERRUPTIBLE = "signal.signal(signal.SIGINT, signal.default_int_handler)\n"


@pytest.mark.parametrize(
    "source",
    [
        """
with Ledger() as ledger, ledger.hold("acme", 10) as hold:
    hold.note("1.50")
    print("working")
    time.sleep(60)
""",
        """
async def main():
    async with AsyncLedger() as ledger, ledger.hold("acme", 10) as hold:
        hold.note("1.50")
        print("working")
        await asyncio.sleep(60)
asyncio.run(main())
""",
    ],
    ids=["Ledger", "AsyncLedger"],
)
def test_ctrl_c_in_a_block_charges_what_was_noted_and_releases(url, source):
    with program(url, INTERRUPTIBLE + source) as process:
        assert process.stdout.readline() == "working\n"
        process.send_signal(signal.SIGINT)
        finished(process, -signal.SIGINT)
    assert totals(url) == (Decimal("1.5"), 0)


@pytest.mark.parametrize(
    ("call", "spent"),
    [
        ("Ledger().reserve('acme', 10, ttl=None)", 0),
        ("Ledger().adjust('acme', 7)", 7),
        ("asyncio.run(AsyncLedger().reserve('acme', 10, ttl=None))", 0),
        ("asyncio.run(AsyncLedger().adjust('acme', 7))", 7),
    ],
)
def test_ctrl_c_in_a_call_on_a_ledger_that_is_never_closed_drops_an_estimate_and_keeps_a_cost(url, call, spent):
    source = f"{INTERRUPTIBLE}atexit.register(print, 'exiting')\n{call}"
    with locked(url, "acme") as other, program(url, source) as process:
        wait_until(lambda: waiters(url))
        process.send_signal(signal.SIGINT)
        assert process.stdout.readline() == "exiting\n"
        wait_until(lambda: not spent or waiters(url))
        other.rollback()
        finished(process, -signal.SIGINT)
    assert totals(url) == (spent, 0)


@pytest.mark.parametrize("way", ["reserve", "hold"])
def test_the_repeat_of_a_reserve_that_ctrl_c_interrupted_takes_a_fresh_hold(url, proxy, way):
    source = f"""
        {INTERRUPTIBLE}
        def take():
            taken = getattr(ledger, sys.argv[1])("acme", 10, ttl=None, reference="r")
            return taken.__enter__() if sys.argv[1] == "hold" else taken

        with Ledger(timeout=8) as ledger:
            ledger.balance("acme")
            print("connected")
            input()
            try:
                take()
            except KeyboardInterrupt:
                print("interrupted")
            ledger.settle(take().id, 1)
    """
    with program(proxy.url, source, way) as process:
        assert process.stdout.readline() == "connected\n"
        proxy.refuse()
        lost = proxy.lose_reply('"reserve"')
        print(file=process.stdin, flush=True)
        assert lost.wait(30)
        process.send_signal(signal.SIGINT)
        assert process.stdout.readline() == "interrupted\n"
        proxy.heal()
        _, log = process.communicate(timeout=60)
    assert (process.returncode, totals(url), states(url)) == (0, (1, 0), ["refunded", "reconciled"]), log


def test_a_program_that_ends_with_blocks_open_sends_their_notes_and_releases_nothing(url):
    source = """
        def stream():
            with Ledger().hold("acme", 10) as hold:
                hold.note("1.50")
                yield
        next(chunks := stream())
    """
    run_program(url, source)
    assert (totals(url), states(url)) == ((Decimal("1.5"), Decimal("8.5")), ["held"])


def test_both_clients_work_from_atexit(url):
    source = """
        ledger, awaited = Ledger(), AsyncLedger()

        async def last():
            async with awaited, awaited.hold("acme", 10) as hold:
                hold.note(2)
                print((await awaited.balance("acme")).spent)

        @atexit.register
        def farewell():
            with ledger, ledger.hold("acme", 10) as hold:
                hold.settle(1)
            asyncio.run(last())
    """
    assert run_program(url, source) == "1"
    assert totals(url) == (3, 0)


def test_close_waits_for_calls_in_flight_and_refuses_later_ones(ledger, url):
    with locked(url, "acme"):
        charging = start(ledger.adjust, "acme", 7)
        wait_until(lambda: waiters(url))
        closing = start(ledger.close)
        wait_until(lambda: ledger._is_closed)
        with pytest.raises(HoldkeeperError, match="closed"):
            ledger.balance("acme")
        assert not closing.done()
    closing.result()
    assert totals(url) == (7, 0)
    assert charging.result().spent == 7


def test_close_leaves_no_thread_socket_or_connection(url):
    source = """
        import gc, psutil, psycopg
        gc.disable()

        def sessions():
            with psycopg.connect(os.environ["DATABASE_URL"]) as connection:
                ours = "datname = current_database() AND application_name = 'holdkeeper'"
                return connection.execute(f"SELECT FROM pg_stat_activity WHERE {ours}").fetchall()

        async def use(ledger):
            async with ledger, ledger.hold("acme", 1, ttl=1) as hold:
                await asyncio.gather(*(ledger.balance("acme") for _ in range(20)), ledger.run_tick())
                hold.note(1)
                while not (await ledger.get(hold.id)).charged:
                    await asyncio.sleep(0.02)

        descriptors = psutil.Process().num_fds()
        asyncio.run(use(awaited := AsyncLedger()))
        with Ledger() as ledger, ledger.hold("acme", 1) as hold:
            hold.settle(1)
            assert sessions()
        deadline = time.monotonic() + 4  # An idle lane would end by itself after 5 s.
        while left := (threading.enumerate()[1:] or psutil.Process().num_fds() - descriptors or sessions()):
            assert time.monotonic() < deadline, left
            time.sleep(0.02)
    """
    run_program(url, source)


def test_importing_holdkeeper_loads_the_driver_and_little_else_and_starts_no_thread():
    source = """
import sys, threading, psycopg
before = set(sys.modules)
import holdkeeper
added = {name.partition(".")[0] for name in set(sys.modules) - before if not name.startswith("_")}
print(threading.active_count(), *added - sys.stdlib_module_names)
"""
    threads, *packages = subprocess.check_output([sys.executable, "-c", source], text=True).split()
    assert threads == "1"
    assert set(packages) <= {"holdkeeper", "ulid", "typing_extensions"}


def test_users_code_gets_the_right_types_from_both_clients(tmp_path):
    sample = Path(__file__).with_name("typed_sample.py")
    command = [sys.executable, "-m", "mypy", "--strict", "--config-file=", sample]
    checked = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr
