"""Each recipe, taken from its page and run with the real framework."""

import subprocess
import sys
from decimal import Decimal

import pytest
import sqlalchemy
from fastapi.testclient import TestClient
from support import environment, sql
from support.pages import code_blocks

from holdkeeper import Ledger


def source(heading):
    [(_, code)] = code_blocks("docs/recipes.md", heading)
    return code


@pytest.fixture
def ledger(url, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", url)
    sql(url, "CREATE TABLE jobs (name text PRIMARY KEY, hold_id uuid); INSERT INTO jobs VALUES ('taken', NULL)")
    with Ledger() as ledger:
        ledger.set_budget("acme", cap=100)
        yield ledger


def recipe(heading):
    names = {"__name__": "recipe"}
    exec(source(heading), names)
    return names


def test_fastapi_stream_pays_for_its_words_and_a_refusal_is_a_status(ledger):
    ledger.set_budget("poor", cap="0.5")
    with TestClient(recipe("A FastAPI stream")["app"]) as client:
        assert client.get("/complete", params={"tenant": "acme", "prompt": "one two three"}).text == "one two three "
        assert client.get("/complete", params={"tenant": "poor", "prompt": "one"}).status_code == 402
    balance = ledger.balance("acme")
    assert (balance.spent, balance.held) == (Decimal("0.03"), 0)


@pytest.mark.parametrize(("failures", "state", "charged"), [(2, "reconciled", "2.4"), (9, "refunded", "0")])
def test_celery_task_keeps_its_hold_across_retries(ledger, failures, state, charged):
    names = recipe("A Celery task with retries")
    names["celery"].conf.task_always_eager = True
    real_render, attempts = names["render"], []

    def flaky_render(scene):
        attempts.append(ledger.balance("acme").held)
        if len(attempts) <= failures:
            raise ConnectionError
        return real_render(scene)

    names["render"] = flaky_render
    hold = ledger.get(names["queue_render"]("acme", "intro").id)
    assert attempts == [5] * min(failures + 1, 4)
    assert (hold.state, hold.charged) == (state, Decimal(charged))


def test_a_fourth_job_finds_no_room_until_one_ends_however_it_ends(ledger):
    run = recipe("At most 3 jobs at once")["run_if_there_is_room"]
    started = []

    def start_another():
        started.append(run("acme", start_another))
        assert run("other", lambda: None)

    assert run("acme", start_another)
    assert started == [False, True, True]
    with pytest.raises(ZeroDivisionError):
        run("acme", lambda: 1 / 0)
    assert ledger.balance("jobs:acme").available == 3


def assert_only_the_new_job_holds(ledger, url):
    assert ledger.find("acme", "job:taken") is None
    assert sql(url, "SELECT hold_id FROM jobs WHERE name = 'new'") == [(ledger.find("acme", "job:new").id,)]
    assert ledger.balance("acme").held == 5


def test_django_transaction_commits_and_rolls_back_the_hold(ledger, url):
    # In a process of its own, since Django's settings are global.
    program = f"""
import os, django, psycopg
from django.conf import settings
options = psycopg.conninfo.conninfo_to_dict(os.environ["DATABASE_URL"])
settings.configure(DATABASES={{"default": {{
    "ENGINE": "django.db.backends.postgresql", "NAME": options.pop("dbname"), "OPTIONS": options}}}})
django.setup()
{source("A Django transaction")}
create_job("acme", "new")
try:
    create_job("acme", "taken")
except django.db.IntegrityError:
    pass
"""
    subprocess.run([sys.executable, "-c", program], env=environment(url), check=True)
    assert_only_the_new_job_holds(ledger, url)


def test_sqlalchemy_transaction_commits_and_rolls_back_the_hold(ledger, url):
    create_job = recipe("A SQLAlchemy transaction")["create_job"]
    engine = sqlalchemy.create_engine(url.replace("postgresql:", "postgresql+psycopg:"), poolclass=sqlalchemy.NullPool)
    create_job(engine, "acme", "new")
    with pytest.raises(sqlalchemy.exc.IntegrityError):
        create_job(engine, "acme", "taken")
    assert_only_the_new_job_holds(ledger, url)
