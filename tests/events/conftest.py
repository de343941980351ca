from datetime import UTC, datetime, timedelta

import pytest
from support.receiver import Receiver

from holdkeeper import Ledger
from holdkeeper.db.connection import Database
from holdkeeper.testing import set_clock


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture
def database(url):
    with Database(url) as database:
        yield database


@pytest.fixture
def advance(url):
    """Stops the database's clock. `advance(hours=1)` moves it on, and returns the new time."""
    now = datetime(2026, 5, 15, 9, 30, tzinfo=UTC)

    def move(**time):
        nonlocal now
        now += timedelta(**time)
        set_clock(ledger, now)
        return now

    with Ledger(url) as ledger:
        move()
        yield move
