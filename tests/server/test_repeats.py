"""Clients that hang up, get a 503 or repeat: no money moves twice, no cost is lost, and no reference is used up."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from support import Proxy, sql, wait_until
from support.books import figures, wait_for_lock_waiters
from support.clients import locked, start
from support.daemons import backends
from support.servers import Server, answer, raw_request, receive, reservation, send
from support.sweeping import add_trigger, drop_trigger, open_transaction

from holdkeeper.testing import lapse

pytestmark = pytest.mark.xdist_group("server")


@pytest.fixture(scope="module")
def proxy(site):
    with Proxy(site.url) as proxy:
        yield proxy


@pytest.fixture(scope="module")
def second(site, proxy):
    """Another server on the same database, which it reaches through the proxy."""
    with Server(proxy.url) as server:
        yield server


@contextmanager
def halted_reserves(url):
    """Meanwhile a reserve stops just before it stores its hold. It yields the function that waits for one to."""
    wait = "WHILE NOT pg_try_advisory_xact_lock_shared(1) LOOP PERFORM pg_sleep(0.02); END LOOP"
    add_trigger(url, "true", wait, on="BEFORE INSERT ON {holds}")
    try:
        with open_transaction(url, "SELECT pg_advisory_xact_lock(1)"):
            yield lambda: wait_until(lambda: backends(url, "wait_event = 'PgSleep'"))
    finally:
        drop_trigger(url)


@contextmanager
def failing_adjustments(url, tenant):
    add_trigger(url, f"NEW.tenant_id = '{tenant}'", "RAISE 'injected'", on="BEFORE INSERT ON holdkeeper.receipt")
    try:
        yield
    finally:
        drop_trigger(url)


def holds(url, tenant):
    query = "SELECT state, reference LIKE 'cancelled:%%' FROM holdkeeper.holds WHERE tenant = %s ORDER BY held_at"
    return sql(url, query, tenant)


def hang_ups(server):
    return sum(entry["count"] for entry in server.events("requests") if entry["code"] == "hung_up")


def test_a_reserve_whose_client_left_while_it_waited_holds_nothing(site, api, tenant):
    body, before = reservation(tenant, 10), hang_ups(site.server)
    with locked(site.url, tenant):
        with send(site.server.port, raw_request("POST", "/v1/holds", site.key(), body)):
            wait_for_lock_waiters(site.url)
        wait_until(lambda: hang_ups(site.server) > before)
    assert not answer(api.post("/v1/holds", json=body))["replayed"]
    assert figures(site.ledger, tenant) == (0, 10, 90)


@pytest.mark.parametrize("repeat", ["at once", "after the ttl"])
def test_a_reserve_that_applied_but_whose_client_left(site, api, second, proxy, tenant, repeat):
    body, before = reservation(tenant, 10), hang_ups(second)
    answer(second.client(site.key()).post("/v1/holds", json=reservation(tenant, 0)))
    with (
        halted_reserves(site.url) as wait_for_one,
        send(second.port, raw_request("POST", "/v1/holds", site.key(), body)),
    ):
        wait_for_one()
        proxy.silence()  # so the server can neither learn of the hold nor withdraw it
    try:
        first = wait_until(lambda: site.ledger.find(tenant, body["reference"]))
        if repeat == "at once":
            assert answer(api.post("/v1/holds", json=body))["id"] == str(first.id)
        else:
            lapse(site.ledger, first.id)
            assert first.id in site.ledger.run_tick().expired_hold_ids
    finally:
        proxy.heal()
    wait_until(lambda: hang_ups(second) > before)
    again = answer(second.client(site.key()).post("/v1/holds", json=body))
    assert (again["state"], again["id"] == str(first.id)) == ("held", repeat == "at once")
    assert figures(site.ledger, tenant) == (0, 10, 90)


def test_clients_that_leave_and_repeat_on_either_server_end_with_one_hold_each(site, second, tenant):
    servers, key = [site.server, second], site.key("spend", tenant)
    clients = [server.client(key) for server in servers]

    def leave_and_repeat(number):
        body = reservation(tenant)
        send(servers[number % 2].port, raw_request("POST", "/v1/holds", key, body)).close()
        hold = answer(clients[number // 2 % 2].post("/v1/holds", json=body))
        return answer(clients[0].post(f"/v1/holds/{hold['id']}/settle", json={"actual": 1}))["state"]

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(leave_and_repeat, range(40))) == {"reconciled"}
    assert figures(site.ledger, tenant) == (40, 0, 60)


def test_a_reserve_that_applied_but_got_a_503_is_withdrawn_under_its_keys_name(site, second, proxy, tenant):
    body, api = reservation(tenant, 10), second.client(site.key())
    answer(api.get(f"/v1/budgets/{tenant}"))
    with halted_reserves(site.url) as wait_for_one:
        reserving = start(api.post, "/v1/holds", json=body)
        wait_for_one()
        proxy.silence()
    try:
        reply = reserving.result()
        answer(reply, 503, "unavailable")
        assert reply.headers["retry-after"] == "1"
        assert holds(site.url, tenant) == [("held", False)]

        # By now it cannot tell whether a key has been revoked, so it admits nobody.
        answer(api.get("/healthz"), 503, "unavailable")
        assert str(proxy.port) not in answer(api.get(f"/v1/budgets/{tenant}"), 503, "unavailable")["detail"]
        assert second.wait_for("keys_unreadable")["error"]
    finally:
        proxy.heal()
    wait_until(lambda: holds(site.url, tenant) == [("refunded", True)])
    query = "SELECT DISTINCT left(actor, 11) FROM holdkeeper.audit_pending WHERE tenant_id = %s AND hold_id IS NOT NULL"
    assert sql(site.url, query, tenant) == [("key:manage-",)]
    wait_until(lambda: api.get("/healthz").status_code == 200)
    assert wait_until(lambda: api.post("/v1/holds", json=body).json().get("state")) == "held"
    assert figures(site.ledger, tenant) == (0, 10, 90)


def test_costs_whose_clients_left_at_once_are_recorded_once(site, api, tenant):
    # The server has seen neither the key nor the holds, so it must first read both.
    key, ids = site.key("spend", tenant), [site.ledger.reserve(tenant, 5, ttl=600).id for _ in range(2)]
    requests = [
        (f"/v1/holds/{ids[0]}/settle", {"actual": 1}),
        (f"/v1/holds/{ids[1]}/progress", {"total": 2}),
        ("/v1/adjustments", {"tenant": tenant, "amount": 4, "reference": "call"}),
    ]
    with locked(site.url, tenant):
        for path, body in requests:
            send(site.server.port, raw_request("POST", path, key, body)).close()
        wait_for_lock_waiters(site.url)
    wait_until(lambda: figures(site.ledger, tenant) == (7, 3, 90))
    for path, body in requests:
        answer(api.post(path, json=body))
    assert figures(site.ledger, tenant) == (7, 3, 90)


def test_sigterm_answers_what_is_in_flight_and_sends_or_logs_what_is_kept(site, prefix):
    key, ledger = site.key(), site.ledger
    brief, stuck = f"{prefix}brief", f"{prefix}stuck"
    for tenant in (brief, stuck):
        ledger.set_budget(tenant, cap=100)
    left, in_flight = (ledger.reserve(brief, 5, ttl=600).id for _ in range(2))
    adjustment = {"tenant": stuck, "amount": 4, "reference": "call", "note": "private", "metadata": {"private": 1}}

    # Nor does a client keep the server from ending by not reading its reply, which is more than sockets can buffer.
    for _ in range(100):
        ledger.adjust(stuck, "0.01", note="\x01" * 16_000)
    statement = raw_request("GET", f"/v1/statement?tenant={stuck}", key)

    with (
        Server(site.url, seconds={"connection._READING": 1}) as server,
        send(server.port, statement) as unread,
        failing_adjustments(site.url, stuck),
    ):
        unread.recv(1)
        answer(server.client(key).post("/v1/adjustments", json=adjustment), 424)
        with locked(site.url, brief):
            send(server.port, raw_request("POST", f"/v1/holds/{left}/settle", key, {"actual": 1})).close()
            waiting = send(server.port, raw_request("POST", f"/v1/holds/{in_flight}/settle", key, {"actual": 2}))
            answer(server.client().get("/healthz"))  # so it has read that request too
            server.process.terminate()
            wait_until(lambda: is_refused(server.port))
        with waiting:
            assert answer(receive(waiting))["charged"] == "2"
        assert server.process.wait(60) == 1
        given_up = wait_until(lambda: [entry["event"] for entry in server.events() if "given up" in entry["event"]])

    assert figures(ledger, brief) == (3, 0, 97)
    assert "private" not in "".join(server.lines)
    [call] = [line.partition("To repeat it: ")[2] for line in given_up]
    eval(call, {"ledger": ledger})
    assert answer(site.client().post("/v1/adjustments", json=adjustment))["replayed"]
    assert figures(ledger, stuck) == (5, 0, 95)


def is_refused(port):
    try:
        send(port).close()
    except ConnectionError:
        return True
    return False
