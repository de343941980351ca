"""The real SDKs, sync and async, on a metered client, against the mock provider."""

import asyncio
import gc
import gzip
import inspect
import json
import socket
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from contextvars import ContextVar
from decimal import Decimal, localcontext
from itertools import islice

import pytest
from support import Proxy, provider_formats, wait_until
from support.books import expire, problems
from support.clients import cut_off, program, run_program, running_loop
from support.pages import code_blocks
from support.provider import Provider, Reply, Usage, frame
from support.sdks import PROMPT, REQUESTS, Account, Sdks, keep_to_loopback, one_worker

from holdkeeper import AsyncLedger, InvalidInput, Ledger, llm

pytestmark = one_worker

MILLION = 10**6
STREAMED = ["chat", "responses", "messages"]
EVERY_WAY = [(kind, stream) for kind in STREAMED for stream in (False, True)]
# Dollars for a million tokens of input and of output, for the model that each kind asks.
RATES = {"chat": ("2.5", "10"), "responses": ("2.5", "10"), "messages": ("1", "5"), "embeddings": ("0.02", "0")}
WORDS = ["four", " and", " six"]  # a token each, by the estimate
every_stream = pytest.mark.parametrize("kind", STREAMED)
sync_only = pytest.mark.parametrize("loop", ["sync"], indirect=True)
async_only = pytest.mark.parametrize("loop", ["async"], indirect=True)


def dollars(*priced):
    """From pairs of a count of tokens and the price of a million."""
    return sum(count * Decimal(rate) for count, rate in priced) / MILLION


def cost(kind, input, output):
    return dollars(*zip((input, output), RATES[kind], strict=True))


def guessed_input(kind):
    return {"chat": 12, "responses": 11, "messages": 12, "embeddings": 1}[kind]


def flowed(kind, words):
    """Anthropic's first event counts the input, and one token of output."""
    return cost(kind, 10, 1 + words) if kind == "messages" else cost(kind, guessed_input(kind), words)


@pytest.fixture(scope="module")
def url(postgres, fresh_template):
    shared = postgres.create_database(fresh_template)
    yield shared
    assert not problems(shared)
    postgres.drop_database(shared)


@pytest.fixture(scope="module")
def ledger(url):
    with Ledger(url, timeout=60) as opened:
        yield opened


@pytest.fixture(scope="module")
def mock():
    with Provider() as started:
        yield started


@pytest.fixture
def provider(mock, monkeypatch):
    keep_to_loopback(monkeypatch)
    yield mock
    mock.reset()


@pytest.fixture(scope="module")
def async_side(url):
    with running_loop() as loop:
        opened = AsyncLedger(url, timeout=60)
        yield loop, opened
        asyncio.run(opened.close())


@pytest.fixture(params=["sync", "async"])
def loop(request, async_side):
    return async_side[0] if request.param == "async" else None


@pytest.fixture
def account(url, ledger):
    return Account(url, ledger)


@pytest.fixture
def connect(loop, ledger, async_side, account, provider):
    """Makes `Sdks` that charge `account`. Given `ledger_options`, they have a ledger of their own."""
    with ExitStack() as stack:

        def make(tenant=account.tenant, *, also=(account.team,), ledger_options=None, max_retries=0, **options):
            own = async_side[1] if loop else ledger
            if ledger_options:
                own = type(own)(**ledger_options)
                stack.callback(lambda: made.wait(own.close()))
            made = Sdks(llm.metered_client(own, tenant, also=also, **options), provider, loop, max_retries=max_retries)
            made.ledger = own
            stack.callback(made.close)
            return made

        yield make


@pytest.fixture
def sdks(connect):
    return connect()


# Settling


@pytest.mark.parametrize(("kind", "stream"), EVERY_WAY)
def test_a_call_is_settled_from_usage_before_it_returns(connect, provider, account, kind, stream):
    provider.script(Reply(usage=Usage(input=100, cached=30, cache_write=20, output=9, reasoning=4)))
    assert connect(metadata={"feature": "search"}).answer(kind, stream) == "Hello, world."

    if kind == "messages":
        assert account.spent() == dollars((50, "1"), (30, "0.1"), (20, "1.25"), (9, "5"))
    else:
        assert account.spent() == dollars((70, "2.5"), (30, "1.25"), (9, "10"))
    [hold] = account.holds()
    assert (hold.state, hold.metadata) == ("reconciled", {"feature": "search", "model": REQUESTS[kind]["model"]})


def test_embeddings_are_settled_from_usage(sdks, account):
    assert sdks.ask("embeddings", input=["one", "two"]).data[1].embedding == [0.25, -0.5, 1.0]
    assert account.spent() == cost("embeddings", 10, 0)


@sync_only
def test_the_answers_model_and_tier_set_the_price(sdks, provider, account):
    def answer(**fields):
        return Reply(body=provider_formats.chat(REQUESTS["chat"], Reply()) | fields)

    provider.script(answer(model="gpt-4o-2024-05-13"), answer(service_tier="default"), answer(model="unheard-of"))
    sdks.ask("chat", max_tokens=10)
    sdks.ask("chat", max_tokens=10, service_tier="priority")
    sdks.ask("chat", max_tokens=10, service_tier="priority")

    older, demoted, priority = account.holds()
    assert older.charged == dollars((10, "5"), (5, "15"))
    assert demoted.charged == cost("chat", 10, 5)
    assert (priority.charged, priority.amount) == (Decimal("1.7") * demoted.charged, Decimal("1.7") * older.amount)


@sync_only
def test_searches_are_reserved_and_charged(sdks, provider, account):
    response = provider_formats.responses(REQUESTS["responses"], Reply())
    searches = [{"type": "web_search_call", "action": {"type": action}} for action in ("search", "open_page", "search")]
    response["output"] += searches
    done = [{"type": "response.output_item.done", "item": item} for item in searches]
    message = provider_formats.messages(REQUESTS["messages"], Reply())
    message["usage"]["server_tool_use"] = {"web_search_requests": 1}
    provider.script(
        Reply(body=response),
        Reply(frames=[*done, {"type": "response.completed", "response": response}]),
        Reply(body=message),
    )

    for stream in (False, True):
        sdks.answer("responses", stream, tools=[{"type": "web_search"}], max_tool_calls=3, max_output_tokens=100)
    sdks.ask("messages", tools=[{"type": "web_search_20250305", "name": "web_search", "max_uses": 2}])

    openai_hold = (cost("responses", 4 * 128_000, 400) + Decimal("0.03"), cost("responses", 10, 5) + Decimal("0.02"))
    anthropic_hold = (cost("messages", 600_000, 3000) + Decimal("0.02"), cost("messages", 10, 5) + Decimal("0.01"))
    assert [(hold.amount, hold.charged) for hold in account.holds()] == [openai_hold, openai_hold, anthropic_hold]


@sync_only
def test_the_hold_is_the_stated_worst_case(sdks, account):
    pdf = {"type": "document", "source": {"type": "url", "url": "file.pdf"}, "cache_control": {"type": "ephemeral"}}
    sdks.ask("chat")
    sdks.ask("chat", max_completion_tokens=7, n=3)
    sdks.ask("responses", model="gpt-5.4", previous_response_id="resp_0", max_output_tokens=100)
    sdks.ask("messages", messages=[{"role": "user", "content": [pdf]}])
    assert [hold.amount for hold in account.holds()] == [
        cost("chat", 1045, 16_384),
        cost("chat", 1045, 21),
        dollars((1_050_000, "5"), (100, "22.5")),  # at the rates for a long context
        dollars((200_000, "2"), (1000, "5")),  # as if written to the cache for an hour
    ]


@sync_only
def test_inference_in_the_us_costs_a_tenth_more(sdks, provider, account):
    message = provider_formats.messages(REQUESTS["messages"], Reply())
    message["usage"]["inference_geo"] = "us"
    provider.script(Reply(), Reply(body=message), Reply(body=message))
    for fields in ({"inference_geo": "global"}, {"inference_geo": "us"}, {}):
        sdks.ask("messages", **fields)

    anywhere, asked, by_default = account.holds()
    assert asked.amount == Decimal("1.1") * anywhere.amount
    assert asked.charged == by_default.charged == Decimal("1.1") * cost("messages", 10, 5)


@sync_only
def test_a_cap_of_5_admits_ordinary_calls_with_no_output_limit(sdks, account, ledger):
    ledger.set_budget(account.tenant, cap=5)
    for model in ("gpt-4o", "gpt-5.5", "gpt-6.2-sol", "o3", "gemini-2.5-pro", "claude-opus-4-6"):
        sdks.ask("chat", model=model)
    status, error = sdks.refusal(sdks.begin, "chat", model="gpt-5-pro")
    assert (status, "max_tokens" in error["message"]) == (402, True)


@pytest.mark.parametrize("stream", [False, True])
def test_a_conversation_that_this_client_began_reserves_its_own_size(sdks, provider, account, stream):
    provider.default = Reply(usage=Usage(output=700))
    earlier = provider_formats.responses(REQUESTS["responses"], Reply())["id"]
    for previous in (None, earlier, earlier, "resp_unknown"):
        sdks.answer("responses", stream, previous_response_id=previous, max_output_tokens=1)
    sizes = (1042, 2 * 1042 + 700, 3 * 1042 + 1400, 128_000)
    assert [hold.amount for hold in account.holds()] == [cost("responses", size, 1) for size in sizes]


@sync_only
def test_a_turn_of_anthropics_tool_runner_reserves_for_its_threads_text_and_tools(sdks, provider, account):
    import anthropic

    @anthropic.beta_tool
    def now() -> str:
        """The time."""
        return "noon"

    use = {"content": [{"type": "tool_use", "id": "t1", "name": "now", "input": {}}], "stop_reason": "tool_use"}
    for tools in ([now], [now, {"type": "web_search_20250305", "name": "web_search", "max_uses": 1}]):
        provider.script(Reply(body=provider_formats.messages(REQUESTS["messages"], Reply()) | use))
        sdks.anthropic.beta.messages.tool_runner(**REQUESTS["messages"], tools=tools).until_done()
    first, second, searching, may_search_again = (hold.amount for hold in account.holds())
    assert first < second < cost("messages", 6000, 1000)
    assert may_search_again == searching == cost("messages", 400_000, 2000) + Decimal("0.01")


def test_a_whole_answer_that_is_closed_unread_is_paid_in_full(sdks, provider, account):
    request = sdks.http_client.build_request("POST", f"{provider.openai_url}/responses", json=REQUESTS["responses"])
    answer = sdks.wait(sdks.http_client.send(request, stream=True))  # as `with_streaming_response` does
    sdks.wait(answer.aclose() if inspect.iscoroutinefunction(sdks.http_client.send) else answer.close())
    assert account.spent() == cost("responses", 10, 5)


@sync_only
def test_the_hosts_decimal_precision_does_not_round_a_cost(sdks, provider, account):
    provider.script(Reply(usage=Usage(input=12_345, output=6789)))
    with localcontext(prec=2):
        sdks.answer("chat", stream=True)
    assert account.spent() == cost("chat", 12_345, 6789)


# What the caller sees


def test_a_client_needs_no_sdk(provider, ledger, async_side, account):
    async def post_async():
        async with llm.metered_client(async_side[1], account.tenant, also=[account.team]) as client:
            return await client.post(address, json=request)

    address, request = f"{provider.openai_url}/chat/completions", REQUESTS["chat"] | {"stream": True}
    with llm.metered_client(ledger, account.tenant, also=[account.team]) as client:
        replies = [client.post(address, json=request), asyncio.run(post_async())]
    assert all(reply.text.endswith("[DONE]\n\n") and reply.elapsed for reply in replies)
    assert account.spent() == 2 * cost("chat", 10, 5)


@pytest.mark.parametrize("options", [None, {"include_usage": False}, {"include_usage": True}])
def test_the_caller_gets_the_bytes_of_the_stream_that_it_asked_for(sdks, provider, account, options):
    request = REQUESTS["chat"] | {"stream": True, "stream_options": options}
    reply = sdks.wait(sdks.http_client.post(f"{provider.openai_url}/chat/completions", json=request))

    unmetered = [event for part in provider_formats.chat_stream(request, Reply()) for event in part]
    assert reply.content == b"".join(map(frame, unmetered))
    assert provider.requests[0].json == request | {"stream_options": {"include_usage": True}}
    assert account.spent() == cost("chat", 10, 5)


def test_compressed_replies_are_metered(sdks, provider, account):
    request = REQUESTS["chat"] | {"stream_options": {"include_usage": True}}
    packer = zlib.compressobj(wbits=31)
    events = [event for part in provider_formats.chat_stream(request, Reply()) for event in part]
    frames = [packer.compress(frame(event)) + packer.flush(zlib.Z_SYNC_FLUSH) for event in events] + [packer.flush()]
    body = gzip.compress(json.dumps(provider_formats.chat(request, Reply())).encode())
    headers = {"content-encoding": "gzip"}
    provider.script(Reply(body=body, headers=headers), Reply(frames=frames, headers=headers))

    assert sdks.answer("chat", stream=False) == sdks.answer("chat", stream=True) == "Hello, world."
    assert account.spent() == 2 * cost("chat", 10, 5)


def test_a_usage_chunk_with_null_choices_reaches_a_caller_who_asked(sdks, provider, account):
    usage = {"prompt_tokens": 10, "completion_tokens": 5}
    provider.default = Reply(frames=[{"choices": [{"delta": None}]}, {"choices": None, "usage": usage}, "[DONE]"])
    *_, last = sdks.events(sdks.ask("chat", stream=True, stream_options={"include_usage": True}))
    assert (last.choices, last.usage.completion_tokens) == (None, 5)
    assert len(list(sdks.events(sdks.ask("chat", stream=True)))) == 1
    assert account.spent() == 2 * cost("chat", 10, 5)


@sync_only
@pytest.mark.parametrize(("kind", "stream"), EVERY_WAY)
@pytest.mark.parametrize("usage", [Usage(input=0, output=0), None], ids=["zero", "none"])
def test_usage_that_is_zero_or_missing_gives_way_to_an_estimate(sdks, provider, account, kind, stream, usage):
    provider.script(Reply(["x" * 398, "y", "z"], usage))
    assert len(sdks.answer(kind, stream)) == 400
    assert account.spent() == cost(kind, guessed_input(kind), 100)


@sync_only
@pytest.mark.parametrize("stream", [False, True])
def test_more_cached_tokens_than_prompt_tokens_are_charged_beside_them(sdks, provider, account, stream):
    provider.script(Reply(usage=Usage(input=10, cached=50)))
    assert sdks.answer("chat", stream) == "Hello, world."
    assert account.spent() == cost("chat", 10, 5) + dollars((50, "1.25"))


# Refusals


@pytest.mark.parametrize("kind", ["chat", "messages"])
def test_a_refusal_is_a_402_with_its_figures_and_is_not_retried(connect, provider, account, ledger, kind):
    sdks = connect(lambda: asked.append(1) or account.tenant, max_retries=2)
    asked = []
    ledger.set_budget(account.team, cap="0.001")
    with pytest.raises(sdks.status_errors, match=account.team) as raised:
        sdks.ask(kind, stream=True)

    body = raised.value.response.json()
    assert (raised.value.status_code, body.get("type")) == (402, "error" if kind == "messages" else None)
    expected = {"type": "billing_error", "code": "over_budget", "tenant": account.team, "available": "0.001"}
    assert body["error"].items() >= expected.items()
    assert (asked, provider.requests, account.holds()) == ([1], [], [])


def test_each_other_refusal_names_its_cause_and_sends_nothing(connect, provider, account, ledger):
    sdks, audio = connect(max_retries=2), {"modalities": ["audio"], "audio": {"voice": "ash", "format": "wav"}}
    search, container = {"type": "web_search"}, {"type": "code_interpreter", "container": {"type": "auto"}}
    for expected, cure, kind, fields in [
        ((402, "unpriced"), "`prices`", "chat", {"model": "unheard-of"}),
        ((402, "unpriced"), "'output'", "chat", {"model": "text-embedding-3-small"}),
        ((402, "unpriced"), "'web_search'", "chat", {"model": "gpt-4o-search-preview"}),
        ((402, "unpriced"), "'output_audio'", "chat", audio),
        ((402, "unpriced"), "service_tier='priority'", "chat", {"model": "o1", "service_tier": "priority"}),
        ((402, "unbounded"), "max_tokens", "chat", {"model": "gpt-chat-latest"}),
        ((402, "unbounded"), "max_tool_calls", "responses", {"tools": [search]}),
        ((402, "unbounded"), "code_interpreter", "responses", {"tools": [container], "max_tool_calls": 1}),
        ((402, "unbounded"), "background", "responses", {"background": True}),
        ((400, "invalid_input"), "max_tokens", "messages", {"max_tokens": -1}),
        ((400, "invalid_input"), "model", "chat", {"model": None}),
        ((400, "invalid_input"), "stream_options", "chat", {"stream": True, "stream_options": "yes"}),
    ]:
        status, error = sdks.refusal(sdks.begin, kind, **fields)
        assert ((status, error["code"]), cure in error["message"]) == (expected, True), error

    for call, fields in [
        (sdks.openai.images.generate, {"prompt": "A cat"}),
        (sdks.anthropic.messages.batches.create, {"requests": []}),
        (sdks.openai.vector_stores.files.create, {"vector_store_id": "vs_1", "file_id": "file-1"}),
    ]:
        status, error = sdks.refusal(call, **fields)
        assert (status, error["code"]) == (402, "unmetered_route")

    ledger.set_budget(account.tenant, mode="blocked")
    for tenant, expected in [
        (account.tenant, (402, "blocked")),
        ("nobody", (402, "unknown_tenant")),
        (lambda: None, (400, "invalid_input")),
        (ContextVar("unset").get, (400, "invalid_input")),
    ]:
        other = connect(tenant)
        status, error = other.refusal(other.begin, "messages")
        assert (status, error["code"]) == expected
    assert provider.requests == account.holds() == []


def test_free_routes_and_free_models_pass_with_no_hold(connect, provider, account):
    sdks = connect("nobody", prices={"local": {"input": 0, "output": 0}})
    sdks.wait(sdks.openai.models.list())
    sdks.wait(sdks.openai.responses.retrieve("resp_1"))
    sdks.wait(sdks.openai.responses.input_tokens.count(model="gpt-4o", input="Hi"))
    sdks.wait(sdks.openai.files.create(file=b"text", purpose="user_data"))
    sdks.wait(sdks.anthropic.messages.count_tokens(model="claude-haiku-4-5", messages=PROMPT))
    assert sdks.answer("chat", stream=True, model="local") == "Hello, world."
    assert len(provider.requests) == 6
    assert "stream_options" not in provider.requests[-1].json
    assert account.holds() == []


@sync_only
def test_own_prices_and_aliases_serve_any_base_path(connect, provider, account):
    import openai

    prices = {
        "mine": {"input": "0.1", "output": "0.2", "output_reasoning": 1, "request": "0.5", "context_window": 2000},
        "gpt-4o": {"input": 1, "output": 2},
        "production": "gpt-4o-mini",
    }
    sdks = connect(prices=prices)
    provider.default = Reply(usage=Usage(input=10, cached=4, output=5, reasoning=2), model="gpt-4o-2024-05-13")
    sdks.ask("chat", model="mine")
    sdks.ask("chat")
    azure = openai.AzureOpenAI(azure_endpoint=provider.url, api_key="k", api_version="1", http_client=sdks.http_client)
    azure.chat.completions.create(model="production", messages=PROMPT)

    assert provider.requests[2].path == "/openai/deployments/production/chat/completions?api-version=1"
    half = Decimal("0.5")
    assert [(hold.amount, hold.charged) for hold in account.holds()] == [
        (dollars((1045, "0.1"), (2000, 1)) + half, dollars((10, "0.1"), (3, "0.2"), (2, 1)) + half),
        (dollars((1045, 1), (16_384, 2)), dollars((10, 1), (5, 2))),
        (dollars((1045, "0.15"), (16_384, "0.6")), dollars((6, "0.15"), (4, "0.075"), (5, "0.6"))),
    ]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"prices": {"m": {"input": 1, "ouput": 2}}}, "'ouput', which is not one of"),
        ({"prices": {"m": {"output": 2}}}, "needs 'input'"),
        ({"prices": {"m": {"input": "1,5"}}}, r"prices\['m'\]\['input'\] must be a finite"),
        ({"prices": {"m": {"input": -1}}}, "negative"),
        ({"prices": {"m": {"input": 1, "context_window": "8k"}}}, "context_window"),
        ({"prices": {"m": "gtp-4o"}}, "'gtp-4o' is neither"),
        ({"prices": {"m": 0}}, "0 is neither"),
        ({"prices": ["m"]}, "prices must map"),
        ({"tenant": 17}, "tenant must be text"),
        ({"also": 3}, "also must be a list"),
        ({"metadata": [1]}, "metadata must be a JSON object"),
        ({"ttl": 0}, "ttl"),
        ({"ledger": "postgresql://"}, "ledger must be a Ledger"),
    ],
)
def test_a_mistyped_argument_is_refused_at_once(ledger, arguments, named):
    with pytest.raises(InvalidInput, match=named):
        llm.metered_client(**{"ledger": ledger, "tenant": "acme"} | arguments)


def test_tenant_and_also_are_asked_in_the_context_of_each_call(connect, loop, url, ledger):
    current, accounts = ContextVar("account"), [Account(url, ledger), Account(url, ledger)]
    sdks = connect(lambda: current.get().tenant, also=lambda: [current.get().team])

    def ask(account):
        current.set(account)
        sdks.ask("chat")  # a task on the loop starts with a copy of this context

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(ask, [*accounts, accounts[1]]))
    assert [account.spent() for account in accounts] == [cost("chat", 10, 5), 2 * cost("chat", 10, 5)]


def test_of_50_calls_at_once_against_a_cap_that_fits_5_exactly_5_are_sent(connect, provider, account, ledger):
    def call(number):
        try:
            return sdks.answer("chat", stream=number % 2)
        except sdks.status_errors as error:
            refused.append(error.status_code)

    sdks, refused = connect(max_retries=2), []
    ledger.set_budget(account.team, cap=Decimal("5.5") * cost("chat", 1045, 16_384))
    provider.default = Reply(wait_at=1)
    with ThreadPoolExecutor(50) as pool:
        answers = pool.map(call, range(50))
        try:
            wait_until(lambda: len(refused) + len(provider.requests) == 50, timeout=60)
        finally:
            provider.default.go_on()
        assert list(filter(None, answers)) == ["Hello, world."] * 5
    assert refused == [402] * 45
    assert account.spent() == 5 * cost("chat", 10, 5)


# Failures


@pytest.mark.parametrize(("kind", "stream"), [("chat", True), ("messages", False)])
def test_each_retry_has_its_own_hold_and_an_error_status_costs_nothing(connect, provider, account, kind, stream):
    provider.script(*(Reply(status=status, headers={"retry-after-ms": "1"}) for status in (500, 429)))
    assert connect(max_retries=2).answer(kind, stream) == "Hello, world."
    assert [hold.charged for hold in account.holds()] == [0, 0, account.spent()] == [0, 0, cost(kind, 10, 5)]


@sync_only
def test_an_error_before_any_output_costs_nothing(sdks, provider, account):
    provider.script(Reply(frames=[provider_formats.error("messages", 529)]))
    with pytest.raises(sdks.status_errors):
        sdks.answer("messages", stream=True)
    assert account.spent() == 0


def test_a_connection_that_fails_costs_nothing(sdks, account):
    with socket.socket() as deaf:  # it has the port, and does not listen
        deaf.bind(("127.0.0.1", 0))
        sdks.openai.base_url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(sdks.connection_errors):
            sdks.ask("chat")
    assert (len(account.holds()), account.spent()) == (1, 0)


def test_a_timeout_after_the_request_was_sent_costs_the_prompt(sdks, provider, account):
    import httpx2

    provider.script(Reply(wait_at=0))
    with pytest.raises(sdks.connection_errors):
        sdks.ask("chat", timeout=httpx2.Timeout(60, read=0.05))
    assert account.spent() == flowed("chat", 0)


def test_a_whole_answer_that_is_cut_off_costs_the_prompt_and_what_came(sdks, provider, account):
    provider.script(Reply(body=b"x" * 800, drop_at=0))
    with pytest.raises(sdks.connection_errors):
        sdks.ask("chat")
    assert account.spent() == flowed("chat", 100)


@every_stream
def test_a_stream_that_the_provider_drops_costs_what_flowed(sdks, provider, account, kind):
    import httpx2

    provider.script(Reply(WORDS, drop_at=2))
    received = []
    with pytest.raises((*sdks.connection_errors, httpx2.TransportError)):
        received.extend(sdks.texts(sdks.ask(kind, stream=True)))
    assert (received, account.spent()) == (WORDS[:2], flowed(kind, 2))


def begun(sdks, provider, kind, **fields):
    """A stream of which two words have been read, and whose provider is waiting."""
    provider.script(Reply(WORDS, wait_at=2))
    stream = sdks.ask(kind, stream=True, **fields)
    assert list(islice(sdks.texts(stream), 2)) == WORDS[:2]
    return stream


@every_stream
def test_a_stream_that_is_closed_costs_what_flowed(sdks, provider, account, kind):
    sdks.wait(begun(sdks, provider, kind).close())
    assert account.spent() == flowed(kind, 2)


@pytest.mark.parametrize("kind", ["chat", "messages"])
def test_a_stream_that_is_dropped_or_collected_costs_what_flowed(sdks, loop, provider, account, kind):
    begun(sdks, provider, kind)
    if loop:
        gc.collect()  # OpenAI's async stream refers to itself
    assert account.spent_in_the_end() == flowed(kind, 2)

    cycle = [begun(sdks, provider, kind), sdks.ask(kind, stream=True)]  # the second is never read
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert account.spent_in_the_end() == 2 * flowed(kind, 2) + cost(kind, guessed_input(kind), 0)


def test_a_stream_that_nobody_reads_ends_soon_but_a_slow_provider_keeps_its_holds(connect, provider, account):
    sdks, slow = connect(ttl=1), Reply(wait_at=1)
    provider.script(slow, slow)
    with ThreadPoolExecutor(2) as pool:
        try:
            answers = pool.map(lambda stream: sdks.answer("chat", stream), [False, True])
            provider.wait_until_waiting(2)
            kept = [sdks.ask("chat", stream=True), begun(sdks, provider, "chat")]
            wait_until(lambda: all(hold.state != "held" for hold in account.holds()[2:]))
            assert [hold.state for hold in account.holds()[:2]] == ["held", "held"]
            assert [hold.charged for hold in account.holds()[2:]] == [flowed("chat", 0), flowed("chat", 2)]
        finally:
            slow.go_on()
        assert list(answers) == ["Hello, world."] * 2

    assert "".join(sdks.texts(kept[0])) == "Hello, world."
    assert account.spent() == 3 * cost("chat", 10, 5) + flowed("chat", 2)
    sdks.wait(kept[1].close())


def test_hanging_up_at_the_finish_still_pays_for_the_usage(sdks, provider, account):
    request = REQUESTS["chat"] | {"stream_options": {"include_usage": True}}
    _, texts, closing = provider_formats.chat_stream(request, Reply(usage=Usage(output=900, reasoning=890)))
    provider.script(Reply(frames=texts + closing))
    stream = sdks.ask("chat", stream=True)
    assert any(chunk.choices[0].finish_reason for chunk in sdks.events(stream))
    sdks.wait(stream.close())
    assert account.spent() == cost("chat", 10, 900)


def test_a_stream_outlives_its_hold_and_its_ledger_and_is_still_paid(connect, url, ledger, provider, account):
    sdks = connect(ledger_options={"url": url})
    for interrupt in (lambda: ledger.release(account.holds()[-1].id), lambda: sdks.wait(sdks.ledger.close())):
        reply = provider.script(Reply(wait_at=1))
        stream = sdks.ask("chat", stream=True)
        interrupt()
        reply.go_on()
        assert "".join(sdks.texts(stream)) == "Hello, world."
    assert account.spent_in_the_end() == 2 * cost("chat", 10, 5)


@async_only
@pytest.mark.parametrize(("kind", "stream"), [("chat", False), ("chat", True), ("messages", True)])
def test_a_cancelled_task_costs_what_flowed(sdks, loop, provider, account, kind, stream):
    async def read():
        async for event in await sdks.begin(kind, stream=stream):
            received.append(event)

    received = []
    provider.script(Reply(WORDS, wait_at=2))
    task = asyncio.run_coroutine_threadsafe(read(), loop)
    provider.wait_until_waiting()
    wait_until(lambda: not stream or any(WORDS[1] in event.to_json() for event in received))
    task.cancel()
    assert account.spent_in_the_end() == flowed(kind, 2 if stream else 0)


@sync_only
def test_a_cached_prompt_is_never_noted_at_the_full_price(connect, provider, account):
    system = [{"type": "text", "text": "x" * 40_000, "cache_control": {"type": "ephemeral"}}]
    provider.script(Reply(WORDS, Usage(input=10_100, cached=10_100), wait_at=2))
    sdks = connect(ttl=1)
    stream = sdks.ask("messages", stream=True, system=system)
    assert list(islice(sdks.texts(stream), 2)) == WORDS[:2]
    expected = dollars((10_100, "0.1"), (3, "5"))
    wait_until(lambda: account.holds()[0].charged >= expected)
    assert account.holds()[0].charged == expected
    stream.close()


def test_a_process_that_is_killed_in_mid_stream_pays_what_it_had_noted(url, ledger, provider, account):
    source = """
        import openai
        from holdkeeper.llm import metered_client
        base_url, tenant, team = sys.argv[1:]
        metered = metered_client(Ledger(), tenant, also=[team], ttl=1)
        client = openai.OpenAI(base_url=base_url, api_key="mock", http_client=metered)
        list(client.chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": "Hi"}], stream=True))
    """
    provider.script(Reply(WORDS, wait_at=2))
    with program(url, source, provider.openai_url, account.tenant, account.team):
        wait_until(lambda: ledger.balance(account.tenant).spent == flowed("chat", 2), timeout=90)
    [hold] = account.holds()
    assert hold.state == "held"
    expire(ledger, hold)
    assert account.spent() == flowed("chat", 2)


def test_an_outage_is_a_503_that_is_not_retried_and_a_call_in_flight_is_still_paid(connect, url, provider, account):
    with Proxy(url) as proxy:
        sdks = connect(lambda: asked.append(1) or account.tenant, ledger_options={"url": proxy.url, "timeout": 3})
        sdks.openai.max_retries, asked = 2, []
        reply = provider.script(Reply(wait_at=1))
        in_flight = sdks.ask("chat", stream=True)
        cut_off(proxy)

        status, error = sdks.refusal(sdks.begin, "chat")
        assert (status, error["code"], len(asked), len(provider.requests)) == (503, "ledger_unavailable", 2, 1)
        assert "127.0.0.1" not in str(error)
        reply.go_on()
        assert "".join(sdks.texts(in_flight)) == "Hello, world."
        proxy.heal()
        assert account.spent_in_the_end() == cost("chat", 10, 5)


def test_on_outage_allow_lets_a_call_through_and_records_it_once(connect, url, ledger, provider, account):
    with Proxy(url) as proxy:
        sdks = connect(ledger_options={"url": proxy.url, "timeout": 0.3, "on_outage": "allow"})
        cut_off(proxy)
        provider.script(Reply(status=500))
        assert sdks.refusal(sdks.begin, "chat")[0] == 500
        assert sdks.answer("chat", stream=True) == sdks.answer("messages", stream=False) == "Hello, world."
        proxy.heal()
        expected = cost("chat", 10, 5) + cost("messages", 10, 5)
        wait_until(lambda: ledger.balance(account.tenant).spent >= expected)
        assert account.spent_in_the_end() == expected


@sync_only
def test_a_database_with_no_schema_is_a_500_whose_cause_is_logged(connect, empty_url, caplog):
    sdks = connect(ledger_options={"url": empty_url})
    status, error = sdks.refusal(sdks.begin, "chat")
    assert (status, error["code"], "SchemaError" in error["message"]) == (500, "ledger_error", True)
    assert "migrate" in caplog.text


# As the SDKs' own clients


def test_timeouts_redirects_and_keep_alive_are_as_in_the_sdks(sdks, provider, account):
    import anthropic
    import openai

    assert sdks.openai.timeout == openai.DEFAULT_TIMEOUT
    assert sdks.anthropic.timeout == anthropic.DEFAULT_TIMEOUT
    provider.script(Reply(status=307, headers={"location": "/moved/chat/completions"}))
    stream = sdks.ask("chat", stream=True)
    connection = stream.response.extensions["network_stream"].get_extra_info("socket")
    assert connection.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
    assert "".join(sdks.texts(stream)) == "Hello, world."
    assert provider.requests[1].path == "/moved/chat/completions"
    assert (len(account.holds()), account.spent()) == (1, cost("chat", 10, 5))


def test_a_proxy_is_used_and_its_calls_are_metered(connect, provider, account, monkeypatch):
    with Provider() as proxy:  # it answers a proxy's requests itself
        connect(proxy=proxy.url).ask("chat")
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        connect().ask("chat")
        assert [request.path for request in proxy.requests] == [f"{provider.openai_url}/chat/completions"] * 2
    assert (provider.requests, account.spent()) == ([], 2 * cost("chat", 10, 5))


@async_only
@pytest.mark.parametrize(
    ("kind", "model"),
    [("chat", "openai-chat:gpt-4o"), ("responses", "openai:gpt-4o"), ("messages", "anthropic:claude-haiku-4-5")],
)
def test_a_default_pydantic_ai_agent_is_metered(sdks, provider, account, ledger, kind, model):
    from pydantic_ai import Agent, ModelHTTPError
    from pydantic_ai.models import infer_model
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    async def streamed():
        async with agent.run_stream("Hi") as result:
            return await result.get_output()

    maker, base_url = (AnthropicProvider, provider.url) if kind == "messages" else (OpenAIProvider, provider.openai_url)
    agent = Agent(infer_model(model, lambda _: maker(base_url=base_url, api_key="k", http_client=sdks.http_client)))
    agent.tool_plain(name="now")(lambda: "noon")
    ledger.set_budget(account.tenant, cap=1)
    assert sdks.wait(agent.run("Hi")).output == sdks.wait(streamed()) == "Hello, world."
    assert ([request.kind for request in provider.requests], account.spent()) == ([kind] * 2, 2 * cost(kind, 10, 5))

    ledger.set_budget(account.tenant, cap=0)
    with pytest.raises(ModelHTTPError, match="402"):
        sdks.wait(agent.run("Hi"))


def test_the_manuals_examples_run(url, ledger, provider, monkeypatch):
    for maker, base_url in {"OPENAI": provider.openai_url, "ANTHROPIC": provider.url}.items():
        monkeypatch.setenv(f"{maker}_BASE_URL", base_url)
        monkeypatch.setenv(f"{maker}_API_KEY", "mock")
    monkeypatch.setenv("HOLDKEEPER_DATABASE_URL", url)
    names = {}
    for language, code in code_blocks("docs/llm-clients.md"):
        if language == "python":
            exec(code, names)
    names["ledger"].close()

    assert [request.kind for request in provider.requests] == ["chat", "messages", "responses"]
    balance = ledger.balance("user:17")
    assert (balance.spent, balance.held) == (2 * cost("chat", 10, 5) + cost("messages", 10, 5), 0)


def test_importing_loads_no_http_client_or_prices_until_they_are_asked_for(url):
    source = """
        import holdkeeper.llm.bounds
        print({"httpx2", "genai_prices", "pydantic"} & {*sys.modules})
        sys.modules["httpx2"] = None
        try:
            from holdkeeper.llm import metered_client
        except ImportError as error:
            print(error)
    """
    assert run_program(url, source).startswith("set()\nmetered_client needs httpx2; install the extra `llm`")
