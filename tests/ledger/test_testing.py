"""`holdkeeper.testing`, and what keeps its powers from an application."""

import subprocess
import sys
from datetime import datetime
from urllib.parse import urlsplit
from uuid import uuid4

import psycopg
import pytest
from support import environment, sql
from support.books import SqlCaller, figures, utc

from holdkeeper import HoldkeeperError, InvalidInput, Ledger
from holdkeeper.testing import lapse, set_clock

USERS_TESTS = """
import asyncio
import pytest
from holdkeeper import AsyncLedger, UnknownTenant
from holdkeeper.testing import lapse

def test_a_dead_worker_pays_for_its_progress(ledger):
    ledger.set_budget("acme", cap=10)
    hold = ledger.progress(ledger.reserve("acme", 4, ttl=3600).id, 1)
    lapse(ledger, hold.id)
    assert ledger.run_tick().expired_hold_ids == [hold.id]
    assert ledger.balance("acme").available == 9

def test_each_test_starts_afresh(ledger_url):
    async def main():
        async with AsyncLedger(ledger_url) as ledger:
            await ledger.balance("acme")
    with pytest.raises(UnknownTenant):
        asyncio.run(main())
"""


def test_the_fixtures_work_in_a_users_own_run_and_leave_the_users_database_alone(tmp_path, empty_url):
    (tmp_path / "conftest.py").write_text('pytest_plugins = ["holdkeeper.testing"]')
    (tmp_path / "test_mine.py").write_text(USERS_TESTS)
    command = [sys.executable, "-m", "pytest", "-q"]
    done = subprocess.run(command, cwd=tmp_path, env=environment(empty_url), capture_output=True, text=True)
    assert "2 passed" in done.stdout, done.stdout + done.stderr
    assert sql(empty_url, "SELECT to_regnamespace('holdkeeper')") == [(None,)]


def test_the_clock_stops_and_runs_again_on_open_connections(ledger, caller):
    real = caller.reserve("acme", 1, ttl=60).held_at
    set_clock(ledger, utc("2001-02-03 04:05:06"))
    assert caller.reserve("acme", 1, ttl=60).held_at == utc("2001-02-03 04:05:06")
    set_clock(ledger, None)
    assert caller.reserve("acme", 1, ttl=60).held_at > real
    with pytest.raises(InvalidInput, match="time zone"):
        set_clock(ledger, datetime.fromisoformat("2001-02-03"))


def test_only_an_open_lease_can_lapse(ledger):
    for id in (
        ledger.reserve("acme", 1, ttl=None).id,
        ledger.release(ledger.reserve("acme", 1, ttl=60).id).id,
        uuid4(),
    ):
        with pytest.raises(InvalidInput, match="not an open hold with a lease"):
            lapse(ledger, id)


def test_an_applications_role_makes_every_call_but_cannot_set_the_clock_or_edit_the_books(postgres, ledger, url):
    role = f"app_{uuid4().hex}"
    sql(url, f"CREATE ROLE {role} LOGIN PASSWORD 'test'")
    ledger.migrate(grant_app=[role])
    app_url = postgres.url_for(urlsplit(url).path[1:], role, "test")
    with Ledger(app_url) as app, psycopg.connect(app_url, autocommit=True) as connection:
        app.set_budget("wallet", prepaid=True, also=["acme"])
        app.grant("wallet", 50, reference="r")
        for caller in (app, app.using(connection), SqlCaller(connection)):
            hold = caller.reserve("wallet", 1, ttl=60)
            caller.heartbeat(caller.resize(caller.progress(hold.id, 1).id, 2).id)
            caller.release(caller.settle(hold.id, 3).id)
            assert app.get(hold.id).charged == 3
        assert figures(SqlCaller(connection)) == (9, 0, 91)
        assert sql(app_url, "SELECT sum(amount) FROM holdkeeper.charges") == [(9,)]

        hold = app.reserve("acme", 1, ttl=60)
        for power in (lambda: set_clock(app, utc("2099-01-01")), lambda: lapse(app, hold.id)):
            with pytest.raises(HoldkeeperError, match="lacks a right"):
                power()
        for edit in (
            "UPDATE holdkeeper.budget SET held = 0",
            "DELETE FROM cost_ledger",
            "DELETE FROM holdkeeper.charges",
        ):
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                connection.execute(edit)
        assert not app.get(hold.id).lapsed
