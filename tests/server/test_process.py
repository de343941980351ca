"""Starting and stopping, keys that come and go, logs, metrics, and the manual's page."""

import os
import re
import resource
import select
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress

import httpx
import pytest
from support import Proxy, environment, holdkeeper, require_program, wait_until
from support.books import figures
from support.commands import BIN
from support.pages import ROOT, code_blocks
from support.roles import Site
from support.servers import Server, answer, make_key, receive, reservation, send

from holdkeeper.local.folder import free_port
from holdkeeper.server.app import ROUTES
from holdkeeper.server.problems import CODES

pytestmark = pytest.mark.xdist_group("server")

PAGE = "docs/http-api.md"


def test_a_first_run_with_the_applications_role(postgres):
    with Site(postgres).grant() as roles, Server(roles.app) as server:
        assert "holdkeeper key create" in server.wait_for("no_keys")["advice"]
        answer(server.client().get("/healthz"))
        key = make_key(roles.owner, name="billing")
        api = server.client(key)
        answer(api.patch("/v1/budgets/private-name", json={"cap": 3, "warn_at": [1]}))
        for status in (200, 200, 402):
            answer(api.post("/v1/holds", json=reservation("private-name", "1.5", metadata={"private": 1})), status)
        for route in ROUTES:  # the role has the rights for every list
            if route.method == "GET" and "{" not in route.path:
                query = {"tenant": "private-name"} if route.operation in ("list_grants", "statement") else {}
                query |= (
                    {"first": "2026-01-01", "last": "2026-01-02"} if route.operation in ("spend", "credits") else {}
                )
                answer(api.get(route.path, params=query))
        answer(api.post("/v1/holds", json={"private": 1}), 422)
        answer(api.request("PURGE", f"/private/{key}?private"), 404)
        answer(server.client("private").get("/v1/holds"), 401)

        wait_until(lambda: "holdkeeper_http_requests_total{operation=list_holds,status=401}" in server.metrics())
        metrics = server.metrics()
        assert metrics["holdkeeper_http_requests_total{operation=reserve,status=200}"] == 2
        assert metrics["holdkeeper_http_requests_total{operation=none,status=404}"] == 1
        assert metrics["holdkeeper_http_request_duration_seconds_bucket{le=+Inf,operation=reserve}"] == 4
        assert "private" not in str(metrics)

        holdkeeper(roles.owner, "key", "revoke", "billing")
        wait_until(lambda: api.get("/v1/budgets").status_code == 401)
        server.stop(signal.SIGINT)

    [refusal] = [entry for entry in server.events("requests") if entry["status"] == 402]
    assert refusal.items() > {"operation": "reserve", "code": "over_budget", "key": "billing", "count": 1}.items()
    assert server.events()[-1].items() > {"event": "process_shutdown", "signal": "SIGINT"}.items()
    assert not re.search(f"private|{key[3:]}", "".join(server.lines))


def test_it_serves_through_a_stuck_log_a_late_database_and_too_many_connections(site, tenant):
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with suppress(BlockingIOError):
        while True:
            os.write(writer, b"\n" * 4096)
    os.set_blocking(writer, True)
    port = free_port()
    with ExitStack() as stack, Proxy(site.url) as proxy:
        stack.callback(os.close, reader)
        stack.callback(os.close, writer)
        proxy.refuse()
        process = subprocess.Popen(
            [BIN / "holdkeeper", "serve", "--port", str(port)],
            env=environment(proxy.url),
            stdout=writer,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (120, 120)),
        )
        stack.callback(process.kill)
        headers = {"Authorization": f"Bearer {site.key()}"}
        api = httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, trust_env=False, timeout=60)
        stack.enter_context(api)

        def health():
            with suppress(httpx.ConnectError):
                return api.get("/healthz").status_code

        assert wait_until(health, 60) == 503
        proxy.heal()
        wait_until(lambda: health() == 200)

        clients = [stack.enter_context(send(port)) for _ in range(70)]
        answer(receive(clients[-1]), 503, "unavailable")
        assert not select.select(clients[:1], [], [], 0)[0] or receive(clients[0]).status_code == 408
        answer(api.post("/v1/holds", json=reservation(tenant)))
        process.terminate()
        assert process.wait(60) == 0


def test_a_database_that_is_not_migrated_is_one_sentence(empty_url):
    assert holdkeeper(empty_url, "serve", "--port", 0, expect=1).stderr.endswith("run `holdkeeper migrate`.\n")


def test_a_port_that_is_taken_is_one_sentence(site):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        [sentence] = holdkeeper(site.url, "serve", "--port", port, expect=1).stderr.splitlines()
    assert f"port {port} (address already in use); choose another" in sentence


def test_a_missing_extra_is_one_sentence():
    program = "import sys; sys.modules['uvicorn'] = None; from holdkeeper.cli import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", program, "serve"], env=environment(None), capture_output=True, text=True
    )
    [sentence] = done.stderr.splitlines()
    assert sentence.startswith("The HTTP API needs uvicorn; install holdkeeper with its extra `server`")


def test_the_pages_examples_run(site):
    require_program("curl")
    [example] = [code for language, code in code_blocks(PAGE) if language == "sh"]
    env = environment(site.url, {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "no_proxy": "*"})
    example = example.replace("http://127.0.0.1:8300", site.server.origin)
    subprocess.run(["bash", "-eo", "pipefail", "-c", example], env=env, check=True)
    assert list(map(str, figures(site.ledger, "acct:7"))) == ["0.31", "0", "49.69"]


def test_the_page_lists_every_code():
    errors = (ROOT / PAGE).read_text().partition("\n## Errors\n")[2]
    rows = re.findall(r"(?m)^\| ([\d, ]+) \| (.*?) \|", errors)
    listed = {code: statuses for statuses, codes in rows for code in re.findall(r"`(\w+)`", codes)}
    assert listed.keys() == CODES.keys()
    assert all(str(CODES[code][0]) in statuses for code, statuses in listed.items())
