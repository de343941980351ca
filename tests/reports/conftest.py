import pytest
from support.finance import keep_books

from holdkeeper import Ledger


@pytest.fixture(scope="session")
def books_url(postgres, fresh_template):
    """The books of `keep_books`, for tests that only read."""
    url = postgres.create_database(fresh_template)
    with Ledger(url, timeout=60) as ledger:
        keep_books(ledger)
    yield url
    postgres.drop_database(url)


@pytest.fixture
def books(books_url):
    with Ledger(books_url, timeout=60) as ledger:
        yield ledger
