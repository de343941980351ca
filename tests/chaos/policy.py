"""The daemons' policy over the job table. It hangs or raises while a file of that name is in the run's folder."""

import functools
import os
import random
import time
from contextlib import suppress

import psycopg

from holdkeeper import Keep, Release, Settle

JOBS_TABLE = """
    CREATE TABLE job (
        reference text PRIMARY KEY, state text NOT NULL DEFAULT 'running', cost numeric,
        started_at timestamptz NOT NULL DEFAULT now());
    CREATE INDEX ON job (started_at) WHERE state = 'running'
"""
FAIL_LOST_JOBS = "UPDATE job SET state = 'failed' WHERE state = 'running' AND started_at < now() - interval '20 s'"


@functools.cache
def _connection():
    return psycopg.connect(os.environ["DATABASE_URL"], autocommit=True)


def decide(hold):
    for flag in random.sample(["hang", "raise"], 2):
        with suppress(FileNotFoundError):
            os.truncate(flag, 1)  # tells the simulator that the fault has landed
            if flag == "hang":
                time.sleep(3600)
            raise RuntimeError("The job store is on fire.")
    if _connection().closed:
        _connection.cache_clear()
    match _connection().execute("SELECT state, cost FROM job WHERE reference = %s", [hold.reference]).fetchone():
        case ("failed", _):
            return Release()
        case ("done", cost):
            return Settle(cost)
    return Keep()
