import pickle
import socket
import time
from contextlib import contextmanager

import psutil
import psycopg
import pytest
from support import Standby, crash, frozen, migrated, sql, wait_until
from support.clients import locked, outage_is_over, start, totals, wait_for_renewals, waiters
from support.databases import with_ports
from support.holds import states

from holdkeeper import HoldkeeperError, Ledger, SchemaError, Unavailable


@contextmanager
def unavailable_after(seconds):
    started = time.monotonic()
    with pytest.raises(Unavailable) as raised:
        yield raised
    assert seconds - 0.6 <= time.monotonic() - started < seconds + 2


def backend_of(url, application):
    ours = "application_name = %s AND datname = current_database()"
    [(pid,)] = sql(url, f"SELECT pid FROM pg_stat_activity WHERE {ours}", application)
    return pid


def all_fail_on_time(ledger, hold):
    def attempt(call, *args, **kwargs):
        with unavailable_after(1) as raised:
            call(*args, **kwargs)
        return pickle.loads(pickle.dumps(raised.value))

    attempts = [
        start(attempt, ledger.reserve, "acme", 1, ttl=None, metadata={"model": "m"}),
        start(attempt, ledger.settle, hold.id, 7),
        start(attempt, ledger.adjust, "acme", 2, reference="fee"),
        start(attempt, ledger.set_budget, "acme", cap=50),
        start(attempt, ledger.balance, "acme"),
        start(attempt, ledger.get, hold.id),
    ]
    return [attempt.result() for attempt in attempts]


def repeat_twice(url, errors, hold):
    assert errors[0].reference and errors[1].hold_id == hold.id
    with Ledger(url) as ledger:
        for error in errors * 2:
            getattr(ledger, error.operation)(**error.arguments)
        balance = ledger.balance("acme")
    assert (balance.cap, balance.spent, balance.held) == (50, 9, 1)


@pytest.mark.parametrize("fault", ["refuse", "silence"])
def test_calls_raise_unavailable_on_time_with_what_repeats_them(connect, proxy, url, fault):
    hold = connect().reserve("acme", 10, ttl=None)
    ledger = connect(proxy.url, timeout=1)
    wait_until(lambda: not start(ledger.heartbeat, hold.id).exception())
    getattr(proxy, fault)()
    if fault == "refuse":
        proxy.drop_connections()
    errors = all_fail_on_time(ledger, hold)
    proxy.heal()
    repeat_twice(url, errors, hold)


def test_calls_to_a_frozen_server_and_close_end_on_time(own_postgres, connect):
    url = migrated(own_postgres.url)
    with Ledger(url) as patient:
        patient.set_budget("acme", cap=100)
        hold = patient.reserve("acme", 10, ttl=None)
    ledger = connect(url, timeout=1)
    wait_until(lambda: not start(ledger.heartbeat, hold.id).exception())
    with frozen(own_postgres):
        errors = all_fail_on_time(ledger, hold)
        assert "2 costs could not be sent" in str(start(ledger.close).exception(30))
    repeat_twice(url, errors, hold)


def test_calls_ride_out_an_outage_shorter_than_the_timeout(connect, proxy):
    ledger = connect(proxy.url)
    proxy.refuse()
    calls = [start(ledger.reserve, "acme", 1, ttl=60), start(ledger.balance, "acme")]
    wait_until(lambda: proxy.accepted >= 6)
    proxy.heal()
    assert (calls[0].result().state, calls[1].result().cap) == ("held", 100)


def test_a_lost_reply_is_retried_and_money_moves_once(connect, proxy, url):
    ledger = connect(proxy.url)

    def losing_its_reply(op, *args, **kwargs):
        lost = proxy.lose_reply(f'"{op}"')
        result = getattr(ledger, op)(*args, **kwargs)
        assert lost.is_set()
        return result

    hold = losing_its_reply("reserve", "acme", 60, ttl=60)
    assert (hold.replayed, totals(url)) == (False, (0, 60))
    assert losing_its_reply("progress", hold.id, 2).charged == 2
    assert losing_its_reply("settle", hold.id, 7).charged == 7
    assert totals(url) == (7, 0)
    losing_its_reply("refund", hold.id, 3)
    assert losing_its_reply("adjust", "acme", 1).spent == 5
    ledger.set_budget("credit", prepaid=True)
    assert losing_its_reply("grant", "credit", 5).cap == 5
    assert states(url) == ["reconciled"]


def test_a_block_knows_its_own_hold_after_a_lost_reply_and_after_unavailable(connect, proxy, url):
    ledger = connect(proxy.url, timeout=2)
    lost = proxy.lose_reply('"reserve"')
    with ledger.hold("acme", 10, reference="job:1") as hold:
        assert lost.is_set()
        hold.settle(1)
    proxy.refuse()
    proxy.lose_reply('"reserve"')
    with pytest.raises(Unavailable) as raised, ledger.hold("acme", 10):
        pytest.fail("It ran unreserved.")
    proxy.heal()
    wait_until(lambda: outage_is_over(ledger))
    with getattr(ledger, raised.value.operation)(**raised.value.arguments) as hold:
        hold.settle(2)
    assert (totals(url), states(url)) == ((3, 0), ["reconciled"] * 2)


@pytest.mark.parametrize("op", ["resize", "set_budget"])
def test_a_retry_undoes_no_later_call(connect, proxy, op):
    ledger, other = connect(proxy.url), connect()
    hold = ledger.reserve("acme", 1, ttl=None)

    def change(client, to):
        return client.resize(hold.id, to) if op == "resize" else client.set_budget("acme", cap=to)

    proxy.refuse()
    lost = proxy.lose_reply('"resize"' if op == "resize" else '"cap"')
    first = start(change, ledger, 5)
    assert lost.wait(30)
    change(other, 7)
    proxy.heal()
    first.result()
    balance = other.balance("acme")
    assert (balance.held if op == "resize" else balance.cap) == 7


@pytest.mark.parametrize("op", ["resize", "set_budget"])
def test_a_call_that_the_network_held_back_past_its_deadline_undoes_no_later_call(connect, url, proxy, op):
    ledger, other = connect(f"{proxy.url}?application_name=delayed", timeout=1), connect()
    hold = ledger.reserve("acme", 1, ttl=None)

    def change(client, to):
        return client.resize(hold.id, to) if op == "resize" else client.set_budget("acme", cap=to)

    proxy.silence()
    with pytest.raises(Unavailable):
        change(ledger, 5)
    change(other, 7)
    delayed = backend_of(url, "delayed")
    proxy.heal()
    wait_until(lambda: not sql(url, "SELECT 1 FROM pg_stat_activity WHERE pid = %s", delayed))
    balance = other.balance("acme")
    assert (balance.held if op == "resize" else balance.cap) == 7


def test_a_read_leaves_a_connection_that_has_gone_silent(connect, url):
    ledger = connect(f"{url}?application_name=reader", timeout=4)
    ledger.balance("acme")
    backend = psutil.Process(backend_of(url, "reader"))
    backend.suspend()
    try:
        assert ledger.balance("acme").cap == 100
    finally:
        backend.resume()


def test_calls_that_gave_up_on_a_locked_table_leave_no_backend_waiting(connect, url):
    with psycopg.connect(url) as maintenance:
        maintenance.execute("LOCK TABLE holdkeeper.hold")
        with pytest.raises(Unavailable):
            connect(timeout=2).reserve("acme", 1, ttl=60)
        wait_until(lambda: not waiters(url))


def test_a_reserve_is_served_after_the_clients_clock_and_the_servers_have_parted(connect):
    ledger = connect(timeout=3)
    ledger.balance("acme")
    [session] = ledger._database.pool.idle
    session._server_clock_offset -= 3600  # as after the client's machine has slept
    assert ledger.reserve("acme", 1, ttl=60).state == "held"


def test_a_call_that_gave_up_on_a_lock_says_so(connect, url):
    with locked(url, "acme"), unavailable_after(1) as raised:
        connect(timeout=1).reserve("acme", 1, ttl=60)
    assert "lock" in str(raised.value)


def test_errors_that_are_no_outage_are_not_retried(connect, url, empty_url):
    with pytest.raises(SchemaError, match="holdkeeper migrate"):
        connect(empty_url).reserve("acme", 1, ttl=60)
    sql(url, "CREATE SEQUENCE attempts; ALTER TABLE holdkeeper.hold ADD CHECK (nextval('attempts') < 0)")
    with pytest.raises(HoldkeeperError) as raised:
        connect().reserve("acme", 1, ttl=60)
    assert type(raised.value) is HoldkeeperError
    assert sql(url, "SELECT last_value FROM attempts") == [(1,)]


def test_renewal_gets_past_a_first_host_that_is_silent(url, proxy):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        both = with_ports(url, silent.getsockname()[1], proxy.port)
        with Ledger(both, timeout=20) as ledger, ledger.hold("acme", 10, ttl=1) as hold:
            proxy.drop_connections()
            wait_for_renewals(url, hold.id, 2)
            hold.settle(1)


def configure(url, **settings):
    for name, value in settings.items():
        sql(url, f"ALTER SYSTEM SET {name} = '{value}'")
    sql(url, "SELECT pg_reload_conf()")
    wait_until(lambda: all(sql(url, f"SHOW {name}") == [(value,)] for name, value in settings.items()))


def test_what_is_acknowledged_survives_a_crash_though_the_server_commits_asynchronously(own_postgres):
    url = migrated(own_postgres.url)
    configure(url, synchronous_commit="off", wal_writer_delay="10s")

    def recover():
        crash(own_postgres)
        own_postgres.start()

    with Ledger(url) as ledger:
        ledger.set_budget("acme", cap=100)
        recover()
        hold = ledger.reserve("acme", 10, ttl=None)
        recover()
        assert totals(url) == (0, 10)
        # Another caller's settle is visible and not yet on disk. The replay answers for it.
        sql(url, f"SELECT holdkeeper.settle('{hold.id}', 7); SET LOCAL synchronous_commit = off")
        assert ledger.settle(hold.id, 7).replayed
        recover()
        assert totals(url) == (7, 0)


@pytest.mark.parametrize(("call", "messages"), [("adjust", "notice"), ("set_budget", "error")])
def test_a_commit_whose_wait_for_the_standby_is_cancelled_is_not_acknowledged(own_postgres, call, messages):
    url = migrated(own_postgres.url)
    configure(url, client_min_messages=messages)
    waiting = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep' AND pid <> %s"
    with Standby(own_postgres) as standby, Ledger(standby.two_host_url(), timeout=60) as ledger:
        ledger.set_budget("acme", cap=100)
        with frozen(standby):
            result = start(ledger.adjust, "acme", 7) if call == "adjust" else start(ledger.set_budget, "acme", cap=93)
            pid = 0
            for _ in range(3):  # The first attempt, then its replays.
                [(pid,)] = wait_until(lambda last=pid: sql(url, waiting, last))
                assert not result.done()
                sql(url, "SELECT pg_cancel_backend(%s)", pid)
        result.result()
        crash(own_postgres)
        standby.promote()
        assert ledger.balance("acme").available == 93
