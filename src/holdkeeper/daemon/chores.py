"""Work on budgets that follows a tick. Each chore has its own thread, and a connection only while it has work."""

import threading
import time
from dataclasses import dataclass
from datetime import datetime, timedelta

from holdkeeper.daemon.logs import log
from holdkeeper.daemon.state import State, error_fields
from holdkeeper.db.connection import Database
from holdkeeper.errors import HoldkeeperError


@dataclass(frozen=True, slots=True)
class Chore:
    name: str  # its log lines are NAME_failed and NAME_OUTCOME
    outcome: str
    work_query: str  # returns a row if there may be work
    function: str  # takes one batch of budgets, and returns how many
    full_batch: int  # a batch of this many is followed by another
    between_passes: timedelta


CHORES = (
    Chore(
        name="idle_budgets",
        outcome="deleted",
        work_query="SELECT FROM holdkeeper.defaults WHERE settings ? 'delete_after'",
        function="holdkeeper.delete_idle_budgets",
        full_batch=500,
        between_passes=timedelta(minutes=1),
    ),
    # Balances are right without this. It gives an account that makes no call its audit records and events.
    Chore(
        name="credit",
        outcome="caught_up",
        work_query="SELECT FROM holdkeeper.credit_account HAVING min(due_at) <= holdkeeper.clock()",
        function="holdkeeper.catch_up_credit",
        full_batch=1,
        between_passes=timedelta(0),
    ),
)


class ChoreLoop:
    def __init__(self, state: State, url: str | None, chore: Chore) -> None:
        self._state = state
        self._url = url
        self._chore = chore
        self._is_due = threading.Event()
        self._last_pass_at: datetime | None = None

    def after_tick(self, at: datetime) -> None:
        """`at` is by the database's clock, which may jump back as well as forward."""
        if self._last_pass_at is None or abs(at - self._last_pass_at) >= self._chore.between_passes:
            self._last_pass_at = at
            if self._may_have_work():
                self._is_due.set()

    def _may_have_work(self) -> bool:
        """Asked on the ticks' connection, so that a daemon with no such work opens no other."""
        database = self._state.database
        try:
            return database.kind() == "ledger" and bool(database.rows(self._chore.work_query, is_quick=True))
        except HoldkeeperError as error:
            log.warning(f"{self._chore.name}_failed", **error_fields(error))
            return False

    def run(self) -> None:
        while self._is_due.wait() and not self._state.stop.is_set():
            self._is_due.clear()
            self._do_all()

    def _do_all(self) -> None:
        chore, stop, budgets = self._chore, self._state.stop, 0
        try:
            with Database(self._url, retry=False, size=1) as database:
                while not stop.is_set():
                    started = time.monotonic()
                    [batch] = database.rows(f"SELECT {chore.function}() AS count", is_quick=True)
                    budgets += batch["count"]
                    if batch["count"] < chore.full_batch:
                        break
                    stop.wait(time.monotonic() - started)  # leaves the ledger's calls at least half of the time
        except Exception as error:
            if not stop.is_set():
                log.warning(f"{chore.name}_failed", **error_fields(error))
        if budgets:
            log.info(f"{chore.name}_{chore.outcome}", budgets=budgets)
