"""The processes of a run: a PostgreSQL, a proxy each for workers and daemons, and those."""

import asyncio
import itertools
import os
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path
from random import Random

from support import Proxy, environment, migrated, sql, wait_until

from chaos import policy
from chaos.breaks import clock_reading
from chaos.caller import Caller
from chaos.journal import CLOCK_OFFSET, Journal, true_time
from chaos.plan import JOB_PREFIX, MIDNIGHT
from holdkeeper import Ledger
from holdkeeper.local import LocalPostgres

SETTINGS = {
    # The worst that a host may have set: nothing is flushed unless the ledger insists.
    "synchronous_commit": "off",
    "wal_writer_delay": "10s",
    "checkpoint_timeout": "30s",  # keeps recovery short
    "dynamic_shared_memory_type": "mmap",
}
SKEWS_SECONDS = [3600, -3600, 40 * 86400, -40 * 86400, 30, -30]
# For each worker: its style, its callers, and their rest between stories.
FULL_LOAD = [("async", 250, 0), ("async", 250, 0), ("sync", 32, 0), ("sync", 1, 0), ("sync", 1, 0)]
LIGHT_LOAD = [("async", 8, 0.1), ("sync", 5, 0.1), ("sync", 1, 0.1)]


class Node:
    """A worker or a daemon, through all its lives. Whoever signals it holds its `lock`."""

    def __init__(self, name, url, folder, command, skews):
        self.lock = threading.Lock()
        self._name, self._url, self._folder, self._command, self._skews = name, url, folder, command, skews
        self._lives = itertools.count()
        self.process = None

    def start(self):
        life, skew = f"{self._name}.{next(self._lives)}", next(self._skews)
        env = {
            "PYTHONPATH": str(Path(__file__).resolve().parents[1]),
            "CHAOS_SKEW_SECONDS": str(skew),
            "PGOPTIONS": f"-c chaos.skew_seconds={skew}",  # read only by a break
        }
        with self._log.open("a") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", *self._command(life)],
                env=environment(self._url, env),
                cwd=self._folder,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            )

    def kill(self):
        if process := self.process:
            self.process = None
            process.kill()
            process.stdin.close()
            if process.wait() != -signal.SIGKILL:
                raise RuntimeError(f"{self._name} ended with {process.returncode}:\n{self._log.read_text()[-3000:]}")

    def check(self):
        if self.process and self.process.poll() is not None:
            self.kill()

    @property
    def _log(self):
        return self._folder / f"{self._name}.log"


class Cluster:
    def __init__(self, stack: ExitStack, folder, seed, load):
        """Everything ends with `stack`."""
        self.folder, self._seed = folder, seed
        self.server = stack.enter_context(LocalPostgres(settings=SETTINGS))
        self.url = migrated(self.server.url)
        stack.callback(os.environ.pop, CLOCK_OFFSET)
        self.move_clock(seconds_to_midnight=3600)
        sql(self.url, clock_reading("clock_timestamp()"))
        sql(self.url, policy.JOBS_TABLE)
        sql(self.url, "CREATE TABLE canary (crash integer)")
        self.worker_proxy = stack.enter_context(Proxy(self.url))
        self.daemon_proxy = stack.enter_context(Proxy(self.url))
        self.journal = Journal(folder, "simulator")
        stack.callback(self.journal.close)
        self._ledger = stack.enter_context(Ledger(self.url))
        self._callers = itertools.count()

        skews = itertools.cycle(SKEWS_SECONDS)
        daemon = ["chaos.daemon", "run", "--tick-seconds=5", f"--policy={JOB_PREFIX}=chaos.policy:decide"]
        daemon += ["--older-than=1s", "--policy-timeout=1s"]
        self.daemons = [Node(f"daemon{n}", self.daemon_proxy.url, folder, lambda _: daemon, skews) for n in (0, 1)]
        self.workers = [
            Node(f"seed{seed}.worker{n}", self.worker_proxy.url, folder, _worker_command(shape), skews)
            for n, shape in enumerate(load)
        ]
        for node in self.daemons + self.workers:
            stack.callback(node.kill)

    def move_clock(self, seconds_to_midnight):
        """Before any worker or daemon has started."""
        os.environ.pop(CLOCK_OFFSET, None)
        offset = os.environ[CLOCK_OFFSET] = str(round(MIDNIGHT - seconds_to_midnight - true_time()))
        sql(self.url, f"CREATE OR REPLACE FUNCTION public.clock_offset() RETURNS interval RETURN interval '{offset} s'")

    def start_daemons(self):
        for daemon in self.daemons:
            daemon.start()
        wait_until(self._is_covered, timeout=120, what="the policy's cover", interval=0.2)

    @contextmanager
    def working(self):
        for worker in self.workers:
            worker.start()
        yield
        for worker in self.workers:
            worker.kill()

    def check(self):
        for node in self.daemons + self.workers:
            node.check()

    def play(self, story, *arguments):
        """Run a story in this process, with no proxy."""
        name = f"seed{self._seed}.simulator.{next(self._callers)}"
        caller = Caller(name, self.url, self._ledger, self.journal, Random(name))
        outcome = asyncio.run(story(caller, *arguments))
        asyncio.run(caller.disconnect())
        return outcome

    def _is_covered(self):
        self.check()
        return sql(self.url, "SELECT FROM holdkeeper.policy")


def _worker_command(shape):
    return lambda life: ["chaos.worker", life, *map(str, shape)]
