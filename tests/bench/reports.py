"""What the reports read and take beside a month of an organisation's charges."""

import os
import statistics
import subprocess
import tempfile
import time
from contextlib import contextmanager
from datetime import date
from pathlib import Path

import psycopg
from support import environment, migrated, sql
from support.commands import BIN
from support.finance import JANUARY, load_charges, rows_read

from holdkeeper import Ledger
from holdkeeper.local import LocalPostgres

DAY = (date(2026, 1, 15),) * 2
READS = {
    "A page of a customer's statement": lambda calls: calls.statement("small"),
    "The organisation's, newest first": lambda calls: calls.statement("org", newest_first=True),
    "The organisation's, from mid-month": lambda calls: calls.statement("org", *DAY),
    "A team's, from mid-month": lambda calls: calls.statement("team:3", DAY[0]),
    "A customer's month by model": lambda calls: calls.spend(*JANUARY, "metadata.model", "small"),
    "A team's day by member": lambda calls: calls.spend(*DAY, budget="team:3"),
    "Everyone's day by tenant": lambda calls: calls.spend(*DAY),
    "Everyone's month by tenant": lambda calls: calls.spend(*JANUARY),
    "`credits` for the month": lambda calls: calls.credits(*JANUARY),
}
EXPORTS = {
    "Everyone's month by model": ["spend", "--from", "2026-01-01", "--to", "2026-01-31", "--by", "metadata.model"],
    "The organisation's whole statement": ["statement", "org"],
}


@contextmanager
def loaded(count):
    with LocalPostgres() as server, Ledger(migrated(server.url), timeout=600) as ledger:
        load_charges(ledger, server.url, count)
        sql(server.url, "VACUUM ANALYZE")
        yield server.url


def reads(url, rounds):
    """For each report: its name, the rows and index entries that it read, and its median seconds."""
    with Ledger(url) as ledger, psycopg.connect(url, autocommit=True) as connection:
        for name, report in READS.items():
            _, rows = rows_read(ledger, connection, report)
            times = []
            for _ in range(rounds):
                started = time.perf_counter()
                report(ledger.using(connection))
                times.append(time.perf_counter() - started)
            yield name, rows, statistics.median(times)


def export(url, command):
    """The lines that the real command wrote, its seconds, and its peak memory in MB."""
    with tempfile.TemporaryDirectory() as folder:
        path, started = Path(folder, "export.csv"), time.perf_counter()
        with subprocess.Popen([BIN / "holdkeeper", *command, "--output", path], env=environment(url)) as process:
            _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        assert status == 0
        with path.open("rb") as file:
            return sum(1 for _ in file), seconds, usage.ru_maxrss * 1024 / 1e6
