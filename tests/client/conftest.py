from contextlib import ExitStack

import pytest
from support import Proxy
from support.clients import Awaited, running_loop

from holdkeeper import AsyncLedger, Ledger


@pytest.fixture
def url(url):
    """With the budget "acme", whose cap is 100."""
    with Ledger(url) as ledger:
        ledger.set_budget("acme", cap=100)
    return url


@pytest.fixture
def proxy(url):
    with Proxy(url) as opened:
        yield opened


@pytest.fixture(params=["Ledger", "AsyncLedger"])
def connect(request, url, proxy):
    """Makes each client in turn, with blocking calls, and closes it after the test, while `proxy` is still there."""
    with ExitStack() as stack:

        def make(url=url, **options):
            if request.param == "Ledger":
                return stack.enter_context(Ledger(url, **options))
            loop = stack.enter_context(running_loop())
            return stack.enter_context(Awaited(AsyncLedger(url, **options), loop))

        yield make


@pytest.fixture
def ledger(connect):
    return connect()
