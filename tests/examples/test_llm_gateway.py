"""What the gateway adds to `metered_client`: keys, and what it passes on."""

import runpy
import socket
import subprocess
import sys
from decimal import Decimal
from types import SimpleNamespace
from uuid import uuid4

import httpx
import pytest
from support import holdkeeper, wait_until
from support.examples import example_environment, running
from support.pages import ROOT, code_blocks
from support.provider import Provider, Reply
from support.sdks import REQUESTS

from holdkeeper.local.folder import HOST, free_port

pytestmark = pytest.mark.xdist_group("llm_gateway")

FOLDER = ROOT / "examples/llm_gateway"
# The list prices of a token of gpt-4o.
INPUT, OUTPUT = Decimal("0.0000025"), Decimal("0.00001")


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


@pytest.fixture(scope="module")
def url(postgres, fresh_template):
    """One database for the module, since a gateway is slow to start. Each test has budgets of its own."""
    shared = postgres.create_database(fresh_template)
    yield shared
    postgres.drop_database(shared)


@pytest.fixture(scope="module")
def gateway(url, tmp_path_factory):
    port, log = free_port(), tmp_path_factory.mktemp("gateway") / "log"
    command = [sys.executable, "-m", "uvicorn", "gateway:app", "--host", HOST, "--port", str(port)]
    with Provider() as provider, log.open("w") as out:
        env = example_environment(url, {"PROVIDER_URL": provider.openai_url, "PROVIDER_KEY": "own-key"})
        with running(command, FOLDER, env, stdout=out, stderr=out) as process:
            wait_until(lambda: process.poll() is not None or is_listening(port), timeout=90)
            yield SimpleNamespace(url=f"http://{HOST}:{port}/v1", provider=provider, log=log)
    assert "Traceback" not in log.read_text(), log.read_text()


class Customer:
    """An organisation with one key."""

    def __init__(self, ledger, http):
        self.ledger, self.http = ledger, http
        self.organisation, self.key = f"org:{uuid4()}", f"hk-{uuid4()}"
        self.tenant = runpy.run_path(FOLDER / "keys.py")["tenant_of"](self.key)
        ledger.set_budget(self.organisation, cap=100)
        ledger.set_budget(self.tenant, cap=10, also=[self.organisation])
        http.headers["authorization"] = f"Bearer {self.key}"

    def ask(self, **fields):
        return self.http.post("/chat/completions", json=REQUESTS["chat"] | fields)

    def paid(self):
        wait_until(lambda: self.ledger.balance(self.tenant).held == 0)
        return self.ledger.balance(self.organisation).spent


@pytest.fixture
def customer(ledger, gateway):
    with httpx.Client(base_url=gateway.url, trust_env=False, timeout=60) as http:
        yield Customer(ledger, http)
    gateway.provider.reset()


def test_calls_go_out_under_the_gateways_key_and_are_charged_to_the_callers(customer, gateway):
    assert customer.ask().json()["choices"][0]["message"]["content"] == "Hello, world."
    assert customer.ask(stream=True).text.endswith("data: [DONE]\n\n")
    assert customer.http.post("/embeddings", json=REQUESTS["embeddings"]).json()["data"]
    assert {request.headers["authorization"] for request in gateway.provider.requests} == {"Bearer own-key"}
    assert customer.paid() == 2 * (10 * INPUT + 5 * OUTPUT) + Decimal("0.0000002")


def test_a_refusal_is_passed_on(customer, gateway, ledger):
    ledger.set_budget(customer.organisation, cap="0.01")
    refused = customer.ask(stream=True)
    assert (refused.status_code, refused.headers["x-should-retry"]) == (402, "false")
    assert (refused.json()["error"]["tenant"], gateway.provider.requests) == (customer.organisation, [])


def test_a_key_is_never_kept_in_the_clear_and_only_a_live_one_works(customer, gateway, ledger, url):
    customer.ask()
    ledger.delete_budget(customer.tenant)
    for wrong in (customer.key, customer.key + "x", customer.tenant, customer.organisation):
        customer.http.headers["authorization"] = f"Bearer {wrong}"
        assert customer.ask().status_code == 401

    kept = holdkeeper(url, "audit", "export").stdout + gateway.log.read_text()
    assert customer.tenant in kept
    assert customer.key not in kept
    assert len(gateway.provider.requests) == 1


def test_only_the_providers_errors_that_concern_the_caller_are_passed_on(customer, gateway):
    for theirs, ours in {400: 400, 429: 429, 401: 502, 402: 502, 500: 502}.items():
        gateway.provider.script(Reply(status=theirs))
        failed = customer.ask()
        assert (failed.status_code, "mock provider" in failed.text) == (ours, ours == theirs)
    assert customer.paid() == 0


def test_an_answer_that_the_provider_drops_ends_in_an_error(customer, gateway):
    gateway.provider.default = Reply(drop_at=1)
    assert "stream_interrupted" in customer.ask(stream=True).text.split("Hello")[1]
    assert customer.ask().status_code == 502


def test_a_client_that_leaves_a_stream_pays_for_what_flowed(customer, gateway):
    gateway.provider.script(Reply(["four", "more"], wait_at=1))
    with customer.http.stream("POST", "/chat/completions", json=REQUESTS["chat"] | {"stream": True}) as stream:
        assert any("four" in line for line in stream.iter_lines())
    assert customer.paid() == 12 * INPUT + OUTPUT


def test_the_readme_runs(url, ledger, tmp_path):
    ports = {"8000": free_port(), "8001": free_port()}
    script = ""
    for language, code in code_blocks("examples/llm_gateway/README.md"):
        if language == "python":
            script += f"read servers_are_up\npython - <<'END'\n{code}END\n"
        elif language == "sh":
            script += code
    for usual, free in ports.items():
        script = script.replace(f" {usual} ", f" {free} ").replace(f":{usual}/", f":{free}/")

    command, transcript = ["bash", "-ec", script + "kill %1 %2; wait"], tmp_path / "transcript"
    with (
        transcript.open("w") as out,
        running(command, FOLDER, example_environment(url), stdin=subprocess.PIPE, stdout=out) as shell,
    ):
        wait_until(lambda: all(map(is_listening, ports.values())), timeout=90)
        shell.communicate("\n", timeout=60)

    output = transcript.read_text()
    assert shell.returncode == 0
    assert "Money well spent" in output
    assert "16.38" in output
    assert ledger.balance("acme").spent == 3 * INPUT + 3 * OUTPUT
