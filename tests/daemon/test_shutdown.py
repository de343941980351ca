"""Exit 0 within 5 s, whatever the daemon is waiting for. `Daemon.stop` asserts that."""

import os
import signal
import socket
import subprocess
from collections import Counter
from contextlib import suppress
from functools import partial

import pytest
from support import Daemon, Proxy, environment, frozen, holdkeeper, migrated, sql, wait_until
from support.commands import BIN
from support.daemons import (
    backends,
    count_records,
    stop_by_each_signal,
)
from support.holds import seed, states
from support.sweeping import add_trigger, drop_trigger, open_transaction


def test_ac7_sigterm_in_mid_tick_leaves_no_partial_state(any_url):
    seed(any_url, 500)
    add_trigger(any_url, "true", "PERFORM pg_sleep(0.05)")
    with Daemon(any_url) as daemon:
        wait_until(lambda: "expired" in states(any_url))
        daemon.stop()
    assert daemon.events()[-1]["event"] == "process_shutdown"
    assert not backends(any_url, "state = 'active'")
    expired = states(any_url).count("expired")
    assert 0 < expired < 500
    assert not sql(any_url, "SELECT FROM holdkeeper.daemon")

    drop_trigger(any_url)
    with Daemon(any_url) as successor:
        ticks = partial(successor.events, "expiry_tick_complete")  # on a loaded machine, one runs out of time
        wait_until(lambda: sum(tick["holds_succeeded"] for tick in ticks()) == 500 - expired, timeout=90)
    for kind in ("ai.hold_expired_started", "ai.hold_expired", "ai.hold_expired_completed"):
        assert count_records(any_url, kind) == 500
    holdkeeper(any_url, "check")


def test_exits_in_time_while_the_database_refuses(url):
    with Proxy(url) as proxy:
        proxy.refuse()
        with Daemon(proxy.url) as first, Daemon(proxy.url) as second:
            first.wait_for("expiry_tick_failed")
            second.wait_for("expiry_tick_failed")
            stop_by_each_signal(first, second)


def test_exits_in_time_while_connecting_to_a_silent_database(url):
    with Proxy(url) as proxy:
        proxy.silence()
        with Daemon(proxy.url) as first, Daemon(proxy.url) as second:
            first.wait_for("process_start")
            second.wait_for("process_start")
            wait_until(lambda: proxy.accepted >= 2)
            stop_by_each_signal(first, second)


def test_exits_in_time_while_the_server_is_frozen_in_mid_tick(own_postgres):
    url = migrated(own_postgres.url)
    seed(url, 500)
    add_trigger(url, "true", "PERFORM pg_sleep(0.05)")
    with Daemon(url) as first, Daemon(url) as second:
        first.wait_for("process_start")
        second.wait_for("process_start")
        wait_until(lambda: backends(url, "wait_event = 'PgSleep'"))
        with frozen(own_postgres):
            stop_by_each_signal(first, second)


def test_a_sweep_that_waits_for_a_lock_even_after_a_cancel_is_not_left_running_in_the_server(url):
    seed(url, 2)
    add_trigger(url, "true", "PERFORM pg_sleep(60)")
    with open_transaction(url, "SELECT FROM holdkeeper.chain_head FOR UPDATE"), Daemon(url) as daemon:
        wait_until(lambda: backends(url, "wait_event = 'PgSleep'"))
        daemon.stop(signal.SIGINT)
        assert not backends(url, "state = 'active' AND query LIKE '%holdkeeper.sweep%'")
    assert Counter(states(url)) == {"held": 2}


def test_exits_in_time_with_a_collector_that_is_down_or_silent(url):
    def pushing_to(collector):
        endpoint = f"http://127.0.0.1:{collector.getsockname()[1]}"
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "OTEL_METRIC_EXPORT_INTERVAL": "100", "no_proxy": "*"}
        return Daemon(url, env=env)

    with socket.socket() as down, socket.create_server(("127.0.0.1", 0)) as silent:
        down.bind(("127.0.0.1", 0))
        with pushing_to(down) as first, pushing_to(silent) as second:
            first.wait_for("expiry_tick_complete")
            second.wait_for("expiry_tick_complete")
            stop_by_each_signal(first, second)


@pytest.fixture
def full_pipe():
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    with suppress(BlockingIOError):
        while True:
            os.write(writing, bytes(512))
    os.set_blocking(writing, True)
    yield writing
    os.close(reading)
    os.close(writing)


def test_exits_in_time_when_nobody_reads_its_log(url, full_pipe):
    seed(url)
    with subprocess.Popen([BIN / "holdkeeper", "run"], env=environment(url), stdout=full_pipe) as daemon:
        try:
            wait_until(lambda: states(url) == ["expired"])
            daemon.terminate()
            assert daemon.wait(5) == 0
        finally:
            daemon.kill()
    assert not sql(url, "SELECT FROM holdkeeper.daemon")
