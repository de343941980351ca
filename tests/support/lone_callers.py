"""Processes with one blocking caller each, as under gunicorn or Celery."""

import subprocess
import sys
from uuid import UUID

from support.commands import environment
from support.waiting import wait_until

# It catches no error, prints each settle that was acknowledged, and ends when its input is closed.
_PROGRAM = """
import select, sys
from holdkeeper import Ledger

with Ledger(timeout=60) as ledger:
    while not select.select([sys.stdin], [], [], 0)[0]:
        print(ledger.settle(ledger.reserve(sys.argv[1], 1, ttl=600).id, "0.25").id, flush=True)
"""


class LoneCallers:
    """One for each of `tenants`, which reserves and settles 0.25 without a rest. Use it in a `with`."""

    def __init__(self, url, tenants, folder):
        self._logs = [folder / f"settled{number}" for number in range(len(tenants))]
        self._processes = []
        for tenant, log in zip(tenants, self._logs, strict=True):
            with log.open("w") as output:
                command = [sys.executable, "-c", _PROGRAM, tenant]
                process = subprocess.Popen(command, env=environment(url), stdin=subprocess.PIPE, stdout=output)
            self._processes.append(process)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            process.stdin.close()
            process.wait()

    def wait_for_more_settles(self):
        goals = {log: len(log.read_text().split()) + 3 for log in self._logs}

        def each_has_more():
            assert {process.poll() for process in self._processes} == {None}
            return all(len(log.read_text().split()) >= goal for log, goal in goals.items())

        wait_until(each_has_more, timeout=100)

    def finish(self):
        """Return the ids of all acknowledged settles."""
        for process in self._processes:
            process.stdin.close()
        assert {process.wait(60) for process in self._processes} == {0}
        return [UUID(line) for log in self._logs for line in log.read_text().split()]
