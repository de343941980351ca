"""`holdkeeper demo`: real workers and the real daemon, on a throwaway database."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from holdkeeper.audit.chain import current_head, read_chain
from holdkeeper.audit.verify import verify
from holdkeeper.cli.output import cell, print_table, say
from holdkeeper.client.ledger import Ledger
from holdkeeper.daemon.process import Daemon
from holdkeeper.daemon.settings import Settings
from holdkeeper.db.connection import Database
from holdkeeper.db.threads import in_background
from holdkeeper.errors import HoldkeeperError
from holdkeeper.local import LocalPostgres
from holdkeeper.reports.holds import list_holds

_POLICY = """
SELECT CASE state WHEN 'running' THEN 'keep' ELSE 'release' END AS decision, NULL AS amount
FROM jobs WHERE 'job:' || name = %(reference)s
"""


def run_demo() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for name in [name for name in os.environ if name.startswith(("OTEL_", "DJANGO_", "PG"))]:
        del os.environ[name]  # they are meant for real servers
    say("Starting a throwaway PostgreSQL...", "dim")
    with (
        LocalPostgres() as server,
        Ledger(server.url) as ledger,
        Database(server.url) as database,
        ExitStack() as stack,
    ):
        ledger.migrate()
        ledger.set_budget("acme", cap=100)

        _step("1. Two workers each hold 5 on a 2 s lease, and pay 0.4 for their progress. One gets SIGKILL.")
        killed, patient = (stack.enter_context(_worker(server.url, name)) for name in ("killed", "long"))
        killed.kill()
        say("   Two render jobs, of the same age, each hold 20 with no lease. The job table says that one has failed.")
        jobs = "CREATE TABLE jobs (name, state) AS VALUES ('alive', 'running'), ('dead', 'failed')"
        database.run(lambda connection: connection.execute(jobs))
        for job in ("alive", "dead"):
            ledger.reserve("acme", 20, ttl=None, reference=f"job:{job}")
        _wait_until(lambda: any(hold["lapsed"] for hold in list_holds(database, limit=10)))
        _show(ledger, database)

        _step("2. The daemon starts, with a policy that reads the job table. It gives leases 5 s of grace first.")
        with _daemon(server.url):
            _wait_until(lambda: len(list_holds(database, limit=10)) <= 2)
        _show(ledger, database)
        say("   The killed worker pays only for its progress. The long one outlived its first lease, and holds on.")
        say("   Age could not tell the two jobs apart; the policy did.")

        _step("3. The long worker finishes, and settles at 3.2.")
        patient.communicate()
        _show(ledger, database)

        _step("4. Every change is in a hash chain.")
        head = current_head(database)
        say(f"   {verify(read_chain(database), head).message}", "green")

        _step("5. Someone with the owner's rights edits the settle's record, to make it cheaper.")
        database.run(
            lambda connection: connection.execute(
                """ALTER TABLE holdkeeper.audit DISABLE TRIGGER append_only;
                   UPDATE holdkeeper.audit SET extra = extra || '{"amount_usd": "0.2"}'
                   WHERE extra ->> 'kind' = 'ai.hold_settled'"""
            )
        )
        say(f"   {verify(read_chain(database), head).message}", "red")
    say()
    say("The database is gone again. For one that stays, run `holdkeeper dev`.", "dim")


def _step(text: str) -> None:
    say()
    say(text, "bold")


def _show(ledger: Ledger, database: Database) -> None:
    holds = sorted(list_holds(database, state=None, limit=10), key=lambda hold: hold["held_at"])
    say()
    print_table(holds, "reference", "amount", "charged", "state", "refund_reason", "closed_by")
    balance = ledger.balance("acme")
    say(f"Of a cap of 100: spent {cell(balance.spent)}, held {cell(balance.held)}, available {cell(balance.available)}")
    say()


def _wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        if time.monotonic() > deadline:
            raise HoldkeeperError("The demo waited a minute for its holds to change; try again on a quieter machine.")
        time.sleep(0.1)


@contextmanager
def _worker(url: str, name: str) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(
        [sys.executable, str(Path(__file__).with_name("demo_worker.py")), f"stream:{name}", "0.4", "3.2"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"HOLDKEEPER_DATABASE_URL": url, "PYTHONSAFEPATH": "1"},
        start_new_session=True,
    ) as worker:
        try:
            if not worker.stdout or not worker.stdout.readline():
                raise HoldkeeperError("A worker of the demo did not start; see its error above.")
            yield worker
        finally:
            worker.kill()  # after Ctrl-C it would outlive the database
            worker.wait()


@contextmanager
def _daemon(url: str) -> Iterator[None]:
    stop: signal.Signals | None = None
    with tempfile.NamedTemporaryFile("w", suffix=".sql") as policy:
        print(_POLICY, file=policy, flush=True)
        settings = Settings(
            5, policies={"job:": policy.name}, older_than=0, metrics_address=False, relay_command=False, webhook=None
        )
        # It stays open, since all of this process's logs go to it from here on.
        daemon = Daemon(url, settings, Path(os.devnull).open("w"))  # noqa: SIM115
    running = in_background("daemon", lambda: daemon.run(lambda: stop))
    try:
        yield
    finally:
        stop = signal.SIGTERM
        running.result()
