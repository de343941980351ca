"""What the tests of the two clients share."""

import asyncio
import re
import subprocess
import sys
import textwrap
import threading
from contextlib import contextmanager, suppress

import psycopg

from holdkeeper import AsyncHoldBlock, Ledger, Unavailable
from holdkeeper.db.threads import in_background
from support.commands import environment
from support.databases import sql
from support.waiting import wait_until


class Awaited:
    """An `AsyncLedger`, or one of its blocks, with the calls of its blocking twin. They run on `loop`."""

    def __init__(self, inner, loop):
        self._inner, self._loop = inner, loop

    def __getattr__(self, name):
        found = getattr(self._inner, name)
        return (lambda *args, **kwargs: self._resolve(found(*args, **kwargs))) if callable(found) else found

    def __enter__(self):
        self._resolve(self._inner.__aenter__())
        return self

    def __exit__(self, *exception):
        return self._resolve(self._inner.__aexit__(*exception))

    def _resolve(self, value):
        if asyncio.iscoroutine(value):
            value = asyncio.run_coroutine_threadsafe(value, self._loop).result()
        return Awaited(value, self._loop) if isinstance(value, AsyncHoldBlock) else value


@contextmanager
def running_loop():
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def start(call, *args, **kwargs):
    """Run a call in a thread, and return its future."""
    return in_background("test", lambda: call(*args, **kwargs))


async def until(condition):
    return await asyncio.to_thread(wait_until, condition)


@contextmanager
def locked(url, *tenants):
    """A long transaction that has these budgets' locks."""
    with psycopg.connect(url) as connection:
        connection.execute("SELECT FROM holdkeeper.budget WHERE tenant_id = ANY (%s) FOR UPDATE", [list(tenants)])
        yield connection


def cut_off(proxy):
    proxy.refuse()
    proxy.drop_connections()


def meet_outage(*ledgers):
    """Have reserves time out, until each ledger knows that the database is away."""

    def reserve_until_known(ledger):
        while not ledger._engine().outages.known_outage():
            with suppress(Unavailable):
                asyncio.run(ledger.reserve("acme", 0, ttl=None))  # a blocking ledger's call raises before that

    for meeting in [start(reserve_until_known, ledger) for ledger in ledgers]:
        meeting.result(60)


def outage_is_over(ledger):
    return not ledger._engine().outages.silence


def wait_for_outbox(ledger):
    wait_until(lambda: not ledger._engine().outbox and outage_is_over(ledger), what="the kept costs to be sent")


def repeat_from(log, url):
    """Run the calls that a log gives up, as an operator would. Return how many there were."""
    calls = re.findall(r"To repeat it: (ledger\..*)$", log, re.MULTILINE)
    with Ledger(url) as ledger:
        for call in calls:
            eval(call, {"ledger": ledger})
    return len(calls)


@contextmanager
def answering(url, body):
    """Meanwhile this PL/pgSQL, which can read `batch`, takes the place of every call on holds."""
    sql(
        url,
        f"""ALTER FUNCTION holdkeeper.apply RENAME TO real_apply;
            CREATE FUNCTION holdkeeper.apply(
                batch json, wait_ms int, stuck text = NULL, client_version int = NULL, takes_turn boolean = false
            ) RETURNS json LANGUAGE plpgsql AS $$ BEGIN {body}; END $$""",
    )
    try:
        yield
    finally:
        sql(url, "DROP FUNCTION holdkeeper.apply; ALTER FUNCTION holdkeeper.real_apply RENAME TO apply")


def waiters(url):
    """How many of the database's sessions are waiting for a lock."""
    return len(sql(url, "SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"))


def totals(url, tenant="acme"):
    return sql(url, "SELECT spent, held FROM holdkeeper.balance(%s)", tenant)[0]


def lease_end(url, hold_id):
    return sql(url, "SELECT expires_at FROM cost_ledger_hold WHERE id = %s", hold_id)[0][0]


def wait_for_renewals(url, hold_id, count=1):
    for _ in range(count):
        before = lease_end(url, hold_id)
        wait_until(lambda before=before: lease_end(url, hold_id) > before, what="a renewal")


_PREAMBLE = """
import asyncio, atexit, os, signal, sys, threading, time
from holdkeeper import *
"""


@contextmanager
def program(url, source, *args):
    """A user's script, running. Its stdout and stdin are pipes."""
    command = [sys.executable, "-u", "-c", _PREAMBLE + textwrap.dedent(source), *map(str, args)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, env=environment(url), text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def finished(process, code=0):
    """The rest of a program's output. It must end with this code and, if that is 0, complain of nothing."""
    output, errors = process.communicate(timeout=90)
    assert process.returncode == code, errors
    assert code or not errors, errors
    return output.strip()


def run_program(url, source, *args):
    with program(url, source, *args) as process:
        return finished(process)
