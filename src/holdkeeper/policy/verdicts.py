"""Apply a policy's answers about one page of holds, and record what became of each hold."""

import json
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias
from uuid import UUID

from holdkeeper.db.connection import Database
from holdkeeper.errors import HoldkeeperError, Unavailable
from holdkeeper.model import Outcome, OutcomeName
from holdkeeper.policy.reconcilers import Policy
from holdkeeper.policy.runner import Answer

# How long a page waits, in all, for holds and budgets that others have locked.
_LOCK_WAIT_SECONDS = 3

Listener: TypeAlias = Callable[[Outcome, str | None], None]


class Verdicts:
    """`versions` are the holds' when they were listed. A hold that has changed since is kept."""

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
        self._locked: list[Answer] = []
        self._locked_budgets: dict[UUID, str | None] = {}  # by hold; None if the hold itself is locked
        self.outcomes: dict[UUID, Outcome] = {}

    def take(self, answers: Iterable[Answer]) -> None:
        """Release or settle without waiting for a lock. Any other answer keeps its hold."""
        verdicts = []
        for answer in answers:
            if answer.kind in ("release", "settle"):
                verdicts.append(answer)
            else:
                self._record(answer, "kept", None if answer.kind == "keep" else answer.kind, answer.detail)
        self._locked += self._apply(verdicts)

    def finish(self) -> None:
        """Retry the verdicts that met a lock."""
        locked, deadline = self._locked, time.monotonic() + _LOCK_WAIT_SECONDS
        while locked and time.monotonic() < deadline:
            budget = self._locked_budgets[locked[0].hold.id]
            if budget is None:
                time.sleep(0.02)
            locked = self._apply(locked[1:] + locked[:1], budget)  # rotated, to wait for each budget in turn
        for verdict in locked:
            self._record(verdict, "failed", "locked", "Another transaction kept the hold or its budget locked.")

    def _apply(self, verdicts: list[Answer], wait_for: str | None = None) -> list[Answer]:
        """Return those whose hold or budget is locked."""
        if not verdicts:
            return []
        try:
            results = self._send(verdicts, wait_for)
        except HoldkeeperError as error:
            if len(verdicts) > 1 and not self._outage:  # so that one bad hold does not fail the others
                return [locked for verdict in verdicts for locked in self._apply([verdict], wait_for)]
            for verdict in verdicts:
                self._record(verdict, "failed", "database_error", str(error))
            return []
        locked = []
        for verdict, result in zip(verdicts, results, strict=True):
            match result["status"]:
                case "ok":
                    self._record(verdict, "settled" if verdict.kind == "settle" else "released", None, verdict.detail)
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

    def _send(self, verdicts: list[Answer], wait_for: str | None) -> list[dict[str, Any]]:
        if self._outage:  # one timeout is enough for a page
            raise self._outage
        calls = [
            {"op": v.kind, "hold_id": v.hold.id.hex, "amount": v.detail}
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
