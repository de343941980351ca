from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from uuid import uuid4

import psycopg
import pytest
from support import sql
from support.books import SqlCaller, problems
from support.credit import START

from holdkeeper.testing import set_clock


@pytest.fixture(scope="module")
def module_url(postgres, fresh_template):
    """One database for a module of many small cases, each with a `tenant` of its own. Its books must add up."""
    url = postgres.create_database(fresh_template)
    yield url
    assert problems(url) == []
    postgres.drop_database(url)


@pytest.fixture
def tenant(ledger):
    name = uuid4().hex
    ledger.set_budget(name, cap=100, period="lifetime")
    return name


@pytest.fixture
def acct(ledger, url):
    """The prepaid budget "acct", with the clock stopped. At the end, storing what is due must change no read."""
    set_clock(ledger, START)
    ledger.set_budget("acct", prepaid=True)
    yield
    assert problems(url) == []
    read = "SELECT to_jsonb(r) FROM holdkeeper.grants r UNION SELECT to_jsonb(r) FROM holdkeeper.budgets r ORDER BY 1"
    before = sql(url, read)
    sql(url, "SELECT holdkeeper.bring_up_to_date(budget, holdkeeper.clock(), false) FROM holdkeeper.budget")
    assert sql(url, read) == before
    assert problems(url) == []


@pytest.fixture
def connect(url):
    """Opens connections that close with the test."""
    with ExitStack() as stack:

        def opened(isolation=None, **options):
            connection = psycopg.connect(url, **options)
            stack.callback(connection.close)
            connection.isolation_level = isolation
            return connection

        yield opened


@pytest.fixture(params=["python", "sql"])
def caller(request, ledger, connect):
    """Each way to make the calls that both have."""
    return ledger if request.param == "python" else SqlCaller(connect(autocommit=True))


@pytest.fixture
def background():
    pool = ThreadPoolExecutor(50)
    yield pool
    pool.shutdown(wait=False)  # after a failure, a call may wait for a lock until its database is dropped
