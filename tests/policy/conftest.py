"""Policies here are lambdas and nested functions, which travel by value: a worker cannot import a test module."""

import asyncio
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from support import sql, wait_until

from holdkeeper import AsyncLedger, Ledger


@pytest.fixture
def ledger(url):
    """With the budget `acme`, capped at 100."""
    with Ledger(url) as opened:
        opened.set_budget("acme", cap=100)
        yield opened


@pytest.fixture
def reserve(ledger):
    """Take a hold of 10 for each reference, in order."""

    def take(*references, amount=10, ttl=600):
        return [ledger.reserve("acme", amount, ttl=ttl, reference=reference) for reference in references]

    return take


@pytest.fixture
def verdicts(ledger):
    """Reconcile every open hold, and return (outcome, reason) by reference."""

    def reconcile(reconciler, **options):
        report = ledger.reconcile_holds(older_than=0, reconciler=reconciler, **options)
        counts = (report.kept, report.released, report.settled, report.already_closed, report.failed)
        assert sum(counts) == report.examined == len(report.outcomes)
        return {each.hold.reference: (each.outcome, each.reason) for each in report.outcomes}

    return reconcile


@pytest.fixture
def money(ledger):
    """What `acme` has spent and what it holds."""
    return lambda: (ledger.balance("acme").spent, ledger.balance("acme").held)


class _Awaited:
    def __init__(self, ledger):
        self._ledger = ledger

    def __getattr__(self, name):
        async def call(*args, **options):
            return await getattr(self._ledger, name)(*args, **options)

        return lambda *args, **options: asyncio.run(call(*args, **options))


@pytest.fixture(params=["Ledger", "AsyncLedger"])
def connect(request):
    """Make each kind of client in turn. Its calls block either way."""
    clients = []

    def make(url, **options):
        is_async = request.param == "AsyncLedger"
        clients.append(_Awaited(AsyncLedger(url, **options)) if is_async else Ledger(url, **options))
        return clients[-1]

    yield make
    for client in clients:
        client.close()


class Gate:
    """Stops a policy in the middle of its thinking, until the test lets it go on."""

    def __init__(self, folder):
        self._folder = folder

    def before(self, decision):
        folder = self._folder

        def decide(hold):
            (folder / f"asked-{hold.id}-{time.monotonic_ns()}").touch()
            while not (folder / "open").exists():
                time.sleep(0.01)
            return decision

        return decide

    def wait_for(self, questions):
        wait_until(lambda: len(list(self._folder.glob("asked-*"))) >= questions, what="the policy to be asked")

    def open(self):
        (self._folder / "open").touch()

    @contextmanager
    def thinking(self, questions, *calls):
        """Run the calls on threads. The block runs while the policy is thinking; then the futures finish."""
        with ThreadPoolExecutor() as pool:
            try:
                futures = [pool.submit(call) for call in calls]
                self.wait_for(questions)
                yield futures
            finally:
                self.open()


@pytest.fixture
def gate(tmp_path):
    return Gate(tmp_path)


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Write a file in a folder that is the current one, and on sys.path."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    names = set()

    def write_file(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
        names.add(name.partition("/")[0].removesuffix(".py"))
        return path

    yield write_file
    for module in [module for module in sys.modules if module.partition(".")[0] in names]:
        del sys.modules[module]


@pytest.fixture
def everything(url):
    """Each row of each table, with its transaction stamps, which even a row lock changes."""

    def read():
        tables = sql(url, "SELECT schemaname, tablename FROM pg_tables WHERE schemaname IN ('holdkeeper', 'public')")
        query = "SELECT xmin::text, xmax::text, whole::text FROM {}.{} whole ORDER BY 3"
        return {table: sql(url, query.format(*table)) for table in tables}

    return read
