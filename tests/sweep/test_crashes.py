"""However a tick dies, each hold expires once and has one record of each stage."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import GATEWAY_SQL, Proxy, crash, environment, migrated, sql, wait_until
from support.commands import BIN
from support.faults import stop_background_flushing
from support.holds import in_state, seed
from support.sweeping import Gate, assert_expired_once, chain, counts, tick, wait_for_exit

from holdkeeper import Unavailable
from holdkeeper.db.connection import Database
from holdkeeper.local import LocalPostgres
from holdkeeper.sweep import run_tick


def tick_without_retry(url, timeout=60):
    with Database(url, timeout=timeout, retry=False) as database:
        return run_tick(database).report


@pytest.fixture
def background():
    pool = ThreadPoolExecutor()
    yield pool.submit
    pool.shutdown(wait=False)


@pytest.fixture(scope="module", params=["on", "off"], ids="synchronous_commit={}".format)
def server(request):
    settings = {"synchronous_commit": request.param, "autovacuum": "off", "dynamic_shared_memory_type": "mmap"}
    with LocalPostgres(settings=settings) as server:
        yield server


@pytest.fixture(params=["fresh", "gateway"])
def doomed_url(request, server):
    server.start()
    url = server.create_database()
    if request.param == "gateway":
        sql(url, GATEWAY_SQL)
    return migrated(url)


def seed_apart(url, count):
    """Each on a budget of its own, since a halted tick keeps its hold's budget locked."""
    return [seed(url, ids=[number], tenant=f"org:{number}")[0] for number in range(1, count + 1)]


def test_ac9_sigkill_of_the_sweeping_process(any_url):
    ids = seed_apart(any_url, 10)
    gate = Gate(any_url, ids[4])
    with subprocess.Popen([BIN / "holdkeeper", "tick"], env=environment(any_url)) as process:
        try:
            backend = gate.reached()
        finally:
            process.kill()
    assert in_state(any_url, "expired") == ids[:4]
    assert list(tick(any_url).expired_hold_ids) == ids[5:]  # the orphaned backend still has the fifth
    gate.open()
    wait_for_exit(any_url, backend)
    tick(any_url)
    assert_expired_once(any_url, ids)


def test_ac9_a_backend_killed_between_record_and_update(any_url, background):
    ids = seed(any_url, 10)
    gate = Gate(any_url, ids[4])
    running = background(tick_without_retry, any_url)
    backend = gate.reached()
    sql(any_url, "SELECT pg_terminate_backend(%s)", backend)
    assert isinstance(running.exception(), Unavailable)
    wait_for_exit(any_url, backend)
    chain(any_url, seal=True)
    assert_expired_once(any_url, ids[:4])
    gate.open()
    assert counts(tick(any_url)) == (6, 6, 0)
    assert_expired_once(any_url, ids)


def test_ac9_a_server_crash_in_mid_tick(server, doomed_url, background):
    ids = seed(doomed_url, 200)
    gate = Gate(doomed_url, ids[150])
    sql(doomed_url, "CHECKPOINT")
    running = background(tick_without_retry, doomed_url)
    gate.reached()
    crash(server)
    assert isinstance(running.exception(), Unavailable)
    server.start()
    gate.open()
    survivors = in_state(doomed_url, "expired")
    assert survivors == ids[: min(len(survivors), 150)]
    assert list(tick(doomed_url).expired_hold_ids) == ids[len(survivors) :]
    assert_expired_once(doomed_url, ids)


def test_ac9_a_reported_tick_survives_a_crash_that_loses_unflushed_wal(server, doomed_url):
    ids = seed(doomed_url, 20)
    sql(doomed_url, "CREATE TABLE canary (n integer)")
    stop_background_flushing(server, doomed_url)
    with Database(doomed_url, timeout=60) as database:
        done = run_tick(database)
    sql(doomed_url, "SET synchronous_commit = off; INSERT INTO canary VALUES (1)")
    crash(server)
    server.start()
    assert sql(doomed_url, "SELECT n FROM canary") == [], "the crash lost nothing, so it proves nothing"
    assert_expired_once(doomed_url, ids)
    assert chain(doomed_url)[-1]["chain"] == done.head.chain


def test_a_cancelled_tick_reports_and_seals_what_it_did(any_url, background):
    ids = seed(any_url, 5)
    gate = Gate(any_url, ids[2])
    running = background(tick_without_retry, any_url)
    sql(any_url, "SELECT pg_cancel_backend(%s)", gate.reached())
    assert counts(running.result()) == (2, 2, 0)
    assert_expired_once(any_url, ids[:2])
    assert chain(any_url)[-1]["extra"]["expired_hold_ids"] == list(map(str, ids[:2]))


def test_the_network_goes_silent_in_mid_tick(any_url, background):
    ids = seed_apart(any_url, 20)
    gate = Gate(any_url, ids[10])
    with Proxy(any_url) as proxy:
        running = background(tick_without_retry, proxy.url, timeout=3)
        gate.reached()
        proxy.silence()
        with pytest.raises(Unavailable, match="did not answer in time"):
            running.result(30)
        assert list(tick(any_url).expired_hold_ids) == ids[11:]
        gate.open()
        # The first sweeper's backend commits, and lets go of the chain, without hearing from its client.
        wait_until(lambda: in_state(any_url, "expired") == ids)
        assert counts(tick(any_url)) == (0, 0, 0)
        assert_expired_once(any_url, ids)


def test_a_tick_whose_reply_is_lost_expires_nothing_twice(any_url):
    ids = seed(any_url, 5)
    with Proxy(any_url) as proxy:
        lost = proxy.lose_reply("holdkeeper.sweep")
        tick(proxy.url)
    assert lost.is_set()
    assert_expired_once(any_url, ids)
