"""OpenAI's own client, the gateway and the mock provider, each in its own process, all on loopback."""

import json
import runpy
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from decimal import Decimal
from http.client import HTTPConnection
from itertools import islice
from types import SimpleNamespace
from uuid import uuid4

import httpx
import openai
import pytest
from support import Proxy, holdkeeper, sql, wait_until
from support.examples import example_environment, running
from support.pages import ROOT, code_blocks

from holdkeeper.local.folder import HOST, free_port

FOLDER = ROOT / "examples/llm_gateway"
tenant_of = runpy.run_path(FOLDER / "keys.py")["tenant_of"]
http = httpx.Client(trust_env=False, timeout=60)

# The list prices of a token of gpt-4o.
INPUT, CACHED, OUTPUT = Decimal("0.0000025"), Decimal("0.00000125"), Decimal("0.00001")


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


@contextmanager
def serving(module, env, **options):
    port = free_port()
    command = [sys.executable, "-m", "uvicorn", f"{module}:app", "--host", HOST, "--port", str(port)]
    with running(command, FOLDER, env, **options) as process:
        wait_until(lambda: process.poll() is not None or is_listening(port), timeout=90)
        assert process.poll() is None
        yield SimpleNamespace(process=process, url=f"http://{HOST}:{port}")


def gateway_on(url, provider, **options):
    settings = {"PROVIDER_URL": f"{provider.url}/v1", "PROVIDER_KEY": "mock", "LEASE_SECONDS": "2"}
    return serving("gateway", example_environment(url, settings), **options)


@pytest.fixture(scope="module")
def url(postgres, fresh_template):
    """One database for the module, since a gateway is slow to start. Each test has budgets of its own."""
    shared = postgres.create_database(fresh_template)
    yield shared
    holdkeeper(shared, "check")
    postgres.drop_database(shared)


@pytest.fixture(scope="module")
def provider():
    with serving("mock_provider", example_environment(None), stdout=subprocess.DEVNULL) as mock:
        yield mock


@pytest.fixture(scope="module")
def gateway(url, provider, tmp_path_factory):
    log = tmp_path_factory.mktemp("gateway") / "log"
    with Proxy(url) as link, log.open("w") as out, gateway_on(link.url, provider, stdout=out, stderr=out) as served:
        served.link, served.log = link, log
        yield served
    assert "Traceback" not in log.read_text(), log.read_text()


class Customer:
    """An organisation with one key. Its calls are marked, to find them at the provider."""

    def __init__(self, url, ledger, provider, gateway):
        self.url, self.ledger, self.provider = url, ledger, provider
        self.organisation, self.key = f"org:{uuid4()}", f"hk-{uuid4()}"
        self.tenant = tenant_of(self.key)
        ledger.set_budget(self.organisation, cap=100)
        ledger.set_budget(self.tenant, cap=10, also=[self.organisation])
        self.requests = []
        transport = openai.DefaultHttpxClient(trust_env=False, event_hooks={"request": [self.requests.append]})
        self.client = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=self.key, http_client=transport)

    def messages(self, prompt):
        return [{"role": "system", "content": self.organisation}, {"role": "user", "content": prompt}]

    def ask(self, prompt, **fields):
        return self.client.chat.completions.create(**{"model": "gpt-4o", "messages": self.messages(prompt)} | fields)

    def provider_calls(self):
        calls = http.get(f"{self.provider.url}/calls").json()
        return [call for call in calls if self.organisation in json.dumps(call)]

    def waiting(self):
        return sum(call["waiting"] for call in self.provider_calls())

    def resume(self, count=1):
        wait_until(lambda: self.waiting() == count)
        http.post(f"{self.provider.url}/resume")

    def holds(self):
        query = "SELECT id FROM cost_ledger_hold WHERE tenant_id = %s ORDER BY created_at"
        return [self.ledger.get(hold_id) for (hold_id,) in sql(self.url, query, self.tenant)]

    def paid(self):
        """What both budgets have spent, once nothing is held."""
        wait_until(lambda: self.ledger.balance(self.tenant).held == 0)
        key, organisation = self.ledger.balance(self.tenant), self.ledger.balance(self.organisation)
        assert (organisation.spent, organisation.held) == (key.spent, 0)
        return key.spent

    def flowed(self, prompt, output_tokens):
        size = len(json.dumps({"messages": self.messages(prompt)}, separators=(",", ":")))
        return size // 4 * INPUT + output_tokens * OUTPUT


@pytest.fixture
def customer(url, ledger, provider, gateway):
    new = Customer(url, ledger, provider, gateway)
    with new.client:
        yield new


def text_of(chunks):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def test_a_call_is_settled_from_usage_with_cached_tokens_at_their_price(customer):
    answer = customer.ask("one two three")
    assert answer.choices[0].message.content == "one two three "
    assert customer.paid() == 3 * INPUT + 3 * OUTPUT

    customer.ask("one two three")
    assert [(hold.state, hold.charged) for hold in customer.holds()][1] == ("reconciled", 3 * CACHED + 3 * OUTPUT)


def test_a_stream_is_settled_from_usage_that_only_a_client_who_asked_sees(customer):
    chunks = list(customer.ask("one two три", stream=True))
    assert text_of(chunks) == "one two три "
    assert not any("usage" in chunk.to_dict() for chunk in chunks)
    assert customer.paid() == 3 * INPUT + 3 * OUTPUT

    *_, last = customer.ask("one two три", stream=True, n=2, stream_options={"include_usage": True})
    assert (last.choices, last.usage.completion_tokens) == ([], 6)
    assert customer.holds()[1].charged == 3 * CACHED + 6 * OUTPUT


def test_hanging_up_at_the_finish_does_not_dodge_the_usage(customer):
    with customer.ask("one two", stream=True) as stream:
        assert any(chunk.choices[0].finish_reason for chunk in stream)
    assert customer.paid() == 2 * INPUT + 2 * OUTPUT


@pytest.mark.parametrize(
    ("fields", "limit"),
    [({}, 4096), ({"max_tokens": 7, "n": 3}, 7), ({"max_completion_tokens": 5, "max_tokens": 9}, 5)],
)
def test_the_hold_covers_every_byte_and_every_choice_at_the_limit_sent(customer, fields, limit):
    prompt, tool = "語 " * 9 + "語" * 500, {"type": "function", "function": {"name": "f", "description": "x" * 3000}}
    customer.ask(prompt, tools=[tool], **fields)

    [call], [hold] = customer.provider_calls(), customer.holds()
    assert call["request"]["max_completion_tokens"] == limit
    assert "max_tokens" not in call["request"]
    prompt_tokens = (hold.amount - fields.get("n", 1) * limit * OUTPUT) / INPUT
    assert 0 < prompt_tokens - len(prompt.encode()) - 3000 < 500
    assert hold.charged == 10 * INPUT + fields.get("n", 1) * min(limit, 10) * OUTPUT


def test_the_hold_covers_a_cache_write_that_costs_more_than_plain_input(customer):
    customer.ask("x" * 10_000, model="gpt-5.6-cyber", max_tokens=1)
    assert customer.holds()[0].amount > 10_000 * Decimal("0.000015625")


@pytest.mark.parametrize("budget", ["tenant", "organisation"])
def test_a_refusal_has_the_numbers_and_is_not_retried(customer, ledger, budget):
    name = getattr(customer, budget)
    ledger.set_budget(name, cap="0.05")
    ledger.adjust(name, "0.02", reference="earlier")

    with pytest.raises(openai.RateLimitError) as refusal:
        customer.ask("hello", stream=True)

    body = refusal.value.body
    assert (refusal.value.code, body["budget"], body["period"]) == ("insufficient_quota", name, "month")
    assert [body[field] for field in ("cap", "spent", "held", "available")] == ["0.05", "0.02", "0", "0.03"]
    assert Decimal(body["requested"]) > 4096 * OUTPUT
    assert body["resets_at"] == ledger.balance(name).resets_at.isoformat()
    assert (len(customer.requests), customer.provider_calls()) == (1, [])


def test_a_blocked_organisation_with_no_cap_and_a_deleted_key_are_refused(customer, ledger):
    ledger.set_budget(customer.organisation, cap=None, mode="blocked")
    with pytest.raises(openai.PermissionDeniedError) as refusal:
        customer.ask("hello")
    assert (refusal.value.code, refusal.value.body["budget"]) == ("budget_blocked", customer.organisation)

    ledger.delete_budget(customer.tenant)
    with pytest.raises(openai.AuthenticationError):
        customer.ask("hello")
    assert (len(customer.requests), customer.provider_calls()) == (2, [])


def test_what_cannot_be_priced_is_refused_before_any_hold(customer, gateway):
    for model in ("no-such-model", "", "a\0b", "tts-1", "gpt-4o-search-preview"):
        with pytest.raises(openai.NotFoundError):
            customer.ask("hello", model=model)

    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
    malformed = [{"n": 0}, {"max_tokens": -1}, {"max_tokens": 10**30}, {"messages": []}, {"messages": [image]}]
    for fields in [*malformed, {"service_tier": "priority"}, {"web_search_options": {}}]:
        with pytest.raises(openai.BadRequestError, match=next(iter(fields))):
            customer.ask("hello", **fields)

    for body in (b"{", b"[]", b"\xff", rb'{"model": "gpt-4o", "messages": [{"role": "user", "content": "\ud800"}]}'):
        reply = http.post(f"{gateway.url}/v1/chat/completions", content=body, headers=customer.client.auth_headers)
        assert (reply.status_code, reply.json()["error"]["type"]) == (400, "invalid_request_error")
    assert customer.holds() == customer.provider_calls() == []


def test_a_key_is_never_kept_in_the_clear_and_its_budgets_name_is_no_key(customer, gateway, url):
    customer.ask("hello")
    for wrong in (customer.key + "x", customer.tenant, customer.organisation):
        customer.client.api_key = wrong
        with pytest.raises(openai.AuthenticationError):
            customer.ask("hello")

    kept = holdkeeper(url, "audit", "export").stdout + repr(customer.holds()) + gateway.log.read_text()
    assert customer.tenant in kept
    assert customer.key not in kept
    assert len(customer.provider_calls()) == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_providers_error_costs_nothing(customer, stream):
    customer.client.max_retries = 0
    for prompt, status in {"!400": 400, "!429": 429, "!401": 502, "!500": 502}.items():
        with pytest.raises(openai.APIStatusError) as failure:
            customer.ask(prompt, stream=stream)
        assert failure.value.status_code == status
        assert ("mock provider" in failure.value.message) == (status != 502)
    assert customer.paid() == 0
    assert len(customer.provider_calls()) == 4


@pytest.mark.parametrize("prompt", ["one two !drop three", "one two !error three"])
def test_a_stream_that_the_provider_breaks_costs_what_flowed(customer, prompt):
    stream = customer.ask(prompt, stream=True)
    assert text_of(islice(stream, 2)) == "one two "
    with pytest.raises(openai.APIError, match="cut short"):
        next(stream)
    assert customer.paid() == customer.flowed(prompt, 2)


def test_a_client_that_leaves_pays_for_what_flowed_and_the_provider_is_stopped(customer):
    prompt = "one two !wait three"
    with customer.ask(prompt, stream=True) as stream:
        assert text_of(islice(stream, 2)) == "one two "
        wait_until(customer.waiting)
    assert customer.paid() == customer.flowed(prompt, 2)
    wait_until(lambda: not customer.waiting())


def test_without_usage_a_plain_answer_is_withheld_and_a_stream_costs_what_flowed(customer):
    customer.client.max_retries = 0
    with pytest.raises(openai.InternalServerError, match="no usage"):
        customer.ask("one !unmetered")
    assert text_of(customer.ask("one !unmetered", stream=True)) == "one !unmetered "
    assert customer.paid() == customer.flowed("one !unmetered", 2)


def test_a_client_that_leaves_a_plain_call_pays_what_the_provider_bills(customer, gateway):
    body = json.dumps({"model": "gpt-4o", "messages": customer.messages("one !wait two")})
    with closing(HTTPConnection(gateway.url.removeprefix("http://"))) as connection:
        connection.request("POST", "/v1/chat/completions", body, customer.client.auth_headers)
        wait_until(customer.waiting)
    customer.resume()
    assert customer.paid() == 3 * INPUT + 2 * OUTPUT


def test_a_stream_stops_when_an_operator_releases_its_hold(customer, ledger):
    stream = customer.ask("word " * 4000, stream=True)
    ledger.release(customer.holds()[0].id)
    received = []
    with pytest.raises(openai.APIError, match="cut short"):
        received.extend(stream)
    wait_until(lambda: customer.holds()[0].charged == customer.flowed("word " * 4000, len(received)))


def test_a_killed_gateway_pays_for_what_was_sent_and_the_rest_comes_back(url, ledger, provider):
    prompt = "one two three !wait four"
    with gateway_on(url, provider) as doomed:
        customer = Customer(url, ledger, provider, doomed)
        stream = customer.ask(prompt, stream=True)
        assert text_of(islice(stream, 3)) == "one two three "
        wait_until(lambda: ledger.balance(customer.tenant).spent == customer.flowed(prompt, 3))
        doomed.process.kill()
    with pytest.raises(openai.APIConnectionError):
        next(stream)

    [hold] = customer.holds()
    assert ledger.balance(customer.organisation).held == hold.amount - hold.charged > 0
    wait_until(lambda: hold.id in ledger.run_tick().expired_hold_ids, interval=0.2)
    assert customer.paid() == customer.flowed(prompt, 3)


def test_of_50_calls_at_once_against_a_cap_that_fits_5_exactly_5_reach_the_provider(customer, ledger):
    def call(number):
        with suppress(openai.RateLimitError):
            return customer.ask("one !wait two", stream=True) if number % 2 else customer.ask("one !wait two")
        refused.append(number)
        return None

    ledger.set_budget(customer.organisation, cap=Decimal("5.5") * 4096 * OUTPUT)
    refused = []
    with ThreadPoolExecutor(50) as pool:
        answers = pool.map(call, range(50))
        try:
            wait_until(lambda: len(refused) + customer.waiting() == 50, timeout=60)
        finally:
            http.post(f"{customer.provider.url}/resume")
        for answer in answers:
            if isinstance(answer, openai.Stream):
                assert text_of(answer) == "one two "

    assert (len(refused), len(customer.provider_calls()), len(customer.requests)) == (45, 5, 50)
    assert customer.paid() == 3 * INPUT + 4 * 3 * CACHED + 5 * 2 * OUTPUT


def test_an_outage_lets_nothing_new_through_and_a_call_in_flight_is_still_paid(customer, gateway):
    customer.client.max_retries = 0
    in_flight = customer.ask("one !wait two", stream=True)
    wait_until(customer.waiting)
    gateway.link.refuse()
    gateway.link.drop_connections()
    try:
        customer.resume()
        with pytest.raises(openai.InternalServerError) as failure:
            customer.ask("hello")
        assert text_of(in_flight) == "one two "
    finally:
        gateway.link.heal()

    assert (failure.value.status_code, failure.value.code) == (503, "ledger_unavailable")
    assert len(customer.provider_calls()) == 1
    assert customer.paid() == 3 * INPUT + 2 * OUTPUT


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
    assert "4.09" in output
    assert ledger.balance("acme").spent == 3 * INPUT + 3 * OUTPUT
