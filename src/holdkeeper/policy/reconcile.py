"""A policy's pass: list a page of open holds, ask about each with no transaction open, and apply the verdicts."""

import threading
from collections import Counter
from dataclasses import replace
from typing import get_args

from holdkeeper.db.connection import Database
from holdkeeper.db.results import hold_from_view
from holdkeeper.model import Outcome, OutcomeName, ReconcileReport
from holdkeeper.policy.failure_log import FailureLog
from holdkeeper.policy.reconcilers import Policy
from holdkeeper.policy.runner import Answer, Runner
from holdkeeper.policy.selection import Selection, cursor_after
from holdkeeper.policy.verdicts import Listener, Verdicts

OUTCOMES: tuple[OutcomeName, ...] = get_args(OutcomeName)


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
    verdicts = Verdicts(database, policy, {row["hold_id"]: row["version"] for row in rows}, bool(dry_run), listener)

    groups = runner.ask(policy, holds, stop) if policy else [[Answer(hold, "no_reconciler", None) for hold in holds]]
    for answers in groups:
        if stop.is_set():  # stopping kills the workers, which is no failure of the policy
            break
        verdicts.take(answers)
    verdicts.finish()

    outcomes = [verdicts.outcomes[hold.id] for hold in holds if hold.id in verdicts.outcomes]
    return summarise(outcomes, cursor_after(holds[-1]) if len(rows) > len(holds) else None)


def summarise(outcomes: list[Outcome], cursor: str | None) -> ReconcileReport:
    counts = Counter(outcome.outcome for outcome in outcomes)
    return ReconcileReport(len(outcomes), **{name: counts[name] for name in OUTCOMES}, cursor=cursor, outcomes=outcomes)
