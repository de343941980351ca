"""LiteLLM's real proxy, from its own environment, in front of the mock provider."""

import json
import os
import shutil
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
from support.databases import sql
from support.provider import Provider, Reply
from support.proxy import Proxy
from support.waiting import wait_until

LITELLM = Path(f"{sys.prefix}-litellm/bin/litellm")
SITE = Path(__file__).with_name("litellm_site")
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
    with Provider() as provider, Provider() as trap, Proxy(url) as network, Ledger(url, timeout=60) as ledger:
        proxy = LiteLlmProxy(url, ledger, network, provider, trap, folder)
        with proxy.http:
            proxy.start(config_for(provider), env, workers)
            try:
                proxy.wait_for_log("Application startup complete", workers)
                wait_until(proxy.is_listening)
                yield proxy
            finally:
                proxy.kill()
    assert not proxy.take_strays()
    assert not problems(url)
    postgres.drop_database(url)


class LiteLlmProxy:
    def __init__(self, url, ledger, network, provider, trap, folder):
        """`network` stands between the proxy and the database at `url`. `trap` refuses requests for other hosts."""
        self.url, self.ledger, self.network, self.provider, self.port = url, ledger, network, provider, free_port()
        self.trap, self.folder, self.log, self.strays = trap, folder, folder / "log", folder / "strays"
        self.http = httpx2.Client(base_url=f"http://{HOST}:{self.port}", trust_env=False, timeout=90)
        trap.default = Reply(status=403)
        self.strays.touch()

    def start(self, config, env, workers):
        config.setdefault("general_settings", {}).update(custom_auth="auth.authenticate", master_key=f"sk-{uuid4()}")
        config["general_settings"]["disable_model_info_refresh"] = True
        config["litellm_settings"]["disable_hf_tokenizer_download"] = True
        (self.folder / "config.yaml").write_text(yaml.safe_dump(config))
        shutil.copytree(SITE, self.folder, dirs_exist_ok=True)
        # Gunicorn forks its workers, which spares each its own slow import of LiteLLM.
        options = ["--run_gunicorn", "--num_workers", str(workers)] if workers > 1 else []
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [LITELLM, "--config", "config.yaml", "--host", HOST, "--port", str(self.port), *options],
                env=self._environment() | env,
                cwd=self.folder,
                stdout=log,
                stderr=log,
                process_group=0,
            )

    def _environment(self):
        """It has none of a developer's keys. Native code obeys the proxy variables; `sitecustomize` checks the rest."""
        ports = (self.provider.server_port, self.trap.server_port, self.network.port)
        return OFFLINE | {
            "PATH": os.defpath,
            "HOME": str(self.folder),
            "HOLDKEEPER_DATABASE_URL": self.network.url,
            **dict.fromkeys(["OPENAI_API_BASE", "OPENAI_BASE_URL"], self.provider.openai_url),
            "ANTHROPIC_API_BASE": self.provider.url,
            **dict.fromkeys(["OPENAI_API_KEY", "ANTHROPIC_API_KEY"], "mock"),
            **dict.fromkeys(["http_proxy", "https_proxy", "all_proxy"], self.trap.url),
            "no_proxy": HOST,
            "AIOHTTP_TRUST_ENV": "True",
            "PYTHONPATH": str(self.folder),
            "TEST_ALLOWED_PORTS": " ".join(map(str, ports)),
            "TEST_STRAYS_FILE": str(self.strays),
        }

    def take_strays(self):
        """The other addresses that it has tried since the last call, all in vain."""
        strays = self.strays.read_text().splitlines() + [request.path for request in self.trap.requests]
        self.strays.write_text("")
        self.trap.requests.clear()
        return strays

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
        """A fixture's body. The test must leave no hold open, and send the proxy to no other address."""
        caller = cls(proxy)
        yield caller
        proxy.provider.reset()
        assert not proxy.take_strays()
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
