import secrets
from functools import cache

import pytest
from support.servers import Server, make_key

from holdkeeper import Ledger


class Site:
    """A server and its database, which tests share. Each keeps to names that begin with its own `prefix`."""

    def __init__(self, url, server, ledger):
        self.url, self.server, self.ledger = url, server, ledger
        self.key = cache(lambda can="manage", *prefixes: make_key(url, can, *prefixes))
        self.client = cache(lambda can="manage", *prefixes: server.client(self.key(can, *prefixes)))


@pytest.fixture(scope="session")
def site(postgres, fresh_template):
    url = postgres.create_database(fresh_template)
    with Server(url) as server, Ledger(url, timeout=60) as ledger:
        yield Site(url, server, ledger)
        assert [entry for entry in server.events() if entry["event"] == "request_failed"] == []
    postgres.drop_database(url)


@pytest.fixture
def prefix():
    return f"t{secrets.token_hex(4)}:"


@pytest.fixture
def api(site):
    """A client whose key can do everything."""
    return site.client()


@pytest.fixture
def tenant(site, prefix):
    """With a monthly budget of 100."""
    site.ledger.set_budget(f"{prefix}acme", cap=100)
    return f"{prefix}acme"
