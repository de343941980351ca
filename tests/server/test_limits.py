"""Requests that are too large, too slow or too many get a quick refusal, and delay nobody else."""

import json
import select
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import psutil
import psycopg
import pytest
from support import wait_until
from support.books import figures, wait_for_lock_waiters
from support.clients import locked
from support.servers import answer, raw_request, receive, reservation, send

pytestmark = pytest.mark.xdist_group("server")

HEALTH = b"GET /healthz HTTP/1.1\r\nHost: test\r\n"
CHUNKED = b"POST /v1/holds HTTP/1.1\r\nHost: test\r\nTransfer-Encoding: chunked\r\n\r\n"


def padded(body, size):
    return json.dumps(body).encode().ljust(size)


def megabytes(server):
    return psutil.Process(server.process.pid).memory_info().rss >> 20


def test_a_body_can_have_64_kib_and_no_more(api, tenant):
    for whole in (bytes, lambda body: iter([body[:40_000], body[40_000:]])):  # with a length, and in chunks
        answer(api.post("/v1/holds", content=whole(padded(reservation(tenant), 65_536))))
        answer(api.post("/v1/holds", content=whole(padded(reservation(tenant), 65_537))), 413, "body_too_large")


@pytest.mark.parametrize(
    ("start", "endless", "status"),
    [
        pytest.param(b"POST /v1/holds HTTP/1.1\r\nContent-Length: 999999999999\r\n\r\n", b"x", 413, id="body"),
        pytest.param(CHUNKED, b"400\r\n" + b"x" * 1024 + b"\r\n", 413, id="chunks"),
        pytest.param(b"GET /", b"x", 431, id="address"),
        pytest.param(HEALTH + b"Cookie: ", b"x", 431, id="header"),
        pytest.param(HEALTH, b"a:\r\n", 431, id="headers"),
        pytest.param(CHUNKED + b"0\r\nTrailer: ", b"x", 431, id="trailer"),
        pytest.param(b"", b"\r\n", 431, id="blank lines"),
        pytest.param(b"\x16\x03\x01", b"x", 400, id="TLS"),
        pytest.param("GET /é HTTP/1.1\r\n\r\n".encode(), b"x", 400, id="not ASCII"),
        pytest.param(b"CONNECT test:1 HTTP/1.1\r\n\r\n", b"x", 400, id="CONNECT"),
        pytest.param(CHUNKED + b"0\r\n", b"a:\r\n", 431, id="trailers"),
        pytest.param(HEALTH + b"Content-Length: " + b"0" * 5000 + b"70000\r\n\r\n", b"x", 413, id="long length"),
        pytest.param(CHUNKED, b"x", 400, id="broken chunk"),
        pytest.param(b"", HEALTH + b"\r\n", 200, id="pipelined"),
    ],
)
def test_an_endless_request_is_answered_and_takes_no_memory(site, start, endless, status):
    before, megabyte = megabytes(site.server), endless * ((1 << 20) // len(endless))
    with send(site.server.port, start + megabyte) as client:
        answer(receive(client), status)
        with suppress(ConnectionError):  # it takes the rest only for a few seconds
            for _ in range(50):
                client.sendall(megabyte)
        assert megabytes(site.server) < before + 25


def test_a_client_that_asks_first_is_told_whether_to_send_its_body(site, tenant):
    request = raw_request("POST", "/v1/holds", site.key(), padded(reservation(tenant), 1000), "Expect: 100-continue")
    with send(site.server.port, request[:-1000]) as client:
        assert client.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        client.sendall(request[-1000:])
        answer(receive(client))
        client.sendall(request[:-1000].replace(b"Length: 1000", b"Length: 70000"))
        answer(receive(client), 413, "body_too_large")
        assert client.recv(1) == b""


def test_slow_senders_get_a_408_and_an_idle_connection_stays(site, tenant):
    port, request = site.server.port, raw_request("POST", "/v1/holds", site.key(), padded(reservation(tenant), 9999))
    with ExitStack() as stack:
        idle, reused = (stack.enter_context(send(port, HEALTH + b"\r\n")) for _ in range(2))
        assert answer(receive(idle)) == answer(receive(reused))
        reused.sendall(HEALTH + b"a: ")
        silent, *dripping = (stack.enter_context(send(port, start)) for start in (b"", HEALTH + b"a: ", request[:500]))
        dripping.append(reused)
        while dripping:
            for client in select.select(dripping, [], [], 0.2)[0]:
                answer(receive(client), 408, "too_slow")
                dripping.remove(client)
            for client in dripping:
                client.sendall(b" ")
        answer(receive(silent), 408, "too_slow")
        idle.sendall(HEALTH + b"\r\n")
        answer(receive(idle))
    assert figures(site.ledger, tenant) == (0, 0, 100)


def test_an_offer_of_http_2_is_passed_over_and_its_body_is_read(site, tenant):
    offer = "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAEAAEAA"
    with send(site.server.port) as client:
        for _ in range(2):
            client.sendall(raw_request("POST", "/v1/holds", site.key(), reservation(tenant), *offer))
            assert answer(receive(client))["state"] == "held"


def test_a_key_counts_only_in_the_headers_of_its_own_request(site):
    with send(site.server.port, raw_request("GET", "/v1/defaults", site.key())) as client:
        answer(receive(client))
        client.sendall(CHUNKED + f"0\r\nAuthorization: Bearer {site.key()}\r\n\r\n".encode())
        answer(receive(client), 401, "unauthorized")


def test_a_flood_gets_503s_at_once_and_costs_still_pass(site, api, tenant, prefix):
    site.ledger.set_budget(prefix, cap=1)
    hold, key = site.ledger.reserve(prefix, 1, ttl=600), site.key()
    answer(api.get(f"/v1/budgets/{tenant}"))
    requests = [raw_request("POST", "/v1/holds", key, padded(reservation(tenant), 65_536)) for _ in range(80)]
    with ExitStack() as stack:
        with locked(site.url, tenant):
            clients = [stack.enter_context(send(site.server.port, request)) for request in requests]
            wait_until(lambda: len(select.select(clients, [], [], 0)[0]) >= 17)
            answer(api.post(f"/v1/holds/{hold.id}/settle", json={"actual": 1}))
            answer(api.get("/healthz"))
        statuses = [receive(client).status_code for client in clients]
    assert set(statuses) == {200, 503}
    wait_until(lambda: figures(site.ledger, tenant)[1] == statuses.count(200))


def test_stuck_reports_keep_no_hold_waiting_and_their_queue_is_bounded(site, api, tenant):
    report = raw_request("GET", f"/v1/grants?tenant={tenant}", site.key())
    answer(api.get(f"/v1/budgets/{tenant}"))
    with ExitStack() as stack:
        with psycopg.connect(site.url) as transaction:
            transaction.execute("ALTER VIEW holdkeeper.grants SET (security_barrier = false)")  # for its lock
            clients = [stack.enter_context(send(site.server.port, report)) for _ in range(105)]
            wait_for_lock_waiters(site.url, 2)
            wait_until(lambda: len(select.select(clients, [], [], 0)[0]) >= 5)
            hold = answer(api.post("/v1/holds", json=reservation(tenant)))
            answer(api.get(f"/v1/holds/{hold['id']}"))
            transaction.rollback()
        assert {receive(client).status_code for client in clients} == {200, 503}


def test_replies_that_nobody_reads_take_bounded_memory(site, api, tenant):
    for _ in range(200):
        site.ledger.adjust(tenant, "0.01", note="\x01" * 16_000)  # 19 MB in all, as JSON
    path = f"/v1/statement?tenant={tenant}"
    with ExitStack() as stack:
        statuses = [
            stack.enter_context(send(site.server.port, raw_request("GET", path, site.key()))).recv(12)[-3:]
            for _ in range(8)
        ]
        assert (statuses[0], statuses[-1]) == (b"200", b"503")
        answer(api.post("/v1/holds", json=reservation(tenant)))
    wait_until(lambda: api.head(path).status_code == 200)


def test_wrong_keys_cost_a_few_reads_a_second_however_many_they_are(site):
    def try_key(number):
        with send(site.server.port, raw_request("GET", "/v1/holds", f"hk_{number % 300:064x}")) as client:
            return receive(client)

    def key_reads():
        query = "SELECT query_start FROM pg_stat_activity WHERE datname = current_database() AND query ~ 'api_[k]ey'"
        return watcher.execute(query).fetchall()

    with psycopg.connect(site.url, autocommit=True) as watcher, ThreadPoolExecutor(100) as pool:
        started, seen = time.monotonic(), set(key_reads())
        before, tries = len(seen), [pool.submit(try_key, number) for number in range(900)]
        wait_until(lambda: seen.update(key_reads()) or all(tried.done() for tried in tries), interval=0.005)
        assert len(seen) - before <= 2 + 5 * (time.monotonic() - started)
    assert {(tried.result().status_code, tried.result().headers["www-authenticate"]) for tried in tries} == {
        (401, "Bearer")
    }
