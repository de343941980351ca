import signal

import pytest
import support

from holdkeeper import Ledger
from holdkeeper.local import LocalPostgres

# A shell starts its background jobs with Ctrl-C ignored, and the programs that tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

SETTINGS = {
    "max_connections": "200",
    # In the data folder, so that a crashed server leaves nothing in /dev/shm.
    "dynamic_shared_memory_type": "mmap",
}


@pytest.fixture(scope="session")
def postgres():
    """The server that a worker's tests share. To stop or crash one, use `own_postgres`."""
    with LocalPostgres(settings=SETTINGS) as server:
        yield server


@pytest.fixture
def own_postgres():
    """A server for this test alone. `support.migrated(own_postgres.url)` gives it the schema."""
    with LocalPostgres(settings=SETTINGS) as server:
        yield server


@pytest.fixture(scope="session")
def fresh_template(postgres):
    return support.migrated(postgres.create_database())


@pytest.fixture(scope="session")
def gateway_template(postgres):
    template = postgres.create_database()
    support.sql(template, support.GATEWAY_SQL)
    return support.migrated(template)


def database(postgres, template=None):
    url = postgres.create_database(template)
    yield url
    postgres.drop_database(url)


@pytest.fixture
def empty_url(postgres):
    """A new database with nothing in it."""
    yield from database(postgres)


@pytest.fixture
def url(postgres, fresh_template):
    """A new, migrated database."""
    yield from database(postgres, fresh_template)


@pytest.fixture
def ledger(url):
    """With a monthly budget of 100 for acme."""
    with Ledger(url, timeout=60) as opened:
        opened.set_budget("acme", cap=100)
        yield opened


@pytest.fixture
def gateway_url(postgres, gateway_template):
    """A new database that had a gateway's tables before it was migrated."""
    yield from database(postgres, gateway_template)


@pytest.fixture(params=["url", "gateway_url"], ids=["fresh", "gateway"])
def any_url(request):
    """Each kind of migrated database in turn."""
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def sql():
    """`support.sql`, for tests that would rather not import it."""
    return support.sql
