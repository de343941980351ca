"""Every form of reconciler, and those that are refused."""

import asyncio
import importlib
import threading
from functools import partial

import pytest
from support import sql

from holdkeeper import InvalidInput, Keep, Release, SchemaError, Settle

MODULE = """
from holdkeeper import Settle

def decide(hold):
    return Settle(1)

def other(hold):
    return Settle(2)

class Policies:
    @staticmethod
    def third(hold):
        return Settle(3)
"""


def test_every_form_decides_and_is_named_in_its_audit_record(url, ledger, reserve, connect, write):
    write("shop/__init__.py", "")
    write("shop/holds.py", MODULE)
    module, query = importlib.import_module("shop.holds"), write("jobs.sql", "SELECT 'settle', 4")
    cost = 5

    def closure(hold):
        return Settle(cost)

    async def awaited(hold):
        return await asyncio.sleep(0, Settle(6))

    class Decider:
        def decide(self, hold):
            return Settle(7)

    class Called:
        async def __call__(self, hold):
            return Settle(8)

    forms = [
        (module.other, 2, "shop.holds:other"),
        (module, 1, "shop.holds"),
        ((module, "other"), 2, "shop.holds:other"),
        ("shop.holds", 1, "shop.holds"),
        ("shop.holds:other", 2, "shop.holds:other"),
        ("shop.holds:Policies.third", 3, "shop.holds:Policies.third"),
        (query, 4, "jobs.sql"),
        (str(query), 4, "jobs.sql"),
        ("jobs.sql", 4, "jobs.sql"),
        (closure, 5, ".closure"),
        (awaited, 6, ".awaited"),
        (Decider(), 7, ".Decider"),
        (Decider().decide, 7, ".Decider.decide"),
        (Called(), 8, ".Called"),
        (lambda hold: Settle(9), 9, ".<lambda>"),
        (partial(lambda cost, hold: Settle(cost), 10), 10, ".<lambda>"),
    ]
    client = connect(url)
    named = "SELECT extra ->> 'policy' FROM holdkeeper.audit WHERE extra ->> 'hold_id' = %s ORDER BY seq DESC"
    for number, (reconciler, charge, name) in enumerate(forms):
        [hold] = reserve(str(number), amount=1)
        assert client.reconcile_holds(older_than=0, reconciler=reconciler).settled == 1, name
        assert ledger.get(hold.id).charged == charge, name
        ledger.run_tick()
        assert sql(url, named, str(hold.id))[0][0].endswith(name)


def test_the_ledgers_default_gives_way_to_an_argument_even_none(url, reserve, connect):
    reserve("a")
    client = connect(url, reconciler=lambda hold: Release())
    assert client.reconcile_holds(older_than=0, reconciler=None).outcomes[0].reason == "no_reconciler"
    assert client.reconcile_holds(older_than=0, reconciler=lambda hold: Keep()).kept == 1
    assert client.reconcile_holds(older_than=0).released == 1


def test_a_closure_is_sent_as_it_is_at_each_call(reserve, verdicts):
    reserve("a")
    dead = set()

    def decide(hold):
        return Release() if hold.reference in dead else Keep()

    assert verdicts(decide) == {"a": ("kept", None)}
    dead.add("a")
    assert verdicts(decide) == {"a": ("released", None)}


@pytest.mark.parametrize(
    ("reconciler", "cause"),
    [
        ("no_such_module:decide", "No module named 'no_such_module'"),
        ("json:decide", "no attribute 'decide'"),
        ("json:__name__", "not callable"),
        ("broken:decide", "SyntaxError"),
        ("quits:decide", "exited with 3"),
        ("", "Empty module name"),
        ("broken.py:decide", "package.module:name"),
        ("missing.sql", "No such file.*missing.sql"),
        (42, "not callable"),
        ((asyncio, "decide"), "asyncio:decide"),
        (partial(lambda lock, hold: Release(), threading.Lock()), "cannot be pickled.*lock"),
    ],
)
def test_a_reconciler_that_cannot_be_loaded_is_refused_with_the_cause(verdicts, write, reconciler, cause):
    write("broken.py", "def decide(")
    write("quits.py", "import os; os._exit(3)")
    with pytest.raises(InvalidInput, match=cause):
        verdicts(reconciler)  # even with no hold to ask about


def test_a_refusal_changes_nothing_and_the_client_still_works(url, reserve, connect, everything):
    reserve("a")
    client, before = connect(url), everything()
    with pytest.raises(InvalidInput, match="no_such_module"):
        client.reconcile_holds(older_than=0, reconciler="no_such_module:decide")
    assert everything() == before
    assert client.reconcile_holds(older_than=0, reconciler=lambda hold: Release()).released == 1


@pytest.mark.parametrize(("database", "cure"), [("gateway_url", "gateway"), ("empty_url", "holdkeeper migrate")])
def test_a_database_with_no_ledger_is_a_schema_error(request, connect, write, database, cure):
    client = connect(request.getfixturevalue(database))
    with pytest.raises(SchemaError, match=cure):
        client.pending_holds(older_than=0)
    with pytest.raises(SchemaError, match=cure):
        client.reconcile_holds(older_than=0, reconciler=write("jobs.sql", "SELECT state, cost FROM jobs"))
