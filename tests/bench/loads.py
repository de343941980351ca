"""Ways to put load on the product or its baseline, and to time it."""

import asyncio
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from decimal import Decimal

ESTIMATE, COST = Decimal("0.5"), Decimal("0.31")
CAP = 10**12


@dataclass
class Timing:
    per_second: float
    p50_ms: float
    p99_ms: float

    @classmethod
    def of(cls, latencies, seconds, each=1):
        latencies = sorted(latencies)
        p99 = latencies[int(len(latencies) * 0.99)]
        return cls(len(latencies) * each / seconds, statistics.median(latencies) * 1000, p99 * 1000)

    @classmethod
    def median(cls, timings):
        return cls(*(statistics.median(figures) for figures in zip(*(vars(t).values() for t in timings), strict=True)))


def in_turns(rounds, *measures):
    """The median Timing of each. Taking turns spreads the machine's moods over all; the first turn warms up."""
    turns = [[measure() for measure in measures] for _ in range(rounds + 1)][1:]
    return [Timing.median(timings) for timings in zip(*turns, strict=True)]


def tenant_names(count):
    return [f"tenant-{number}" for number in range(count)]


def product_pair(ledger):
    return lambda tenant: ledger.settle(ledger.reserve(tenant, ESTIMATE, ttl=60).id, COST)


def call_until(pair, tenants, seed, end):
    """Reserve and settle, again and again. A latency is that of the two calls together."""
    choose, latencies = random.Random(seed).choice, []
    while (now := time.perf_counter()) < end:
        pair(choose(tenants))
        latencies.append(time.perf_counter() - now)
    return latencies


def on_threads(pair, callers, tenants, seconds):
    started = time.perf_counter()
    with ThreadPoolExecutor(callers) as threads:
        each = list(threads.map(lambda seed: call_until(pair, tenants, seed, started + seconds), range(callers)))
    return Timing.of([latency for some in each for latency in some], time.perf_counter() - started)


async def on_tasks(pair, callers, tenants, seconds):
    started, latencies = time.perf_counter(), []

    async def caller(seed):
        choose = random.Random(seed).choice
        while (now := time.perf_counter()) < started + seconds:
            await pair(choose(tenants))
            latencies.append(time.perf_counter() - now)

    await asyncio.gather(*map(caller, range(callers)))
    return Timing.of(latencies, time.perf_counter() - started)


def ticks(tick, count):
    """`tick` returns how many holds it expired. A latency is that of one tick."""
    latencies = []
    for _ in range(count):
        started = time.perf_counter()
        assert tick() == 500
        latencies.append(time.perf_counter() - started)
    return Timing.of(latencies, sum(latencies), each=500)
