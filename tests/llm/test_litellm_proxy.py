"""LiteLLM's real proxy, with two workers and every kind of budget. The last test stops it."""

import hashlib
import json
import signal
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from functools import partial
from uuid import uuid4

import anthropic
import openai
import pytest
from support import sql, wait_until
from support.litellm_proxy import Caller, read_until, running_proxy
from support.provider import Provider, Reply, Usage

from holdkeeper.local.folder import HOST

pytestmark = pytest.mark.xdist_group("litellm")

PRICES = {"input_cost_per_token": 0.001, "output_cost_per_token": 0.002, "cache_read_input_token_cost": 0.0001}
DEAR_PRICES = {"input_cost_per_token": 0.01, "output_cost_per_token": 0.02}
COST = Decimal("0.02")  # of the mock's usual 10 tokens in and 5 out
LONG_TEXT = ["one two three four! "] * 20  # 100 tokens, both by LiteLLM's count and at 4 bytes each
# Each route to a provider that speaks it, and then those that LiteLLM translates.
NATIVE = [("chat", "gpt"), ("responses", "gpt"), ("messages", "claude")]
TRANSLATED = [("chat", "claude"), ("responses", "claude"), ("messages", "gpt")]
WHOLE_AND_STREAMED = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def config(other_mock, provider):
    def entry(name, model, info=None, **params):
        # Some routes ignore the environment's address, and without this would try the provider's real one.
        api_base = provider.url if model.startswith("anthropic/") else provider.openai_url
        params = {"model": model, "api_base": api_base, "api_key": "mock"} | params
        return {"model_name": name, "litellm_params": params, "model_info": info or {}}

    return {
        "model_list": [
            entry("gpt", "openai/our-gpt", {"id": "gpt-id", "supports_native_streaming": True}, **PRICES),
            entry("claude", "anthropic/our-claude", **PRICES, cache_creation_input_token_cost=0.00125),
            entry("embedder", "openai/our-embedder", input_cost_per_token=0.001),
            entry("sized", "openai/our-sized", PRICES | {"max_input_tokens": 30_000, "max_output_tokens": 2_000}),
            entry("dear", "anthropic/our-dear", **DEAR_PRICES),
            entry("flaky", "anthropic/our-flaky", **PRICES),
            entry("pair", "openai/our-pair-1", **DEAR_PRICES),
            entry("pair", "openai/our-pair-2", **DEAR_PRICES),
            entry("free", "openai/our-free", input_cost_per_token=0, output_cost_per_token=0),
            entry("unpriced", "openai/our-unpriced"),
            entry("half-priced", "openai/our-half-priced", input_cost_per_token=0.001),
            entry("local-1", "openai/our-local"),
            entry("local-priced", "openai/our-local-priced", **PRICES),
            entry("any/*", "openai/*"),
            entry("astray", "openai/our-astray", **PRICES, api_base=other_mock.openai_url),
            entry("astray-by-name", "openai/our-astray", **PRICES, api_base=other_mock.url.replace(HOST, "localhost")),
            entry("claude-*", "anthropic/claude-*"),
        ],
        "router_settings": {"num_retries": 0, "fallbacks": [{"flaky": ["dear"]}]},
        "litellm_settings": {
            "callbacks": "holdkeeper.llm.litellm.hook",
            "cache": True,
            "cache_params": {"type": "local", "mode": "default_off"},
        },
        "general_settings": {
            "pass_through_endpoints": [{"path": "/listed", "target": f"{provider.url}/listed", "auth": True}]
        },
    }


@pytest.fixture(scope="module")
def other_mock():
    """Stands for the rest of the world, which the proxy must not reach."""
    with Provider() as mock:
        yield mock


@pytest.fixture(scope="module")
def proxy(postgres, fresh_template, tmp_path_factory, other_mock):
    env = {
        "HOLDKEEPER_LITELLM_BUDGETS": "user:{user_id},team:{team_id},key:{key},customer:{end_user},model:{model}",
        "HOLDKEEPER_LITELLM_UNMETERED": "local-*, /listed, /v1/images/*",
    }
    with running_proxy(postgres, fresh_template, tmp_path_factory, partial(config, other_mock), env, 2) as proxy:
        for prefix in ("user:", "team:", "key:", "customer:", "model:"):
            proxy.ledger.set_default(prefix, cap=1_000_000)
        yield proxy


@pytest.fixture
def ledger(proxy):
    return proxy.ledger


@pytest.fixture
def provider(proxy):
    return proxy.provider


@pytest.fixture
def caller(proxy):
    yield from Caller.for_one_test(proxy)


def message(response):
    return response.json()["error"]["message"]


@pytest.mark.parametrize("model", ["astray", "astray-by-name"])
def test_the_tests_proxy_reaches_no_other_address_whatever_its_config_says(caller, proxy, other_mock, model):
    assert caller.call("chat", model, expect=None).is_error
    assert proxy.take_strays() and not other_mock.requests


@WHOLE_AND_STREAMED
@pytest.mark.parametrize(("kind", "model"), NATIVE + TRANSLATED)
def test_each_route_has_one_hold_and_settles_at_the_operators_prices(caller, provider, kind, model, stream):
    provider.script(Reply(usage=Usage(input=100, output=20, cached=30, reasoning=4)))
    assert "world." in caller.call(kind, model, stream=stream).text
    assert caller.charges() == [Decimal("0.113")]
    [(metadata, also)] = caller.holds("metadata, also")
    assert metadata == {"model": model}
    assert set(also) == {caller.team, f"key:{hashlib.sha256(caller.key.encode()).hexdigest()}", f"model:{model}"}


def test_what_claude_code_sends_goes_through(caller, proxy, provider, ledger):
    end_user = json.dumps({"device_id": "d" * 64, "account_uuid": str(uuid4()), "session_id": str(uuid4())})
    fields = {
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        "tools": [{"name": "Bash", "input_schema": {"type": "object"}}],
        "thinking": {"type": "enabled", "budget_tokens": 31_999},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "metadata": {"user_id": end_user},
    }
    caller.call("/v1/messages?beta=true", "claude-sonnet-4-5", stream=True, max_tokens=32_000, **fields)
    provider.script(Reply(body={"input_tokens": 3}))
    assert caller.call("/v1/messages/count_tokens", "claude", max_tokens=None).json()["input_tokens"] == 3
    assert proxy.http.get("/v1/models", headers={"authorization": f"Bearer {caller.key}"}).is_success
    assert caller.charges() == [Decimal("0.000105")] == [ledger.balance(f"customer:{end_user}").spent]


def test_extra_body_can_carry_metadata(caller):
    caller.call("chat", "gpt", extra_body={"metadata": {"team": "a"}})
    assert caller.charges() == [COST]


def test_the_calls_of_an_emulated_file_search_count_under_the_models_one_name(caller):
    search = {"tools": [{"type": "file_search", "vector_store_ids": []}], "max_tool_calls": 1, "drop_params": True}
    caller.call("responses", "claude-sonnet-4-5", **search)
    assert caller.charges() == [0, Decimal("0.000105")]
    assert caller.holds("metadata") == [({"model": "anthropic/claude-sonnet-4-5"},)] * 2


def test_embeddings_are_charged(caller):
    caller.call("embeddings", "embedder")
    assert caller.charges() == [Decimal("0.01")]
    assert caller.holds("metadata") == [({"model": "embedder"},)]


def test_a_model_under_a_wildcard_has_litellms_own_price(caller):
    response = caller.call("chat", "any/gpt-4o-mini")
    assert caller.charges() == [round(Decimal(response.headers["x-litellm-response-cost"]), 12)] != [0]
    assert caller.holds("metadata") == [({"model": "openai/gpt-4o-mini"},)]


@pytest.mark.parametrize(
    ("kind", "fields", "least", "most"),
    [
        ("chat", {}, 2, 4),
        ("chat", {"n": 3}, 6, 8),
        ("chat", {"max_tokens": None}, 4, 6),
        ("chat", {"max_tokens": 0}, 4, 6),
        ("chat", {"extra_body": {"n": 2}}, 4, 6),
        ("responses", {"max_output_tokens": None, "max_tokens": 1}, 4, 6),
        ("responses", {"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "f"}]}]}, 32, 32),
    ],
)
def test_the_hold_is_for_the_worst_case(caller, ledger, kind, fields, least, most):
    ledger.set_budget(caller.user, cap=least - Decimal("0.01"))
    caller.call(kind, "sized", **fields, expect=402)
    ledger.set_budget(caller.user, cap=most)
    caller.call(kind, "sized", **fields)
    assert caller.charges() == [COST]


def test_the_hold_allows_for_writing_to_the_cache(caller, provider):
    text = {"type": "text", "text": "x" * 20_000, "cache_control": {"type": "ephemeral"}}
    provider.script(Reply(usage=Usage(input=20_000, output=1000, cache_write=20_000)))
    caller.call("messages", "claude", system=[text])
    assert caller.charges() == [27] and caller.holds("amount")[0][0] >= 27


def test_a_request_that_nothing_limits_is_refused(caller, provider):
    assert "Set max_tokens" in message(caller.call("chat", "gpt", max_tokens=None, expect=402))
    assert "`background`" in message(caller.call("responses", "gpt", background=True, expect=402))
    assert "whole number" in message(caller.call("chat", "gpt", n=-1, expect=400))
    assert not provider.requests


@WHOLE_AND_STREAMED
@pytest.mark.parametrize(("kind", "model"), [*NATIVE, ("embeddings", "embedder")])
def test_a_refusal_is_a_402_that_names_the_budget(caller, provider, ledger, kind, model, stream):
    ledger.set_budget(caller.team, cap=0)
    assert caller.team in message(caller.call(kind, model, stream=stream, expect=402))
    assert not provider.requests and caller.charges() == []


def test_the_sdks_raise_a_refusal_at_once_and_it_is_counted_once(caller, proxy, ledger):
    ledger.set_budget(caller.user, mode="blocked")
    options = {"api_key": caller.key, "base_url": proxy.http.base_url, "http_client": proxy.http}
    request = caller.request("chat", "flaky")["json"] | {"extra_body": {"num_retries": 2}}
    for create in (openai.OpenAI(**options).chat.completions.create, anthropic.Anthropic(**options).messages.create):
        with pytest.raises((openai.APIStatusError, anthropic.APIStatusError), match="blocked") as refusal:
            create(**request)
        assert refusal.value.status_code == 402
    assert sql(proxy.url, "SELECT refused FROM holdkeeper.refusals WHERE tenant = %s", caller.user) == [(2,)]


def test_one_users_refusals_do_not_rest_a_model_for_the_others(caller, proxy, provider, ledger):
    refused = Caller(proxy)
    ledger.set_budget(refused.user, cap=10)
    for _ in range(6):
        provider.script(Reply(status=400))
        refused.call("chat", "gpt", fallbacks=["pair"], expect=402)
        refused.call("chat", "pair", expect=402)
    caller.call("chat", "pair")


def test_50_calls_at_once_against_a_cap_that_fits_5(caller, provider, ledger):
    caller.call("chat", "gpt")
    [(worst_case,)] = caller.holds("amount")
    ledger.set_budget(caller.user, cap=COST + 5 * worst_case)
    provider.default = reply = Reply(wait_at=0)
    with ThreadPoolExecutor(50) as pool:
        calls = [pool.submit(caller.call, "chat", "gpt", stream=n % 2 == 0, expect=None) for n in range(50)]
        try:
            wait_until(lambda: sum(call.done() for call in calls) >= 45, 60)
        finally:
            reply.go_on()
    assert sorted(call.result().status_code for call in calls) == [200] * 5 + [402] * 45
    assert caller.charges() == [COST] * 6


@pytest.mark.parametrize(("kind", "model"), [*NATIVE, ("embeddings", "embedder")])
def test_a_failure_is_charged_nothing(caller, provider, kind, model):
    provider.default = Reply(status=500)
    caller.call(kind, model, expect=500)
    assert caller.charges() == [0]


def test_a_bad_key_gets_no_hold(caller):
    caller.call("chat", "gpt", headers={"authorization": "Bearer wrong"}, expect=401)
    assert caller.charges() == []


def test_a_retry_that_succeeds_is_charged_once(caller, provider):
    provider.script(Reply(status=500))
    caller.call("chat", "claude", num_retries=1)
    assert caller.charges() == [0, COST]


@WHOLE_AND_STREAMED
@pytest.mark.parametrize("kind", ["chat", "responses", "messages"])
def test_a_fallback_counts_against_the_model_that_answered(caller, provider, kind, stream):
    provider.script(Reply(status=500))
    caller.call(kind, "flaky", stream=stream)
    assert caller.charges() == [0, 10 * COST]
    assert caller.holds("metadata ->> 'model', 'model:dear' = ANY (also)") == [("flaky", False), ("dear", True)]


@pytest.mark.parametrize("kind", ["chat", "responses", "messages"])
def test_a_fallback_can_take_over_a_stream_that_drops_before_its_text(caller, provider, kind):
    provider.script(Reply(frames=[], drop_at=0))
    assert "world." in caller.call(kind, "flaky", stream=True).text
    assert caller.charges() == [0, 10 * COST]


@WHOLE_AND_STREAMED
@pytest.mark.parametrize("kind", ["chat", "responses", "messages"])
def test_a_fallback_with_no_room_or_no_price_is_refused(caller, provider, ledger, kind, stream):
    provider.default = Reply(status=500)
    ledger.set_budget(caller.user, cap=10)
    assert caller.user in message(caller.call(kind, "flaky", stream=stream, expect=402))
    assert "no price" in message(caller.call(kind, "claude", stream=stream, fallbacks=["unpriced"], expect=402))
    assert len(provider.requests) == 2 and caller.charges() == [0, 0]


def test_a_fallback_that_is_refused_gives_way_to_the_next(caller, provider):
    provider.script(Reply(status=500))
    caller.call("chat", "claude", fallbacks=["unpriced", "gpt"])
    assert caller.charges() == [0, COST]


@pytest.mark.parametrize(("kind", "model"), NATIVE + TRANSLATED)
def test_a_stream_that_the_provider_drops_is_charged_what_flowed(caller, provider, kind, model):
    reply = provider.script(Reply([*LONG_TEXT, "END"], Usage(output=5000), wait_at=21, drop_at=21))
    with caller.stream(kind, model) as response:
        rest = read_until(response, "END")
        reply.go_on()
        assert "error" in "".join(rest)
    [charge] = caller.charges()
    assert Decimal("0.2") < charge < Decimal("0.23")


@pytest.mark.parametrize(("kind", "model"), [("chat", "gpt"), ("messages", "claude"), *TRANSLATED])
def test_a_stream_that_the_client_leaves_is_charged_what_flowed(caller, provider, kind, model):
    provider.script(Reply([*LONG_TEXT, "END"], Usage(output=5000), wait_at=21))
    with caller.stream(kind, model) as response:
        read_until(response, "END")
    [charge] = caller.charges()
    assert Decimal("0.2") < charge < Decimal("0.23")


def test_a_stream_that_litellm_reads_on_keeps_its_hold_and_is_charged_whole(caller, provider):
    reply = provider.script(Reply(wait_at=1))
    with caller.stream("responses", "gpt") as response:
        read_until(response, "Hello")
    wait_until(lambda: caller.holds("charged") != [(0,)], what="a renewal")
    assert caller.holds("state") == [("held",)]
    reply.go_on()
    assert caller.charges() == [COST]


def test_a_whole_answer_is_charged_though_the_client_has_left(caller, provider):
    reply = provider.script(Reply(wait_at=0))
    with caller.connection("chat", "gpt"):
        provider.wait_until_waiting()
    reply.go_on()
    assert caller.charges() == [COST]


@WHOLE_AND_STREAMED
@pytest.mark.parametrize(("kind", "model"), NATIVE)
def test_a_cache_hit_is_charged_nothing(caller, provider, kind, model, stream):
    cache = {"use-cache": True, "namespace": uuid4().hex}

    def is_hit():  # Each worker has its own cache, and fills it after it has answered.
        asked = len(provider.requests)
        assert "world." in caller.call(kind, model, stream=stream, cache=cache).text
        return len(provider.requests) == asked

    wait_until(is_hit, 10)
    assert caller.charges() == [COST] * len(provider.requests) + [0]


def test_an_answer_that_litellm_rejects_is_charged(caller, provider):
    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "object"}}}
    caller.call(
        "chat", "gpt", response_format=schema, enable_json_schema_validation=True, fallbacks=["pair"], expect=500
    )
    assert caller.charges() == [COST, 10 * COST]


@WHOLE_AND_STREAMED
@pytest.mark.parametrize("usage", [None, Usage(0, 0), Usage(10, 0)], ids=["none", "zero", "zero-out"])
@pytest.mark.parametrize(("kind", "model"), NATIVE)
def test_a_missing_or_impossible_usage_gives_way_to_an_estimate(caller, provider, kind, model, usage, stream):
    provider.script(Reply(LONG_TEXT, usage))
    assert caller.call(kind, model, stream=stream).text.count("four!") >= 20
    [charge] = caller.charges()
    assert Decimal("0.2") < charge < Decimal("0.23")


def test_embeddings_with_a_usage_of_0_are_estimated(caller, provider):
    provider.script(Reply(usage=Usage(0, 0)))
    caller.call("embeddings", "embedder", input="x" * 398)
    assert caller.charges() == [Decimal("0.1")]


@WHOLE_AND_STREAMED
def test_more_cached_tokens_than_prompt_tokens_get_a_sensible_charge(caller, provider, stream):
    provider.script(Reply(usage=Usage(input=10, output=5, cached=100)))
    assert "world." in caller.call("chat", "gpt", stream=stream).text
    [charge] = caller.charges()
    assert Decimal("0.011") <= charge <= Decimal("0.03")


def test_a_usage_chunk_with_null_choices_is_charged(caller, provider):
    text = {"id": "c", "choices": [{"index": 0, "delta": {"content": "Hello"}, "finish_reason": "stop"}]}
    usage = {"id": "c", "choices": None, "usage": {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}}
    provider.script(Reply(frames=[text, usage, "[DONE]"]))
    answer = caller.call("chat", "gpt", stream=True).text
    assert "Hello" in answer and "error" not in answer
    assert caller.charges() == [COST]


@pytest.mark.parametrize("model", ["unpriced", "half-priced", "any/never-heard-of"])
def test_a_model_with_no_price_is_refused(caller, provider, model):
    assert "HOLDKEEPER_LITELLM_UNMETERED" in message(caller.call("chat", model, expect=402))
    assert not provider.requests


def test_a_free_or_listed_model_takes_no_hold_unless_it_has_a_price(caller):
    for model in ("free", "local-1", "local-priced"):
        caller.call("chat", model, stream=True)
    assert caller.charges() == [COST]


@pytest.mark.parametrize(
    "path",
    [
        "/anthropic/v1/messages",
        "/openai_passthrough/v1/chat/completions",
        "/v1/completions",
        "/v1/audio/speech",
        "/v1/responses/compact",
        "/v1beta/models/gpt:generateContent",
        "/queue/chat/completions",
        "/v1/threads/thread_1/runs",
        "/v1/rag/query",
        "/usage/ai/chat",
    ],
)
def test_another_route_that_may_cost_money_is_refused(caller, provider, path):
    refusal = caller.call(path, "gpt", prompt="Hi", input="Hi", voice="alloy", expect=402)
    assert "HOLDKEEPER_LITELLM_UNMETERED" in refusal.text
    assert not provider.requests


def test_listed_and_free_routes_go_through(caller, proxy, provider):
    caller.call("/listed", "gpt")
    provider.script(Reply(body={"created": 1, "data": [{"b64_json": ""}]}))
    caller.call("/v1/images/generations", "any/gpt-image-1", prompt="Hi", messages=None, max_tokens=None)
    response_id = caller.call("responses", "free").json()["id"]
    headers = {"authorization": f"Bearer {caller.key}"}
    assert proxy.http.get(f"/v1/responses/{response_id}/input_items", headers=headers).status_code == 200
    assert len(provider.requests) == 4 and caller.charges() == []


def test_a_name_is_text(caller, ledger):
    name = "a,team:{team_id} {model}' \\1"
    caller.call("chat", "gpt", user=name)
    assert caller.charges() == [COST] == [ledger.balance(f"customer:{name}").spent]
    assert "255" in message(caller.call("chat", "gpt", user="x" * 300, expect=400))


@WHOLE_AND_STREAMED
@pytest.mark.parametrize(("kind", "model"), NATIVE)
def test_what_a_client_sends_chooses_no_budget_and_lowers_no_charge(caller, kind, model, stream):
    metadata = {
        "user_api_key_user_id": "other",
        "user_api_key_team_id": "other",
        "deployment_model_name": "free",
        "model_group": "free",
        "model_info": {"id": "other", "base_model": "gpt-4o-mini"},
    }
    fields = {"metadata": metadata, "litellm_metadata": metadata, "no-log": True, "mock_response": "Mocked"}
    fields |= {"litellm_disabled_callbacks": ["hook"], "callbacks": [], "base_model": "gpt-4o-mini"}
    if stream and kind == "chat":
        fields["stream_options"] = {"include_usage": False}
    headers = {"x-litellm-disable-callbacks": "hook,Hook,holdkeeper.llm.litellm.hook"}
    assert "world." in caller.call(kind, model, headers, stream=stream, **fields).text
    assert caller.charges() == [COST]
    assert caller.holds("metadata") == [({"model": model},)]


@pytest.mark.parametrize("prefix", ["sk-", ""], ids=["hashed by LiteLLM", "left as it was sent"])
def test_a_keys_budget_is_named_by_its_hash_whatever_the_headers_say(caller, ledger, prefix):
    caller.key = prefix + caller.key
    digest = hashlib.sha256(caller.key.encode()).hexdigest()
    caller.call("chat", "gpt", {"x-extra": digest})
    wait_until(lambda: ledger.balance(f"key:{digest}").spent == COST)


def test_a_model_that_is_called_by_its_id_counts_under_its_name(caller):
    caller.call("chat", "gpt-id")
    assert caller.holds("metadata") == [({"model": "gpt"},)]


@pytest.mark.parametrize(
    "fields",
    [
        {"input_cost_per_token": 0, "output_cost_per_token": 0},
        {"model_info": {"id": "other"}},
        {"custom_llm_provider": "openai"},
        {"cache_hit": True},
        {"response_cost": 0},
        {"has_dispatched_final_stream_success": True},
        {"standard_callback_dynamic_params": True},
        {"additional_drop_params": ["max_tokens"]},
        {"extra_body": {"model": "our-dear"}},
        {"extra_body": {"stream_options": {"include_usage": False}}},
        {"fallbacks": [{"model": "dear", "litellm_logging_obj": None}]},
        {"fallbacks": [{"model": "dear"}, {"proxy_server_request": ["x"]}]},
        {"router_settings_override": {"fallbacks": [{"model": "dear", "base_model": "gpt-4o-mini"}]}},
        {"model": "claude,dear"},
        {"model_id": "other"},
        {"stream": 1},
        {"extra_body": {"messages": []}},
        {"max_tokens": None, "model": "sized", "extra_body": {"max_tokens": 1}},
        {"extra_body": "{}"},
    ],
    ids=json.dumps,
)
def test_a_field_that_could_lower_the_charge_is_refused(caller, provider, fields):
    assert caller.call("chat", **{"model": "claude", "stream": True} | fields, expect=None).is_error
    assert not provider.requests


def test_a_client_cannot_share_or_close_a_hold_and_no_handle_leaks(caller, proxy, provider):
    other, same_id = Caller(proxy), {"x-litellm-call-id": "shared"}
    reply = provider.script(Reply(wait_at=1))
    with caller.stream("chat", "gpt", same_id) as response:
        rest = read_until(response, "Hello")
        [(hold_id, reference)] = caller.holds("hold_id, reference")
        guesses = {"holdkeeper": hold_id.hex, "hold_id": str(hold_id), "reference": reference}
        fields = {"litellm_call_id": "shared", "metadata": guesses, "proxy_server_request": guesses}
        for _ in range(3):  # so that both workers are likely to get some
            for client in (caller, other):
                provider.script(Reply(), Reply(status=500))
                client.call("chat", "claude", same_id, stream=True, **fields)
                client.call("chat", "claude", same_id, **fields, expect=500)
            other.call("chat", "gpt", same_id | {"authorization": "Bearer wrong"}, **fields, expect=401)
        assert other.charges() == [COST, 0] * 3
        assert caller.holds("state")[0] == ("held",)
        reply.go_on()
        seen = f"{response.headers} {list(rest)} {provider.requests[0]}"
    assert caller.charges() == [COST, *[COST, 0] * 3]
    assert not any(handle in seen for handle in ("holdkeeper", hold_id.hex, str(hold_id), reference))


def test_an_outage_is_a_503_and_then_the_proxy_carries_on(caller, proxy, provider):
    with proxy.outage():
        refusals = [caller.call(kind, "flaky", expect=503) for kind in ("chat", "messages")]
    assert not any(str(proxy.network.port) in message(refusal) for refusal in refusals)
    assert not provider.requests
    wait_until(lambda: caller.call("chat", "gpt", expect=None).is_success)
    assert caller.charges() == [COST]


def test_a_proxy_that_is_stopped_in_an_outage_waits_to_send_its_costs(caller, proxy, provider):
    reply = provider.script(Reply(wait_at=1))
    with caller.stream("chat", "gpt") as response:
        rest = read_until(response, "Hello")
        with proxy.outage():
            reply.go_on()
            assert "world." in "".join(rest)
            proxy.process.send_signal(signal.SIGTERM)
            proxy.wait_for_log("Waiting for application shutdown", 2)
            tries = proxy.network.accepted
            wait_until(lambda: proxy.network.accepted >= tries + 3, what="more tries to connect")
    proxy.process.wait(60)
    assert caller.holds("state, net_cost") == [("reconciled", COST)]
