"""One run: storms and calms until its goals are met, then the audit."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from math import inf

import psycopg
from support import holdkeeper, sql, wait_until

from chaos import credit, limits, model_calls, policy, pruner, stories
from chaos.auditor import Findings, audit
from chaos.breaks import BREAKS
from chaos.cluster import SETTINGS, Cluster
from chaos.faults import STORM, Faults
from chaos.journal import true_time
from chaos.past import Past
from chaos.plan import ARCHIVES, NOT_CALLS
from holdkeeper import Ledger
from holdkeeper.local import LocalPostgres

# A daemon needs 5 s of contact, and up to 5 s more for its next tick.
CALM_SECONDS = 12
ROUND_CALLS = 400
MOST_EXTRA_SECONDS = 200
SHORTEST_STORM_SECONDS = 10
FEWEST_CALLS_IN_A_ROUND = 10_000  # under the full load
# What a run must have seen to mean anything.
ESSENTIAL = ["expiry", "policy's verdict", "late settle", "refusal for lack of room", "replay", "unknown outcome"]
ESSENTIAL += ["give-back of an earlier period's charge", "change of zone or period"]
# One story goes through all of these in every round, so none is left to chance.
ESSENTIAL += ["first use under a default", "follower taking on a change", "follower left with no default", "sync"]
ESSENTIAL += ["reserve under several caps", "grant on a capped budget", "refusal by a block", "observed refusal"]
ESSENTIAL += ["deletion by hand", "deletion when idle", "cost on a deleted budget", "budget made again with its spend"]
ESSENTIAL += ["budget.warning", "budget.refused", "credit.low"]
ESSENTIAL += ["expiry of credit", "credit kept for a hold", "cost paid from kept credit", "expiry of kept credit"]
ESSENTIAL += ["renewal", "rollover", "credit kept over a renewal", "give-back to expired credit", "grant ended by hand"]
ESSENTIAL += ["credit.low when credit lapsed"]
ESSENTIAL += ["HTTP call", "change by a key", "HTTP call with no answer: hang-up", "withdrawn reserve"]
ESSENTIAL += ["unreserved block's cost", "block ended by end()"]
ESSENTIAL += ["model call refused with 402", *(f"model call charged: {kind}" for kind in model_calls.KINDS)]
ESSENTIAL += ["pruned hold", "pruned adjustment", "pruned event", "erased budget", "late call on an old hold"]
ESSENTIAL += ["open hold kept by pruning", "step of a prune that was cut short"]
ESSENTIAL += ["delivered event", "failed delivery"]
_DATABASE_FOLDER, _TIMES_FILE = "database", "times.json"
_UNDELIVERED = "SELECT FROM holdkeeper.event WHERE delivery = 'pending' AND at <= to_timestamp(%s)"
_CREDIT_DUE = "SELECT FROM holdkeeper.credit_account WHERE due_at <= to_timestamp(%s)"


@dataclass
class Report:
    findings: Findings
    faults: Faults
    seconds: float

    @property
    def gaps(self):
        return [event for event in ESSENTIAL if not self.findings.events[event]] + self.faults.missed


class CallCounter:
    """Follows the journals as they grow."""

    def __init__(self, folder):
        self._folder, self._offsets, self._count = folder, {}, 0

    def __call__(self):
        for path in self._folder.glob("*.journal"):
            with path.open("rb") as journal:
                journal.seek(self._offsets.get(path, 0))
                lines = journal.read()
                self._count += lines.count(b'["ask",') - sum(lines.count(f'"{way}",'.encode()) for way in NOT_CALLS)
                self._offsets[path] = journal.tell()
        return self._count


def run(folder, seed, load, *, minutes=0, faults=0, calls=0, calm=CALM_SECONDS):
    """Run until every minimum is met. If the audit then finds too little exercised, go on for a while."""
    with ExitStack() as stack:
        cluster = Cluster(stack, folder, seed, load, folder / _DATABASE_FOLDER)
        past = Past(cluster, _days_to_prune(minutes, faults, calls, calm))
        injector, count_calls = Faults(cluster, seed, past), CallCounter(folder)
        evening_job = cluster.play(stories.evening_job)
        cluster.move_clock(seconds_to_midnight=CALM_SECONDS)  # so that it comes during the first storm or calm
        cluster.start_http_servers()
        cluster.start_daemons()
        cluster.await_http_servers()
        started, give_up_at = time.monotonic(), None
        while True:
            cluster.pruner.start()
            with cluster.working():
                _await_calls(cluster, count_calls, ROUND_CALLS)
                while True:
                    lapsing = cluster.play(credit.before_a_lapse)
                    injector.storm(STORM)
                    injector.storm(injector.missed)  # much cheaper than another round
                    cluster.play(credit.after_a_lapse, *lapsing)
                    cluster.play(limits.every_kind_of_change)
                    _calm(cluster, calm)
                    # With both goals, the calls keep up with the faults, so that storms go on to the end.
                    while faults and count_calls() < calls * min(injector.counts.total() / faults, 1):
                        _calm(cluster, 1)
                    sql(cluster.url, limits.DELETE_IDLE)
                    cluster.play(stories.morning_after, *evening_job)
                    seconds, injected, made = time.monotonic() - started, injector.counts.total(), count_calls()
                    print(f"{seconds:5.0f} s: {injected:,} faults, {made:,} calls", flush=True)
                    if seconds >= 60 * minutes and injected >= faults and made >= calls:
                        break
            cluster.pruner.kill()
            _prune(cluster, past)
            report = Report(_audit_and_check(cluster, injector), injector, seconds)
            give_up_at = give_up_at or time.monotonic() + MOST_EXTRA_SECONDS
            if report.findings.violations or not report.gaps or time.monotonic() > give_up_at:
                return report
            print(f"It goes on, with no {', no '.join(report.gaps)} so far.", flush=True)


def run_broken(folder, seed, load, name):
    """Run a broken product in rounds, until the auditor objects under the break's promise."""
    broken = BREAKS[name]
    with ExitStack() as stack:
        cluster = Cluster(stack, folder, seed, load)
        injector, count_calls = Faults(cluster, seed), CallCounter(folder)
        sql(cluster.url, broken.sql)
        if broken.needs_a_prune:
            _prune(cluster, Past(cluster, days=1))
            return Report(_audit(cluster, injector), injector, seconds=0)
        cluster.play(stories.open_budgets)
        evening_job = cluster.play(stories.evening_job)
        cluster.move_clock(seconds_to_midnight=-3600)
        cluster.play(stories.morning_after, *evening_job)
        cluster.play(limits.every_kind_of_change)
        if broken.needs_daemons:
            cluster.start_daemons()
        if broken.needs_http_servers:
            cluster.start_http_servers()
            cluster.await_http_servers()
        started = time.monotonic()
        while True:
            lapsing = cluster.play(credit.before_a_lapse)
            if broken.needs_workers:
                with cluster.working():
                    _await_calls(cluster, count_calls, ROUND_CALLS)
                    _calm(cluster, CALM_SECONDS / 2 if broken.needs_daemons else 0)
                    injector.storm(broken.faults)
            else:
                cluster.play(stories.some_requests, 30)
                injector.storm(broken.faults)
            cluster.play(credit.after_a_lapse, *lapsing)
            report = Report(_audit(cluster, injector), injector, time.monotonic() - started)
            if report.findings.violations[broken.promise] or report.seconds > MOST_EXTRA_SECONDS:
                return report


def audit_again(folder):
    """The findings on what a run has left in `folder`, for trying out a change to the auditor."""
    with LocalPostgres(folder / _DATABASE_FOLDER, settings=SETTINGS) as server:
        return _audit_when_sealed(server.url, folder)


def _days_to_prune(minutes, faults, calls, calm):
    """A storm's prunes use up one or two days of history."""
    storms_for_goal = faults / sum(STORM.values()) if faults else calls / FEWEST_CALLS_IN_A_ROUND
    return 5 + round(2 * max(60 * minutes / (SHORTEST_STORM_SECONDS + calm), storms_for_goal))


def _prune(cluster, past):
    """With the real command, which also clears up after those that were killed."""
    number, keep_seconds = pruner.ask(cluster.journal, "command", past.next_cut())
    holdkeeper(cluster.url, "prune", f"--keep={keep_seconds}s", f"--archive={cluster.folder / ARCHIVES}", "--apply")
    cluster.journal.told(number, "ok")


def _await_calls(cluster, count_calls, more):
    goal = count_calls() + more
    wait_until(lambda: cluster.check() or count_calls() >= goal, timeout=120, what=f"{more} calls", interval=0.2)


def _calm(cluster, seconds):
    sql(cluster.url, policy.FAIL_LOST_JOBS)
    time.sleep(seconds)
    cluster.check()


def _await_catching_up(cluster):
    """Returns a time by which all credit that was due must be on record, on idle accounts too, and all events sent."""
    now = true_time()
    wait_until(lambda: not sql(cluster.url, _CREDIT_DUE, now), timeout=120, what="credit to catch up", interval=0.2)
    wait_until(lambda: not sql(cluster.url, _UNDELIVERED, now), timeout=120, what="deliveries", interval=0.2)
    return now


def _audit_and_check(cluster, injector):
    """The product's own checks must pass too. They run beside the audit."""
    caught_up_at = _await_catching_up(cluster)
    sql(cluster.url, "ANALYZE")
    commands = [["check"], ["audit", "verify", f"--archive={cluster.folder / ARCHIVES}"]]
    with ThreadPoolExecutor(1) as thread:
        checks = thread.map(lambda command: holdkeeper(cluster.url, *command, expect=None), commands)
        findings = _audit(cluster, injector, caught_up_at)
        for command, done in zip(commands, checks, strict=True):
            if done.returncode:
                findings.violate("5", f"`holdkeeper {' '.join(command)}` failed: {done.stdout}{done.stderr}")
    return findings


def _audit(cluster, injector, caught_up_at=-inf):
    (cluster.folder / _TIMES_FILE).write_text(json.dumps({"outages": injector.outages, "caught_up_at": caught_up_at}))
    return _audit_when_sealed(cluster.url, cluster.folder)


def _audit_when_sealed(url, folder):
    """Daemons may still be at work, so look for a snapshot in which everything is sealed."""
    with psycopg.connect(url) as connection, Ledger(url) as ledger:
        connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        while connection.execute("SELECT FROM holdkeeper.audit_pending LIMIT 1").rowcount:
            connection.rollback()
            sql(url, "SELECT holdkeeper.seal()")
        spend = ledger.using(connection).spend("2000-01-01", "2099-12-31")  # all of the run and its past
        return audit(connection, folder, spend, **json.loads((folder / _TIMES_FILE).read_text()))
