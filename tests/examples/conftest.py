import pytest

from holdkeeper import Ledger


@pytest.fixture
def ledger(url):
    with Ledger(url) as opened:
        yield opened
