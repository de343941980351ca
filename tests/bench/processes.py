"""Callers in processes of their own, as under gunicorn or Celery."""

import multiprocessing
import time
from contextlib import contextmanager

import psycopg

from bench import baseline
from bench.loads import COST, ESTIMATE, Timing, call_until, product_pair
from holdkeeper import Ledger

ORGANISATION = "organisation"


def plain_pair(connection):
    def pair(tenant):
        budgets = [tenant, ORGANISATION] if tenant.startswith("key-") else [tenant]
        hold_id = baseline.transact(connection, baseline.reserve(budgets, ESTIMATE))
        baseline.transact(connection, baseline.settle(budgets, hold_id, ESTIMATE, COST))

    return pair


def sql_pair(connection):
    def pair(tenant):
        reserve = "CALL holdkeeper.commit_reserve(%s, %s, '60 s', gen_random_uuid()::text)"
        [hold] = connection.execute(reserve, [tenant, ESTIMATE]).fetchone()
        [hold] = connection.execute("CALL holdkeeper.commit_settle(%s, %s)", [hold["hold_id"], COST]).fetchone()
        assert hold["status"] == "ok"

    return pair


def _serve(url, product_url, seed, pipe):
    with Ledger(product_url) as ledger, psycopg.connect(url, autocommit=True) as connection:
        pairs = {"product": product_pair(ledger), "sql": sql_pair(connection), "baseline": plain_pair(connection)}
        pipe.send("ready")
        for side, tenants, end in iter(pipe.recv, None):
            pipe.send(call_until(pairs[side], tenants, seed, end))


@contextmanager
def processes(url, product_url, count):
    """Gives a function that has each of them call for a while, as the "product", by "sql" or as the "baseline"."""
    context = multiprocessing.get_context("fork")
    pipes = [context.Pipe() for _ in range(count)]
    workers = [
        context.Process(target=_serve, args=[url, product_url, seed, theirs], daemon=True)
        for seed, (_, theirs) in enumerate(pipes)
    ]
    for worker, (ours, theirs) in zip(workers, pipes, strict=True):
        worker.start()
        theirs.close()
        ours.recv()

    def turn(side, tenants, seconds):
        started = time.perf_counter()  # one clock for every process
        for ours, _ in pipes:
            ours.send((side, tenants, started + seconds))
        latencies = [latency for ours, _ in pipes for latency in ours.recv()]
        return Timing.of(latencies, time.perf_counter() - started)

    try:
        yield turn
    finally:
        for worker in workers:
            worker.kill()
            worker.join()
