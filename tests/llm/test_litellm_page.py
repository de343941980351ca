"""LiteLLM's real proxy, set up as docs/litellm.md says, with one worker and other callbacks. The last test kills it."""

import shlex
from decimal import Decimal

import httpx2
import pytest
import yaml
from support import holdkeeper, provider_formats, wait_until
from support.books import expire
from support.litellm_proxy import Caller, read_until, running_proxy
from support.pages import code_blocks
from support.provider import Reply, Usage

pytestmark = pytest.mark.xdist_group("litellm")

BLOCKS = dict(code_blocks("docs/litellm.md"))
COST = Decimal("0.00002")  # of the mock's usual 10 tokens in and 5 out, on the model in-house


@pytest.fixture(scope="module")
def proxy(postgres, fresh_template, tmp_path_factory):
    config = yaml.safe_load(BLOCKS["yaml"])
    in_house, settings = config["model_list"][1], config["litellm_settings"]
    claude = in_house["litellm_params"] | {"model": "anthropic/our-claude", "cache_read_input_token_cost": 1e-7}
    config["model_list"].append({"model_name": "claude", "litellm_params": claude})
    config["general_settings"] = {"cancel_on_disconnect": True, "always_include_stream_usage": True}
    config["router_settings"] = {"content_policy_fallbacks": [{"small": ["in-house"]}]}
    settings["callbacks"] = ["neighbours.slow_logger", settings["callbacks"], "neighbours.search"]
    settings |= {"cache": True, "cache_params": {"type": "local", "mode": "default_off"}}
    env = {"HOLDKEEPER_ON_OUTAGE": "allow", "HOLDKEEPER_LITELLM_DEADLINE": "7s"}  # just over one renewal
    with running_proxy(postgres, fresh_template, tmp_path_factory, lambda _: config, env) as proxy:
        for command in BLOCKS["sh"].splitlines():
            holdkeeper(proxy.url, *shlex.split(command)[1:])
        yield proxy


@pytest.fixture
def caller(proxy):
    yield from Caller.for_one_test(proxy)


def test_the_pages_models_are_charged_to_the_user_and_the_team(caller, proxy):
    caller.call("chat", "small", max_tokens=None)
    caller.call("chat", "in-house", max_tokens=None, stream=True, user="someone-else")
    assert caller.charges() == [Decimal("0.0000045"), COST]
    assert caller.holds("also") == [([caller.team],)] * 2
    assert proxy.ledger.balance(caller.team).spent == Decimal("0.0000245")


def test_a_name_with_no_value_is_left_out_and_with_none_the_request_is_refused(caller, proxy):
    user, team = caller.key.split("/")
    caller.call("chat", "in-house", {"authorization": f"Bearer /{team}"})
    caller.call("chat", "in-house", {"authorization": f"Bearer {user}/"})
    assert caller.charges() == [COST] and caller.holds("also") == [([],)]
    assert proxy.ledger.balance(caller.team).spent == COST
    assert "no budget" in caller.call("chat", "in-house", {"authorization": "Bearer /"}, expect=402).text
    assert len(proxy.provider.requests) == 2


def test_a_client_that_wants_no_usage_gets_none_and_still_pays_for_hidden_tokens(caller, proxy):
    proxy.provider.script(Reply(usage=Usage(input=10, output=995, reasoning=990)))
    assert "usage" not in caller.call("chat", "in-house", stream=True, stream_options={"include_usage": False}).text
    assert caller.charges() == [Decimal("0.002")]


def asks_to_search(api):
    """A reply that costs 0.0011, or 0.0002 at the price of `claude` for cached input."""
    body = provider_formats.WHOLE[api]({}, Reply(usage=Usage(input=1090, output=5, cached=1000 * (api == "messages"))))
    call = {"name": "litellm_web_search", "arguments": '{"query": "q"}'}
    if api == "chat":
        body["choices"][0]["message"]["tool_calls"] = [{"id": "t", "type": "function", "function": call}]
    elif api == "responses":
        body["output"] = [{"id": "f", "type": "function_call", "call_id": "t", **call}]
    else:
        body["content"] = [{"id": "t", "type": "tool_use", "name": call["name"], "input": {"query": "q"}}]
    return Reply(body=body)


SEARCH_TOOLS = {
    "chat": [{"type": "function", "function": {"name": "litellm_web_search", "parameters": {}}}],
    "responses": [{"type": "function", "name": "litellm_web_search", "parameters": {}}],
    "messages": [{"name": name, "input_schema": {"type": "object"}} for name in ("litellm_web_search", "other")],
}


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    ("kind", "model", "api", "first_cost"),
    [
        ("chat", "in-house", "chat", "0.0011"),
        ("responses", "in-house", "responses", "0.0011"),
        ("messages", "in-house", "responses", "0.0011"),
        ("messages", "claude", "messages", "0.0002"),
        ("chat", "claude", "messages", "0.0002"),
    ],
)
def test_each_call_in_a_tool_loop_of_litellms_own_is_charged(caller, proxy, kind, model, api, first_cost, stream):
    proxy.provider.script(asks_to_search(api))
    assert "world." in caller.call(kind, model, stream=stream, tools=SEARCH_TOOLS[kind]).text
    assert caller.charges() == [Decimal(first_cost), COST]
    assert caller.holds("metadata") == [({"model": model},)] * 2


def test_a_tool_loop_whose_second_call_fails_leaves_no_hold_open(caller, proxy):
    proxy.provider.script(asks_to_search("messages"), Reply(status=400))
    caller.call("messages", "claude", tools=SEARCH_TOOLS["messages"], expect=None)
    wait_until(lambda: caller.holds("state") == [("reconciled",), ("refunded",)], 5)
    assert caller.charges() == [Decimal("0.0002"), 0]


def test_a_whole_answer_that_litellm_makes_into_a_stream_is_charged_by_its_usage(caller):
    caller.call("messages", "claude", stream=True, tools=SEARCH_TOOLS["messages"])
    assert caller.charges() == [COST]


def test_a_cache_hit_that_is_logged_late_does_not_make_its_fallback_free(caller, proxy):
    blocked = provider_formats.chat({}, Reply())
    blocked["choices"][0]["finish_reason"] = "content_filter"
    proxy.provider.script(Reply(body=blocked))
    caller.call("chat", "small", cache={"use-cache": True}, disable_fallbacks=True, expect=None)
    caller.charges()
    reply = proxy.provider.script(Reply(wait_at=0))
    with caller.connection("chat", "small", cache={"use-cache": True}):
        proxy.wait_for_log("A cache hit is logged")
        reply.go_on()
        wait_until(lambda: caller.charges()[1:] == [0, COST], 10)


def test_a_call_that_is_cancelled_when_its_client_leaves_is_charged_only_its_input(caller, proxy):
    proxy.provider.script(Reply(wait_at=0))
    with caller.connection("chat", "in-house"):
        proxy.provider.wait_until_waiting()
    [charge] = caller.charges()
    assert 0 < charge < COST


def test_a_silent_call_loses_its_hold_at_the_deadline_and_its_late_cost_counts(caller, proxy):
    reply = proxy.provider.script(Reply(wait_at=0))
    with caller.connection("chat", "in-house"):
        proxy.provider.wait_until_waiting()
        wait_until(lambda: caller.holds("state") == [("refunded",)], 60)
        reply.go_on()
        wait_until(lambda: caller.charges() == [COST])


def test_in_an_outage_calls_run_unreserved_and_are_charged_afterwards(caller, proxy):
    with proxy.outage():
        for stream in (False, True):
            assert "world." in caller.call("chat", "in-house", stream=stream).text
    wait_until(lambda: [proxy.ledger.balance(name).spent for name in (caller.user, caller.team)] == [2 * COST] * 2, 60)


def test_a_proxy_that_is_killed_in_mid_stream_has_charged_what_flowed(caller, proxy):
    proxy.provider.script(Reply(["four" * 1000, "END"], Usage(output=3000), wait_at=2))
    with caller.stream("chat", "in-house") as response:
        rest = read_until(response, "END")
        wait_until(lambda: caller.holds("charged")[0][0] > Decimal("0.002"))
        proxy.kill()
        with pytest.raises(httpx2.TransportError):
            list(rest)
    [(hold_id,)] = caller.holds("hold_id")
    expire(proxy.ledger, proxy.ledger.get(hold_id))
    [charge] = caller.charges()
    assert Decimal("0.002") < charge < Decimal("0.0021")
