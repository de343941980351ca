"""Real daemons deliver to a real receiver."""

import json
import signal
from collections import Counter

import psycopg
import pytest
from support import Daemon, Proxy, Standby, frozen, holdkeeper, migrated, sql, wait_until
from support.daemons import backends, get, status
from support.holds import in_state, seed
from support.receiver import Receiver, add_events

from holdkeeper import Ledger


def count(url, condition):
    return sql(url, f"SELECT count(*) FROM holdkeeper.events WHERE {condition}")[0][0]


def wait_until_delivered(url, events, timeout=60):
    wait_until(lambda: count(url, "delivery = 'delivered'") == events, timeout, f"{events} deliveries")


def test_an_event_outlasts_a_receiver_that_is_down_failing_redirecting_and_slow(url, advance):
    [event] = add_events(url)
    with Receiver(is_down=True) as receiver, Daemon(url, env=receiver.env) as daemon:
        assert "Connection refused" in daemon.wait_for("event_delivery_failed")["error"]
        receiver.listen()
        for attempt, answer in enumerate([500, 307], 2):
            receiver.answer = lambda request, answer=answer: answer
            advance(minutes=1)
            failure = daemon.wait_for("event_delivery_failed", attempt)
            assert (failure["event_ids"], str(answer) in failure["error"]) == ([event], True)
        wait_until(lambda: "redirects are not followed" in " ".join(status(url)["problems"]))
        wait_until(lambda: daemon.metrics()["holdkeeper_webhook_undelivered_seconds"] == 120)
        shown = [*daemon.lines, get(daemon.address, "/metrics")[1], json.dumps(status(url))]
        shown += [holdkeeper(url, "events", "--json").stdout, str(sql(url, "TABLE holdkeeper.daemon"))]

        receiver.answer = receiver.hang
        advance(minutes=1)
        receiver.wait_for(3)
        lapsed = seed(url)
        wait_until(lambda: in_state(url, "expired") == lapsed)
        receiver.released.set()
        daemon.wait_for("events_delivered")
        wait_until(lambda: daemon.metrics()["holdkeeper_webhook_undelivered_seconds"] == 0)
        samples = daemon.metrics()
        assert status(url)["healthy"]
    assert [samples[f"holdkeeper_webhook_attempts_total{{outcome={each}}}"] for each in ("delivered", "failed")] == [
        1,
        3,
    ]
    assert receiver.ids() == [event] * 3
    assert len({request.body for request in receiver.requests}) == 1
    assert all(receiver.verified(request)["data"]["tenant"] == "acme" for request in receiver.requests)
    for secret in (receiver.token, receiver.secret, f"127.0.0.1:{receiver.server_port}"):
        assert secret not in "".join(shown)


def test_slow_and_failing_events_delay_no_other(url, advance, receiver):
    answers = {"slow": receiver.hang, "failing": lambda request: 500, "good": lambda request: 200}
    receiver.answer = lambda request: answers[request.message["data"]["tenant"]](request)
    add_events(url, "slow", 30)
    add_events(url, "failing", 30)
    add_events(url, "good")
    with Daemon(url, env=receiver.env):
        wait_until_delivered(url, 1)
        assert count(url, "tenant = 'slow' AND attempts = 1 AND last_error IS NULL") == 30


@pytest.mark.parametrize(("code", "requests"), [(429, 1), (503, 2)])
def test_retry_after_delays_its_event_and_with_429_the_others_too(url, advance, receiver, code, requests):
    receiver.answer = lambda request: [f"HTTP/1.1 {code} X\r\nRetry-After: 600\r\n\r\n".encode()]
    add_events(url)
    with Daemon(url, env=receiver.env) as daemon:
        daemon.wait_for("event_delivery_failed")
        add_events(url)
        now = advance(minutes=9)
        wait_until(lambda: sql(url, "SELECT seen_at FROM holdkeeper.webhook") == [(now,)], what="another claim")
        assert sql(url, "SELECT sum(attempts), max(attempts) FROM holdkeeper.event") == [(requests, 1)]


def test_a_receiver_that_hangs_gets_at_most_100_requests_and_does_not_delay_shutdown(url, advance, receiver):
    receiver.answer = receiver.hang
    add_events(url, count=120)
    with Daemon(url, env=receiver.env) as daemon:
        receiver.wait_for(100)
        daemon.stop()
    assert len(receiver.requests) == count(url, "last_error LIKE 'The daemon stopped%'") == 100
    receiver.released.set()
    with Daemon(url, env=receiver.env):  # the clock stands still, so only its start makes them due
        wait_until_delivered(url, 120)


def test_a_request_that_ends_during_shutdown_is_not_sent_again(url, receiver):
    receiver.answer = receiver.hang
    add_events(url)
    with Daemon(url, env=receiver.env) as daemon:
        receiver.wait_for(1)
        daemon.wait_for("expiry_tick_complete")
        daemon.process.send_signal(signal.SIGTERM)
        wait_until(lambda: not sql(url, "SELECT FROM holdkeeper.daemon"), what="the daemon to sign off")
        receiver.released.set()
        assert daemon.process.wait(30) == 0
    assert count(url, "delivery = 'delivered'") == 1


def test_several_daemons_drain_a_burst_and_send_no_event_twice(url, receiver):
    with Daemon(url, env=receiver.env) as one, Daemon(url, env=receiver.env) as another:
        for daemon in (one, another):
            daemon.wait_for("expiry_tick_complete")
        events = add_events(url, count=2000)
        wait_until_delivered(url, 2000, 150)
        assert one.events("events_delivered")
        assert another.events("events_delivered")
    assert Counter(receiver.ids()) == Counter(events)


def test_a_daemon_that_is_killed_in_mid_delivery_loses_nothing(url, receiver):
    receiver.answer = receiver.hang
    events = add_events(url, count=3)
    with Daemon(url, env=receiver.env):
        receiver.wait_for(3)
    receiver.released.set()
    sql(url, "UPDATE holdkeeper.event SET claimed_until = claimed_until - interval '22 s'")  # of 25, to save the wait
    with Daemon(url, env=receiver.env):
        wait_until_delivered(url, 3)
    assert Counter(receiver.ids()) == Counter(events * 2)
    assert all(map(receiver.verified, receiver.requests))


def test_a_delivery_during_an_outage_is_recorded_afterwards(url, receiver):
    receiver.answer = receiver.hang
    events = add_events(url)
    with Proxy(url) as proxy, Daemon(proxy.url, env=receiver.env) as daemon:
        receiver.wait_for(1)
        proxy.refuse()
        proxy.drop_connections()
        daemon.wait_for("webhook_loop_failed")
        receiver.released.set()
        proxy.heal()
        wait_until_delivered(url, 1)
    assert receiver.ids() == events


def test_an_event_is_not_sent_until_the_standby_has_it(own_postgres, receiver):
    url = migrated(own_postgres.url)
    sql(url, "ALTER ROLE CURRENT_USER SET synchronous_commit = off")
    with Standby(own_postgres) as standby, Daemon(url, env=receiver.env):
        [first] = add_events(url)
        wait_until_delivered(url, 1)
        with frozen(standby):
            [second] = add_events(url)
            claims = "wait_event = 'SyncRep' AND query LIKE '%claim_events%'"
            wait_until(lambda: backends(url, claims), what="a claim to wait for the standby")
            assert receiver.ids() == [first]
        assert receiver.wait_for(2).id == second


def test_an_event_is_not_sent_before_its_transaction_commits_and_then_not_missed(url, receiver):
    with Daemon(url, env=receiver.env), psycopg.connect(url) as connection:
        connection.execute(
            "INSERT INTO holdkeeper.event (at, type, tenant_id, data) VALUES (now(), 'credit.low', 'early', '{}')"
        )
        later = add_events(url)
        wait_until_delivered(url, 1)
        assert receiver.ids() == later
        connection.commit()
        wait_until_delivered(url, 2)


def test_an_event_that_is_given_up_is_logged(url, advance, receiver):
    receiver.answer = lambda request: 500
    [event] = add_events(url, age="30 minutes")
    with Daemon(url, env=receiver.env) as daemon:
        daemon.wait_for("event_delivery_failed")
        advance(hours=71, minutes=45)
        assert daemon.wait_for("event_given_up")["event_id"] == event
    assert len(receiver.requests) == count(url, "delivery = 'failed'") == 1


def test_a_policy_neither_inherits_the_url_nor_shows_it_in_its_errors(url, receiver, tmp_path):
    (tmp_path / "telling.py").write_text(
        f"import os\ndef decide(hold):\n"
        f"    raise ValueError({receiver.url!r}, [name for name in os.environ if 'WEBHOOK' in name])"
    )
    with Ledger(url) as ledger:
        ledger.set_budget("acme", cap=1)
        ledger.reserve("acme", 1, ttl=None, reference="job:1")
    with Daemon(url, "--policy", "job:=telling:decide", "--older-than", 0, env=receiver.env, cwd=tmp_path) as daemon:
        assert "('***', [])" in daemon.wait_for("policy_hold_failed")["error"]
        [(stored,)] = wait_until(lambda: sql(url, "SELECT last_error FROM holdkeeper.policy WHERE failures > 0"))
    assert receiver.token not in stored + "".join(daemon.lines)


def test_on_a_gateways_database_the_url_is_unused(gateway_url, receiver):
    with Daemon(gateway_url, env=receiver.env) as daemon:
        daemon.wait_for("webhook_unused")
        daemon.wait_for("expiry_tick_complete")
        daemon.stop()
    assert not daemon.events("idle_budgets_failed") + daemon.events("webhook_loop_failed")
