"""LiteLLM's real proxy, from its own environment, in front of the mock provider."""

import json
import os
import signal
import subprocess
import sys
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from uuid import uuid4

import httpx2
import pytest
import yaml

from holdkeeper import Ledger
from holdkeeper.local.folder import HOST, free_port
from support.books import problems
from support.commands import environment
from support.databases import sql
from support.provider import Provider
from support.proxy import Proxy
from support.waiting import wait_until

LITELLM = Path(f"{sys.prefix}-litellm/bin/litellm")

# Without a database of its own, LiteLLM has no keys. These are "USER/TEAM", and either may be empty.
AUTH = """
from litellm.proxy._types import ProxyException, UserAPIKeyAuth

async def authenticate(request, api_key):
    if "/" not in api_key:
        raise ProxyException("No such key.", "auth_error", None, 401)
    user, team = api_key.split("/")
    return UserAPIKeyAuth(api_key=api_key, user_id=user or None, team_id=team or None)
"""
OFFLINE = {
    **{f"LITELLM_LOCAL_{name}": "True" for name in ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "BLOG_POSTS")},
    **{f"LITELLM_LOCAL_{name}": "True" for name in ("AUTOROUTER_PRESETS", "POLICY_TEMPLATES")},
    "LITELLM_TELEMETRY_DISABLED": "true",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LITELLM_MODE": "PRODUCTION",  # or it would read a developer's .env
}
PATHS = {
    "chat": "/v1/chat/completions",
    "responses": "/v1/responses",
    "messages": "/v1/messages",
    "embeddings": "/v1/embeddings",
}


@contextmanager
def running_proxy(postgres, template, tmp_path_factory, config_for, env, workers=1):
    """With a new database and a new provider. `config_for(provider)` returns the proxy's configuration."""
    if not LITELLM.exists():
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(f"{LITELLM} is missing: `make test` installs it")
    url, folder = postgres.create_database(template), tmp_path_factory.mktemp("litellm")
    with Provider() as provider, Proxy(url) as network, Ledger(url, timeout=60) as ledger:
        proxy = LiteLlmProxy(url, ledger, network, provider)
        with proxy.http:
            proxy.start(config_for(provider), folder, env, workers)
            try:
                proxy.wait_for_log("Application startup complete", workers)
                wait_until(proxy.is_listening)
                yield proxy
            finally:
                proxy.kill()
    assert not problems(url)
    postgres.drop_database(url)


class LiteLlmProxy:
    def __init__(self, url, ledger, network, provider):
        """`network` stands between the proxy and the database at `url`."""
        self.url, self.ledger, self.network, self.provider, self.port = url, ledger, network, provider, free_port()
        self.http = httpx2.Client(base_url=f"http://{HOST}:{self.port}", trust_env=False, timeout=90)

    def start(self, config, folder, env, workers):
        config.setdefault("general_settings", {}).update(custom_auth="auth.authenticate", master_key=f"sk-{uuid4()}")
        config["litellm_settings"]["disable_hf_tokenizer_download"] = True
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
        (folder / "auth.py").write_text(AUTH)
        self.log, provider = folder / "log", self.provider
        # Gunicorn forks its workers, which spares each its own slow import of LiteLLM.
        options = ["--run_gunicorn", "--num_workers", str(workers)] if workers > 1 else []
        mock = {"OPENAI_API_BASE": provider.openai_url, "OPENAI_BASE_URL": provider.openai_url}
        mock |= {"ANTHROPIC_API_BASE": provider.url, "OPENAI_API_KEY": "mock", "ANTHROPIC_API_KEY": "mock"}
        # Whatever else it might ask for ends at the mock too.
        mock |= {"https_proxy": provider.url, "no_proxy": HOST, "AIOHTTP_TRUST_ENV": "True"}
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [LITELLM, "--config", "config.yaml", "--host", HOST, "--port", str(self.port), *options],
                env=environment(None, OFFLINE | mock | {"HOLDKEEPER_DATABASE_URL": self.network.url} | env),
                cwd=folder,
                stdout=log,
                stderr=log,
                process_group=0,
            )

    @contextmanager
    def outage(self):
        self.network.refuse()
        self.network.drop_connections()
        try:
            yield
        finally:
            self.network.heal()

    def wait_for_log(self, text, count=1):
        def is_logged():
            has_ended, log = self.process.poll() is not None, self.log.read_text()
            assert log.count(text) >= count or not has_ended, log[-5000:]
            return log.count(text) >= count

        wait_until(is_logged, 170, text)

    def is_listening(self):
        with suppress(httpx2.ConnectError):
            return self.http.get("/health/liveliness").is_success

    def kill(self):
        if self.process.returncode is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


class Caller:
    """A new user of the proxy, in a new team."""

    def __init__(self, proxy):
        self.proxy, name = proxy, uuid4().hex
        self.key, self.user, self.team = f"{name}/{name}", f"user:{name}", f"team:{name}"

    @classmethod
    def for_one_test(cls, proxy):
        """A fixture's body. The test must leave no hold open."""
        caller = cls(proxy)
        yield caller
        proxy.provider.reset()
        caller.charges()

    def request(self, kind, model, headers=None, **fields):
        prompt = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1000}
        body = {"responses": {"input": "Hi", "max_output_tokens": 1000}, "embeddings": {"input": "Hi"}}.get(
            kind, prompt
        )
        body = {name: value for name, value in (body | {"model": model} | fields).items() if value is not None}
        headers = {"authorization": f"Bearer {self.key}"} | (headers or {})
        return {"method": "POST", "url": PATHS.get(kind, kind), "json": body, "headers": headers}

    def call(self, *args, expect=200, **fields):
        response = self.proxy.http.request(**self.request(*args, **fields))
        assert expect in (None, response.status_code), response.text
        return response

    def stream(self, *args, **fields):
        return self.proxy.http.stream(**self.request(*args, stream=True, **fields))

    @contextmanager
    def connection(self, *args, **fields):
        """Send a request, read nothing, and leave at the end of the `with`."""
        request = self.request(*args, **fields)
        with closing(HTTPConnection(HOST, self.proxy.port)) as connection:
            headers = request["headers"] | {"content-type": "application/json"}
            connection.request("POST", request["url"], json.dumps(request["json"]), headers)
            yield

    def holds(self, columns):
        query = f"SELECT {columns} FROM holdkeeper.holds WHERE tenant = %s ORDER BY held_at"
        return sql(self.proxy.url, query, self.user)

    def charges(self):
        """What each of its holds was charged, once all are closed."""
        wait_until(lambda: ("held",) not in self.holds("state"), 20, "the holds to close")
        return [cost for (cost,) in self.holds("net_cost")]


def read_until(response, text):
    """Read a stream as far as `text`. Returns its other lines; the connection closes when those are dropped."""
    lines = response.iter_lines()
    assert any(text in line for line in lines)
    return lines
