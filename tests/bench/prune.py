"""Pruning nine tenths of a ledger's holds, and erasing half of its budgets, with traffic beside it now and then."""

import math
import re
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

import psycopg
from support import Daemon, environment, holdkeeper, migrated, sql
from support.commands import BIN
from support.limits import sync

from bench.loads import CAP, COST, ESTIMATE, on_threads, product_pair, tenant_names
from holdkeeper import Ledger
from holdkeeper.audit.chain import seal
from holdkeeper.local import LocalPostgres
from holdkeeper.testing import set_clock

_HOLDS_PER_BUDGET = 20
_CALLERS = 8
_CHUNK = 2000
_PAUSE_TURNS = 5  # between two turns of traffic. Without pauses, the time would be mostly that of sharing processors.
_MOST_CHECKED_WHOLE = 500_000  # holds; checking more before they are pruned would take longer than all the rest
# The defaults suit a small database. This one has gigabytes, and would spend its time on PostgreSQL's checkpoints.
_SETTINGS = {"shared_buffers": "1GB", "max_wal_size": "8GB"}

# The rows that a reserve and a settle would write, but for the totals. Calls would take several times as long.
_ADD_HOLDS = """
    WITH made AS (
        INSERT INTO holdkeeper.hold (
            id, tenant_id, also, idempotency_key, estimated_usd, first_amount, charged, actual_usd, state, created_at,
            reconciled_at, settled_at, metadata, version, by_hand)
        SELECT holdkeeper.new_id(), 'tenant-' || n %% %(budgets)s, '{company}', gen_random_uuid(), %(estimate)s,
               %(estimate)s, %(cost)s, %(cost)s, 'reconciled', at, at, at, '{"model": "large"}', 1, false
        FROM generate_series(%(first)s::integer, %(last)s) n, LATERAL (SELECT %(start)s + n * %(gap)s AS at) timed
        RETURNING id, tenant_id, also, idempotency_key, created_at AS at
    ), charged AS (
        INSERT INTO holdkeeper.charge (at, tenant_id, also, amount, kind, hold_id, hold_version, reference, day)
        SELECT at, tenant_id, also, %(cost)s, 'settle', id, 1, idempotency_key, holdkeeper.utc_day(at) FROM made
    )
    INSERT INTO holdkeeper.audit_pending (
        at, kind, actor, role, tenant_id, also, hold_id, state, amount, held_change, charge)
    SELECT at, kind, 'application', session_user, tenant_id, also, id, state, amount, held_change, charge
    FROM made, (VALUES ('hold_reserved', 'held', %(estimate)s, %(estimate)s, 0),
                       ('hold_settled', 'reconciled', %(cost)s, -%(estimate)s, %(cost)s)
               ) calls(kind, state, amount, held_change, charge)
    ORDER BY at, kind"""
_ADD_TOTALS = """
    INSERT INTO holdkeeper.quarter_total (tenant_id, starts_at, spent)
    SELECT name, holdkeeper.quarter_of(at), sum(amount) FROM holdkeeper.charge, unnest(tenant_id || also) name
    GROUP BY 1, 2;
    INSERT INTO holdkeeper.daily_total (tenant_id, period, spent_usd)
    SELECT tenant_id, holdkeeper.utc_day(starts_at), sum(spent) FROM holdkeeper.quarter_total GROUP BY 1, 2;
    UPDATE holdkeeper.budget SET current_until = '-infinity'"""


@dataclass
class Figures:
    budgets: int
    seconds: float
    memory_mb: float
    archive_mb: float
    traffic_ratio: float
    verify_seconds: tuple  # before, or None, and after
    check_seconds: tuple


def measure(holds, turn_seconds):
    budgets = max(holds // _HOLDS_PER_BUDGET, 2)
    with LocalPostgres(settings=_SETTINGS) as server, tempfile.TemporaryDirectory() as folder:
        url = migrated(server.create_database())
        _fill(url, holds, budgets)
        before = _verify_and_check(url) if holds <= _MOST_CHECKED_WHOLE else (None, None)
        seconds, memory_mb, ratio = _prune(url, folder, tenant_names(min(budgets // 2, 50)), turn_seconds)
        assert sql(url, "SELECT count(*) FROM holdkeeper.hold WHERE created_at < now() - interval '1 day'") == [
            (holds // 10,)
        ]
        assert sql(url, "SELECT count(*) FROM holdkeeper.budget") == [(budgets // 2 + 1,)]
        sql(url, "VACUUM ANALYZE")
        after = _verify_and_check(url)
        archive_mb = sum(path.stat().st_size for path in Path(folder).iterdir()) / 1e6
        return Figures(budgets, seconds, memory_mb, archive_mb, ratio, *zip(before, after, strict=True))


def _fill(url, holds, budgets):
    """The old holds take 90 days. Then half of the budgets are deleted, and the others have the recent holds."""
    now, names = datetime.now(UTC), tenant_names(budgets)
    with Ledger(url, timeout=120) as ledger, psycopg.connect(url, autocommit=True) as connection:

        def configure(days_ago, names, settings):
            set_clock(ledger, now - timedelta(days_ago))
            for first in range(0, len(names), _CHUNK):
                assert sync(url, budgets=dict.fromkeys(names[first : first + _CHUNK], settings))["status"] == "ok"

        def add_holds(days_ago, days, count, budgets):
            given = {"start": now - timedelta(days_ago), "gap": timedelta(days) / count, "budgets": budgets}
            with ThreadPoolExecutor(1) as sealer:  # which seals one chunk while the next is added
                sealing = sealer.submit(seal, ledger._database)
                for first in range(0, count, _CHUNK):
                    chunk = {"first": first, "last": min(first + _CHUNK, count) - 1, "estimate": ESTIMATE, "cost": COST}
                    connection.execute(_ADD_HOLDS, given | chunk)
                    sealing.result()
                    sealing = sealer.submit(seal, ledger._database)
                sealing.result()

        configure(131, ["company"], {"cap": CAP})
        configure(131, names, {"cap": CAP, "also": ["company"]})
        add_holds(130, 90, holds - holds // 10, budgets)
        configure(39, names[budgets // 2 :], None)
        add_holds(11, 10, holds // 10, budgets // 2)
        set_clock(ledger, None)
        connection.execute(_ADD_TOTALS)
        connection.execute("VACUUM ANALYZE")


def _verify_and_check(url):
    """The seconds of each."""

    def timed(*command):
        started = time.perf_counter()
        holdkeeper(url, *command, fresh=True)
        return time.perf_counter() - started

    return timed("audit", "verify"), timed("check")


def _prune(url, folder, tenants, turn_seconds):
    """The command's seconds and its peak memory, and the rate of traffic beside it over that before it."""
    command = [BIN / "holdkeeper", "prune", "--keep", "35d", "--archive", folder, "--apply"]
    with Ledger(url, timeout=120) as ledger, Daemon(url) as daemon, ThreadPoolExecutor(1) as thread:

        def turn():
            return on_threads(product_pair(ledger), _CALLERS, tenants, turn_seconds).per_second

        daemon.wait_for("expiry_tick_complete")
        alone, beside = [turn() for _ in range(4)][1:], []
        with subprocess.Popen(command, env=environment(url), stdout=subprocess.DEVNULL) as process:
            watching = thread.submit(_seconds_and_peak_mb, process)
            while not wait([watching], turn_seconds * (_PAUSE_TURNS if beside else 1)).done:
                beside.append(turn())
        assert process.returncode == 0
    return *watching.result(), statistics.mean(beside or [math.nan]) / statistics.mean(alone)


def _seconds_and_peak_mb(process):
    """It asks /proc, since the peak that `wait4` gives is at least that of the process that started this one."""
    started, peak_kb = time.perf_counter(), 0
    while process.poll() is None:
        if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
            peak_kb = int(found[1])
        time.sleep(0.05)
    return time.perf_counter() - started, peak_kb * 1024 / 1e6
