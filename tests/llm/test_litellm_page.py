"""LiteLLM's real proxy, set up as docs/litellm.md says, with one worker. The last test kills it."""

import shlex
from decimal import Decimal

import httpx2
import pytest
import yaml
from support import holdkeeper, wait_until
from support.books import expire
from support.litellm_proxy import Caller, read_until, running_proxy
from support.pages import code_blocks
from support.provider import Reply, Usage

pytestmark = pytest.mark.xdist_group("litellm")

BLOCKS = dict(code_blocks("docs/litellm.md"))
COST = Decimal("0.00002")  # of the mock's usual 10 tokens in and 5 out, on the model in-house


@pytest.fixture(scope="module")
def proxy(postgres, fresh_template, tmp_path_factory):
    config = yaml.safe_load(BLOCKS["yaml"]) | {"general_settings": {"cancel_on_disconnect": True}}
    env = {"HOLDKEEPER_ON_OUTAGE": "allow", "HOLDKEEPER_LITELLM_DEADLINE": "15s"}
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
