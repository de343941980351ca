"""The providers' own SDKs on a metered client, pointed at the mock provider. They are imported only when used."""

import asyncio
import inspect
import os
from contextlib import suppress
from uuid import uuid4

import pytest

from support.databases import sql
from support.waiting import wait_until

# The SDKs take seconds to import, so one worker runs all the tests that need them.
one_worker = pytest.mark.xdist_group("sdks")

PROMPT = [{"role": "user", "content": "Hi"}]
REQUESTS = {
    "chat": {"model": "gpt-4o", "messages": PROMPT},
    "responses": {"model": "gpt-4o", "input": PROMPT},
    "embeddings": {"model": "text-embedding-3-small", "input": "Hi"},
    "messages": {"model": "claude-haiku-4-5", "messages": PROMPT, "max_tokens": 1000},
}


def keep_to_loopback(monkeypatch):
    for name in list(os.environ):
        if name.upper().startswith(("OPENAI_", "ANTHROPIC_", "AZURE_")) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)


class Account:
    """A new budget, which counts against a new team."""

    def __init__(self, url, ledger):
        self.url, self.ledger = url, ledger
        self.tenant, self.team = f"user:{uuid4()}", f"team:{uuid4()}"
        ledger.set_budget(self.team, cap=1000)
        ledger.set_budget(self.tenant, cap=1000)

    def holds(self):
        query = "SELECT id FROM cost_ledger_hold WHERE tenant_id = %s ORDER BY created_at"
        return [self.ledger.get(hold_id) for (hold_id,) in sql(self.url, query, self.tenant)]

    def spent(self):
        """What both budgets have spent. No hold may be open."""
        own, team = self.ledger.balance(self.tenant), self.ledger.balance(self.team)
        assert (own.held, team.held, team.spent) == (0, 0, own.spent)
        assert all(hold.state != "held" for hold in self.holds())
        return own.spent

    def spent_in_the_end(self):
        wait_until(lambda: all(hold.state != "held" for hold in self.holds()), what="every hold to close")
        return self.spent()


class Sdks:
    """Both SDKs on one HTTP client, with blocking calls. Given a `loop`, they are the async ones, and run there."""

    def __init__(self, http_client, provider, loop=None, **options):
        import anthropic
        import openai

        self.http_client, self._loop = http_client, loop
        options = {"api_key": "mock", "http_client": http_client} | options
        self.openai = (openai.AsyncOpenAI if loop else openai.OpenAI)(base_url=provider.openai_url, **options)
        self.anthropic = (anthropic.AsyncAnthropic if loop else anthropic.Anthropic)(base_url=provider.url, **options)
        self.status_errors = (openai.APIStatusError, anthropic.APIStatusError)
        self.connection_errors = (openai.APIConnectionError, anthropic.APIConnectionError)

    def wait(self, value):
        async def awaited():
            return await value

        if not inspect.isawaitable(value):
            return value
        return asyncio.run_coroutine_threadsafe(awaited(), self._loop).result()

    def begin(self, kind, **fields):
        """What `create` returns, not yet awaited."""
        routes = {"chat": self.openai.chat.completions, "messages": self.anthropic.messages}
        return (routes.get(kind) or getattr(self.openai, kind)).create(**REQUESTS[kind] | fields)

    def ask(self, kind, **fields):
        return self.wait(self.begin(kind, **fields))

    def events(self, stream):
        with suppress(StopIteration, StopAsyncIteration):
            while True:
                yield self.wait(anext(stream)) if self._loop else next(stream)

    def texts(self, stream):
        return filter(None, map(text_of, self.events(stream)))

    def answer(self, kind, stream, **fields):
        """The whole text of one call."""
        if stream:
            return "".join(self.texts(self.ask(kind, stream=True, **fields)))
        return text_of(self.ask(kind, **fields))

    def refusal(self, call, *args, **fields):
        """The status and the error of a call that must fail."""
        with pytest.raises(self.status_errors) as raised:
            self.wait(call(*args, **fields))
        return raised.value.status_code, raised.value.response.json()["error"]

    def close(self):
        self.wait(self.http_client.aclose() if self._loop else self.http_client.close())


def text_of(reply):
    match reply.to_dict(warnings=False):
        case (
            {"choices": [{"delta": {"content": text}} | {"message": {"content": text}}, *_]}
            | {"type": "response.output_text.delta", "delta": text}
            | {"output": [{"content": [{"text": text}]}, *_]}
            | {"delta": {"text": text}}
            | {"content": [{"text": text}]}
        ):
            return text
    return ""
