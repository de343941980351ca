"""The processes of a run: a PostgreSQL, the workers, daemons, HTTP servers and pruner, and their proxies."""

import asyncio
import itertools
import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path
from random import Random

from support import Proxy, environment, migrated, sql, wait_until
from support.servers import make_key

from chaos import limits, policy, webhook
from chaos.breaks import clock_reading
from chaos.caller import Caller
from chaos.journal import CLOCK_OFFSET, Journal, true_time
from chaos.plan import JOB_PREFIX, KEYS, MIDNIGHT, SERVERS_FILE
from chaos.worker import Shape
from holdkeeper import Ledger, sweep
from holdkeeper.local import LocalPostgres
from holdkeeper.local.folder import free_port

SETTINGS = {
    # The worst that a host may have set: nothing is flushed unless the ledger insists.
    "synchronous_commit": "off",
    "wal_writer_delay": "10s",
    "checkpoint_timeout": "30s",  # keeps recovery short
    "autovacuum_naptime": "10s",  # each crash resets the counts that it goes by
    "shared_buffers": "1GB",
    "dynamic_shared_memory_type": "mmap",
}
SKEWS_SECONDS = [3600, -3600, 40 * 86400, -40 * 86400, 30, -30]
FULL_LOAD = [
    Shape("async", 250, http_callers=100),
    Shape("async", 250, on_outage="allow"),
    Shape("sync", 32),
    Shape("sync", 1),
    Shape("sync", 1),
]
BULK_LOAD = [Shape("async", 300, 0.5, is_bulk=True)] * 2
LIGHT_LOAD = [Shape("async", 7, 0.1, http_callers=3), Shape("sync", 6, 0.1, on_outage="allow"), Shape("sync", 1, 0.1)]


class Node:
    """A worker, a daemon, an HTTP server or the pruner, through all its lives. Whoever signals it holds its `lock`."""

    def __init__(self, name, url, folder, command, skews, variables=()):
        self._variables = dict(variables)
        self.lock = threading.Lock()
        self._name, self._url, self._folder, self._command, self._skews = name, url, folder, command, skews
        self._lives = itertools.count()
        self.process = None

    def start(self):
        life, skew = f"{self._name}.{next(self._lives)}", next(self._skews)
        env = {
            "PYTHONPATH": str(Path(__file__).resolve().parents[1]),
            "PYTHONDONTWRITEBYTECODE": None,  # or each restart would compile all its imports
            "CHAOS_SKEW_SECONDS": str(skew),
            "PGOPTIONS": f"-c chaos.skew_seconds={skew}",  # read only by a break
        }
        with self._log.open("a") as log:
            self._life_in_log = log.tell()
            self.process = subprocess.Popen(
                [sys.executable, "-m", *self._command(life)],
                env=environment(self._url, env | self._variables),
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
                raise self._bad_end(process)

    def terminate(self):
        """A server exits 0, unless it says that it has costs that it could not send."""
        self.process.terminate()
        if self.process.wait(120) != bool(self.times_logged("could not be sent")):
            raise self._bad_end(self.process)
        self.process.stdin.close()
        self.process = None

    def times_logged(self, text):
        """In this life."""
        with self._log.open("rb") as log:
            log.seek(self._life_in_log)
            return log.read().count(text.encode())

    def check(self):
        if self.process and self.process.poll() is not None:
            self.kill()

    def _bad_end(self, process):
        return RuntimeError(f"{self._name} ended with {process.returncode}:\n{self._log.read_text()[-3000:]}")

    @property
    def _log(self):
        return self._folder / f"{self._name}.log"


class Cluster:
    def __init__(self, stack: ExitStack, folder, seed, load, database_folder=None):
        """Everything ends with `stack`. With no `database_folder`, the database is a throwaway."""
        self.folder, self._seed = folder, seed
        self.server = stack.enter_context(LocalPostgres(database_folder, settings=SETTINGS))
        self.url = migrated(self.server.url)
        stack.callback(os.environ.pop, CLOCK_OFFSET)
        self.move_clock(seconds_to_midnight=3600)
        sql(self.url, clock_reading("clock_timestamp()"))
        sql(self.url, policy.JOBS_TABLE)
        sql(self.url, "CREATE TABLE canary (crash integer)")
        self.worker_proxy = stack.enter_context(Proxy(self.url))
        self.daemon_proxy = stack.enter_context(Proxy(self.url))
        # The worker that allows blocks in an outage has its own, so that it can be cut off while the others go on.
        self.lenient_proxy = stack.enter_context(Proxy(self.url))
        self.proxies = [self.worker_proxy, self.daemon_proxy, self.lenient_proxy]
        self.journal = Journal(folder, "simulator")
        stack.callback(self.journal.close)
        self._ledger = stack.enter_context(Ledger(self.url))
        self._callers = itertools.count()

        skews = itertools.cycle(SKEWS_SECONDS)
        daemon = ["chaos.command", "run", "--tick-seconds=5", f"--policy={JOB_PREFIX}=chaos.policy:decide"]
        daemon += ["--older-than=1s", "--policy-timeout=1s"]
        receiver = stack.enter_context(webhook.receiver(folder, seed))
        self.daemons = [
            Node(f"daemon{n}", self.daemon_proxy.url, folder, lambda _: daemon, skews, receiver.env) for n in (0, 1)
        ]
        urls = {"refuse": self.worker_proxy.url, "allow": self.lenient_proxy.url}
        self.workers = [
            Node(f"seed{seed}.worker{n}", urls[shape.on_outage], folder, _worker_command(shape), skews)
            for n, shape in enumerate(load)
        ]
        self.lenient_worker = self.workers[[shape.on_outage for shape in load].index("allow")]
        self._http_ports = [free_port(), free_port()]
        self.http_servers = [
            Node(f"http{n}", self.worker_proxy.url, folder, _serve_command(port), skews)
            for n, port in enumerate(self._http_ports)
        ]
        self.pruner = Node("pruner", self.daemon_proxy.url, folder, lambda life: ["chaos.pruner", life], skews)
        self._nodes = [*self.daemons, *self.http_servers, *self.workers, self.pruner]
        for node in self._nodes:
            stack.callback(node.kill)

    def move_clock(self, seconds_to_midnight):
        """Before any worker or daemon has started."""
        os.environ.pop(CLOCK_OFFSET, None)
        offset = os.environ[CLOCK_OFFSET] = str(round(MIDNIGHT - seconds_to_midnight - true_time()))
        sql(self.url, f"CREATE OR REPLACE FUNCTION public.clock_offset() RETURNS interval RETURN interval '{offset} s'")

    def sweep(self):
        """In place of the daemons, before any has started."""
        sweep.run_tick(self._ledger._database)
        sql(self.url, limits.DELETE_IDLE)

    def start_daemons(self):
        for daemon in self.daemons:
            daemon.start()
        wait_until(self._is_covered, timeout=120, what="the policy's cover", interval=0.2)

    def start_http_servers(self):
        """Before the workers, who then have HTTP callers too."""
        secrets = {name: make_key(self.url, can, *prefixes, name=name) for name, (can, prefixes) in KEYS.items()}
        (self.folder / SERVERS_FILE).write_text(json.dumps({"ports": self._http_ports, "secrets": secrets}))
        for server in self.http_servers:
            server.start()

    def await_http_servers(self):
        for server in self.http_servers:
            await_serving(server)

    @contextmanager
    def working(self):
        for worker in self.workers:
            worker.start()
        yield
        for worker in self.workers:
            worker.kill()

    def check(self):
        for node in self._nodes:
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


def await_serving(server):
    wait_until(lambda: server.check() or server.times_logged("process_start"), 120, "a server", interval=0.1)


def _worker_command(shape):
    return lambda life: ["chaos.worker", life, json.dumps(shape)]


def _serve_command(port):
    return lambda _: ["chaos.command", "serve", f"--port={port}"]
