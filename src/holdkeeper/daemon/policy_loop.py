"""The loop of one policy. It has its own thread, connection and workers, so a hanging policy delays nothing else."""

import time
from collections import Counter
from contextlib import suppress

from holdkeeper.daemon.logs import log
from holdkeeper.daemon.state import State, error_fields
from holdkeeper.db.connection import Database
from holdkeeper.db.threads import in_background
from holdkeeper.errors import HoldkeeperError, Unavailable
from holdkeeper.model import Outcome
from holdkeeper.policy import cover
from holdkeeper.policy.reconcile import OUTCOMES, reconcile_all
from holdkeeper.policy.reconcilers import prepare
from holdkeeper.policy.runner import Runner
from holdkeeper.policy.selection import Selection
from holdkeeper.values import printable

_CHECK_SECONDS = 15
_SAVE_EVERY_SECONDS = 5


class PolicyLoop:
    def __init__(self, state: State, url: str | None, prefix: str, reconciler: str) -> None:
        self._state = state
        self._prefix = prefix
        self._database = Database(url, size=1)
        self._policy = prepare(reconciler, self._database, state.settings.policy_timeout)
        self._runner = Runner()
        self._is_checked = False
        self._counts: Counter[str] = Counter()  # of this pass
        self._unsaved_failures = 0
        self._error: str | None = None  # the last of this pass
        self._saved_at = 0.0

    def check(self) -> None:
        """Raise if the policy cannot be loaded. Ticks wait for this, so it gives up on one that is slow to load."""
        if not self._is_checked:
            with suppress(Unavailable):
                with suppress(TimeoutError):
                    in_background("policy-check", lambda: self._runner.check(self._policy)).result(_CHECK_SECONDS)
                self._is_checked = True

    def record_cover(self) -> None:
        self.check()  # the database may have been away the first time
        cover.cover(self._state.database, self._prefix, self._policy.name)

    def close(self) -> None:
        self._runner.close()

    def run(self) -> None:
        stop = self._state.stop
        selection = Selection(self._state.settings.older_than, covered_by=self._prefix)
        while not stop.is_set():
            started = self._saved_at = time.monotonic()
            self._counts, self._error = Counter(), None
            try:
                reconcile_all(
                    self._database,
                    self._runner,
                    self._policy,
                    selection,
                    dry_run=False,
                    stop=stop,
                    listener=self._on_outcome,
                )
            except Exception as error:
                if not stop.is_set():
                    self._count_failure(str(error))
                    log.error("policy_pass_failed", prefix=self._prefix, **error_fields(error))
            else:
                if stop.is_set():  # cut short
                    return
                log.info(
                    "policy_pass_complete",
                    prefix=self._prefix,
                    policy=self._policy.name,
                    examined=self._counts.total(),
                    **{name: self._counts[name] for name in OUTCOMES},
                    last_error=self._error,
                    duration_ms=round((time.monotonic() - started) * 1000),
                )
            if not stop.is_set():
                self._save_status(ends_clean_pass=self._error is None)
                stop.wait(self._state.settings.tick_seconds)

    def _on_outcome(self, outcome: Outcome, detail: str | None) -> None:
        self._counts[outcome.outcome] += 1
        self._state.metrics.count_outcome(outcome)
        if outcome.is_failure:
            cause = (detail or "").partition("\n")[0]
            self._count_failure(f"{outcome.reason}: {cause}")
        if time.monotonic() > self._saved_at + _SAVE_EVERY_SECONDS:
            self._save_status(ends_clean_pass=False)

    def _count_failure(self, error: str) -> None:
        self._error = printable(self._state.settings.without_secrets(error)[:500])
        self._unsaved_failures += 1
        failures = self._state.metrics.policy_failures
        failures[self._prefix] = failures.get(self._prefix, 0) + 1

    def _save_status(self, *, ends_clean_pass: bool) -> None:
        if ends_clean_pass:
            self._state.metrics.policy_failures[self._prefix] = 0
        with suppress(HoldkeeperError):  # the ticks report an outage
            if not cover.note_run(
                self._database, self._prefix, self._unsaved_failures, self._error, ends_clean_pass=ends_clean_pass
            ):
                log.warning("policy_not_covering", prefix=self._prefix, cure="restart with or without this --policy")
            self._unsaved_failures = 0
        self._saved_at = time.monotonic()
