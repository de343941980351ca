import shutil
import subprocess
from contextlib import ExitStack, contextmanager

import httpx
import pytest
from playwright.sync_api import sync_playwright
from support import environment, require_program, sql
from support.commands import BIN

from holdkeeper import Ledger

NAME = "support_page"


class Ui:
    """A running `holdkeeper ui`."""

    def __init__(self, process):
        self.process = process
        self.address = process.stdout.readline().strip()
        assert self.address, process.stderr.read()
        self.origin, self.token, _ = self.address.rsplit("/", 2)
        self.port = httpx.URL(self.origin).port
        self.client = httpx.Client(base_url=self.address, trust_env=False, follow_redirects=True, timeout=60)

    def get(self, path="", expect=200):
        response = self.client.get(path)
        assert response.status_code == expect, response.text
        return response.text


@contextmanager
def serving(url, *args):
    command = [BIN / "holdkeeper", "ui", *map(str, args)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment(url), text=True, **pipes) as process:
        try:
            started = Ui(process)
            with started.client:
                yield started
        finally:
            process.kill()


@pytest.fixture
def serve():
    """`serve(url, *args)` starts the command, which ends with the test."""
    with ExitStack() as stack:
        yield lambda url, *args: stack.enter_context(serving(url, *args))


@pytest.fixture
def url(postgres, fresh_template):
    """A new, migrated database. It always has the same name, so that tests can share a server."""
    sql(postgres.url, f"ALTER DATABASE {httpx.URL(postgres.create_database(fresh_template)).path[1:]} RENAME TO {NAME}")
    yield postgres.url_for(NAME)
    postgres.drop_database(postgres.url_for(NAME))


@pytest.fixture(scope="session")
def shared_ui(postgres):
    with serving(postgres.url_for(NAME)) as started:
        yield started


@pytest.fixture
def ui(shared_ui, url):
    return shared_ui


@pytest.fixture
def ledger(url):
    with Ledger(url) as ledger:
        yield ledger


# Playwright keeps an event loop running in this thread, so it must end before other modules' tests begin.
@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium-headless-shell") or require_program("chromium")  # the first is much quicker
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])


@pytest.fixture
def page(browser, ui):
    """The front page, with no JavaScript. Whatever follows must ask only this server, and break no rule of its own."""
    with browser.new_context(java_script_enabled=False) as context:
        page, requests, messages = context.new_page(), [], []
        page.on("request", lambda request: requests.append(request))
        page.on("console", lambda message: messages.append(message.text))
        page.goto(ui.address)
        yield page
        assert [request.url for request in requests if not request.url.startswith(ui.address)] == []
        assert not any(request.headers.get("referer") for request in requests)
        assert [message for message in messages if "Content Security Policy" in message] == []
        assert context.cookies() == []
