"""One page of a policy's work: list open holds, ask about each with no transaction open, and apply the verdicts."""

import json
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, TypeAlias, get_args
from uuid import UUID

from holdkeeper.db.connection import Database
from holdkeeper.db.results import hold_from_view
from holdkeeper.errors import HoldkeeperError, Unavailable
from holdkeeper.model import Outcome, OutcomeName, ReconcileReport
from holdkeeper.policy.failure_log import FailureLog
from holdkeeper.policy.reconcilers import Policy
from holdkeeper.policy.runner import Answer, Runner
from holdkeeper.policy.selection import Selection, cursor_after

# How long a page waits, in all, for holds and budgets that others have locked.
_LOCK_WAIT_SECONDS = 3

OUTCOMES: tuple[OutcomeName, ...] = get_args(OutcomeName)
Listener: TypeAlias = Callable[[Outcome, str | None], None]


def reconcile_page(
    database: Database,
    runner: Runner,
    policy: Policy | None,
    selection: Selection,
    *,
    dry_run: bool,
    stop: threading.Event,
) -> ReconcileReport:
    failures = FailureLog(policy.name if policy else None)
    try:
        return _reconcile_page(database, runner, policy, selection, dry_run, stop, failures.add)
    finally:
        failures.write()


def reconcile_all(
    database: Database,
    runner: Runner,
    policy: Policy,
    selection: Selection,
    *,
    dry_run: bool,
    stop: threading.Event,
    listener: Listener,
) -> None:
    """Page after page, so that holds that are kept never hide later ones.

    `listener` is called with each outcome as it comes, with the amount settled or what went wrong.
    """
    failures = FailureLog(policy.name)

    def on_outcome(outcome: Outcome, detail: str | None) -> None:
        failures.add(outcome, detail)
        listener(outcome, detail)

    selection = selection.as_of_now(database)
    try:
        while not stop.is_set():
            report = _reconcile_page(database, runner, policy, selection, dry_run, stop, on_outcome)
            if report.cursor is None:
                return
            selection = replace(selection, after=report.cursor)
    finally:
        failures.write()


def _reconcile_page(
    database: Database,
    runner: Runner,
    policy: Policy | None,
    selection: Selection,
    dry_run: bool,
    stop: threading.Event,
    listener: Listener,
) -> ReconcileReport:
    rows = database.rows(*selection.query(), needs="ledger")
    if policy:
        runner.check(policy)
    holds = [hold_from_view(row) for row in rows[: selection.limit]]
    page = _Page(database, policy, {row["hold_id"]: row["version"] for row in rows}, bool(dry_run), listener)

    locked: list[Answer] = []
    groups = runner.ask(policy, holds, stop) if policy else [[Answer(hold, "no_reconciler", None) for hold in holds]]
    for answers in groups:
        if stop.is_set():  # stopping kills the workers, which is no failure of the policy
            break
        locked += page.apply(page.keep_all_but_verdicts(answers))
    page.apply_when_unlocked(locked)

    outcomes = [page.outcomes[hold.id] for hold in holds if hold.id in page.outcomes]
    return summarise(outcomes, cursor_after(holds[-1]) if len(rows) > len(holds) else None)


def summarise(outcomes: list[Outcome], cursor: str | None) -> ReconcileReport:
    counts = Counter(outcome.outcome for outcome in outcomes)
    return ReconcileReport(len(outcomes), **{name: counts[name] for name in OUTCOMES}, cursor=cursor, outcomes=outcomes)


class _Page:
    def __init__(
        self,
        database: Database,
        policy: Policy | None,
        versions: dict[UUID, int],
        dry_run: bool,
        listener: Listener,
    ) -> None:
        self._database = database
        self._name = policy.name if policy else None
        self._versions = versions
        self._dry_run = dry_run
        self._listener = listener
        self._outage: Unavailable | None = None
        self._locked_budgets: dict[UUID, str | None] = {}
        self.outcomes: dict[UUID, Outcome] = {}

    def keep_all_but_verdicts(self, answers: Iterable[Answer]) -> list[Answer]:
        verdicts = []
        for answer in answers:
            if answer.word in ("release", "settle"):
                verdicts.append(answer)
            else:
                self._record(answer, "kept", None if answer.word == "keep" else answer.word, answer.detail)
        return verdicts

    def apply(self, verdicts: list[Answer], wait_for: str | None = None) -> list[Answer]:
        """Return those whose hold or budget is locked."""
        if not verdicts:
            return []
        try:
            results = self._send(verdicts, wait_for)
        except HoldkeeperError as error:
            if len(verdicts) > 1 and not self._outage:  # so that one bad hold does not fail the others
                return [locked for verdict in verdicts for locked in self.apply([verdict], wait_for)]
            for verdict in verdicts:
                self._record(verdict, "failed", "database_error", str(error))
            return []
        locked = []
        for verdict, result in zip(verdicts, results, strict=True):
            match result["status"]:
                case "ok":
                    self._record(verdict, "settled" if verdict.word == "settle" else "released", None, verdict.detail)
                case "changed":
                    self._record(verdict, "kept", "changed")
                case "already_closed":
                    self._record(verdict, "already_closed", None)
                case "busy":
                    self._locked_budgets[verdict.hold.id] = result["message"]
                    locked.append(verdict)
                case status:
                    self._record(verdict, "failed", "database_error", result["message"] or status)
        return locked

    def apply_when_unlocked(self, locked: list[Answer]) -> None:
        deadline = time.monotonic() + _LOCK_WAIT_SECONDS
        while locked and time.monotonic() < deadline:
            budget = self._locked_budgets[locked[0].hold.id]
            if budget is None:  # the hold itself is locked, not a budget
                time.sleep(0.02)
            locked = self.apply(locked[1:] + locked[:1], budget)  # rotated, to wait for each budget in turn
        for verdict in locked:
            self._record(verdict, "failed", "locked", "Another transaction kept the hold or its budget locked.")

    def _send(self, verdicts: list[Answer], wait_for: str | None) -> list[dict[str, Any]]:
        if self._outage:  # one timeout is enough for a page
            raise self._outage
        calls = [
            {"op": v.word, "hold_id": v.hold.id.hex, "amount": v.detail}
            | {"seen_version": self._versions[v.hold.id], "policy": self._name}
            for v in verdicts
        ]
        try:
            if self._dry_run:
                return self._database.rows("SELECT * FROM holdkeeper.try_verdicts(%s::json)", [json.dumps(calls)])
            return self._database.submit("verdicts", json.dumps(calls), wait_for)
        except Unavailable as error:
            self._outage = error
            raise

    def _record(self, answer: Answer, name: OutcomeName, reason: str | None, detail: str | None = None) -> None:
        outcome = self.outcomes[answer.hold.id] = Outcome(answer.hold, name, reason)
        self._listener(outcome, detail)
