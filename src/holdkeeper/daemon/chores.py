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
    is_wanted: str  # a query that has a row if there may be work
    function: str  # takes one batch of budgets, and returns how many
    again_from: int  # a batch of this many is followed by another
    between_passes: timedelta


CHORES = (
    Chore(
        name="idle_budgets",
        outcome="deleted",
        is_wanted="SELECT FROM holdkeeper.defaults WHERE settings ? 'delete_after'",
        function="holdkeeper.delete_idle_budgets",
        again_from=500,
        between_passes=timedelta(minutes=1),
    ),
    # Balances are right without this. It is how an account that makes no call gets its events.
    Chore(
        name="credit",
        outcome="caught_up",
        is_wanted="SELECT FROM holdkeeper.credit_account HAVING min(due_at) <= holdkeeper.clock()",
        function="holdkeeper.catch_up_credit",
        again_from=1,
        between_passes=timedelta(0),
    ),
)


class ChoreLoop:
    def __init__(self, state: State, url: str | None, chore: Chore) -> None:
        self._state = state
        self._url = url
        self._chore = chore
        self._has_ticked = threading.Event()
        self._last_pass_at: datetime | None = None

    def after_tick(self, at: datetime) -> None:
        """`at` is the database's time, which may also be set back."""
        if self._last_pass_at is None or abs(at - self._last_pass_at) >= self._chore.between_passes:
            self._last_pass_at = at
            if self._is_wanted():
                self._has_ticked.set()

    def _is_wanted(self) -> bool:
        """Asked on the ticks' connection, so that a daemon with no such work opens no other."""
        database = self._state.database
        try:
            return database.kind() == "ledger" and bool(database.rows(self._chore.is_wanted, is_quick=True))
        except HoldkeeperError as error:
            log.warning(f"{self._chore.name}_failed", **error_fields(error))
            return False

    def run(self) -> None:
        while self._has_ticked.wait() and not self._state.stop.is_set():
            self._has_ticked.clear()
            self._do_all()

    def _do_all(self) -> None:
        chore, stop, budgets = self._chore, self._state.stop, 0
        try:
            with Database(self._url, retry=False, size=1) as database:
                while not stop.is_set():
                    started = time.monotonic()
                    [batch] = database.rows(f"SELECT {chore.function}() AS count", is_quick=True)
                    budgets += batch["count"]
                    if batch["count"] < chore.again_from:
                        break
                    stop.wait(time.monotonic() - started)  # leaves the ledger's calls at least half of the time
        except Exception as error:
            if not stop.is_set():
                log.warning(f"{chore.name}_failed", **error_fields(error))
        if budgets:
            log.info(f"{chore.name}_{chore.outcome}", budgets=budgets)
