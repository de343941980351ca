"""Read the figures of the budgets that `--budget-metrics` names, on a thread of their own, so that no tick waits."""

from typing import Any

from holdkeeper.daemon.logs import log
from holdkeeper.daemon.state import State, error_fields
from holdkeeper.db.connection import Database
from holdkeeper.db.results import budget_from_view, budgets_query

MOST_BUDGETS = 1000


def keep_reading(state: State) -> None:
    has_warned = False
    while not state.stop.is_set():
        try:
            rows = _read(state)
            state.metrics.budgets = [budget_from_view(rows[name]) for name in sorted(rows)[:MOST_BUDGETS]]
            if len(rows) > MOST_BUDGETS and not has_warned:
                log.warning("budget_metrics_limited", budgets=MOST_BUDGETS, last=state.metrics.budgets[-1].tenant)
            has_warned = len(rows) > MOST_BUDGETS
        except Exception as error:
            state.metrics.budgets = []  # stale figures would be taken for current ones
            if not state.stop.is_set():
                log.warning("budget_metrics_failed", **error_fields(error))
        state.stop.wait(state.settings.tick_seconds)


def _read(state: State) -> dict[str, dict[str, Any]]:
    with Database(state.database.url, retry=False, size=1) as database:
        return {
            row["tenant"]: row
            for prefix in state.settings.budget_prefixes
            for row in database.rows(*budgets_query(prefix, None, MOST_BUDGETS + 1), needs="ledger")
        }
