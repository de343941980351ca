"""Each of the daemon's metrics, stated once. Only the gauges of budgets have a tenant label."""

import math
import time
from collections.abc import Callable
from functools import partial

from holdkeeper.audit.chain import Lags
from holdkeeper.daemon.instruments import Instruments
from holdkeeper.model import Budget, Outcome, TickReport

_TICK_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_POLICY_RESULTS = (
    *((outcome, "none") for outcome in ("kept", "released", "settled", "already_closed")),
    *(("kept", reason) for reason in ("changed", "callback_exit", "callback_timeout", "callback_invalid")),
    *(("failed", reason) for reason in ("locked", "database_error")),
)


class Metrics:
    def __init__(self, lost_log_lines: Callable[[], int]) -> None:
        self.consecutive_failures = 0
        self.pending = 0.0  # NaN while the holds are hidden
        self.oldest_pending_seconds = 0.0
        self.counted_at = -math.inf  # when those two were read
        self.lags = Lags(0, False, 0, 0, 0, None)
        self.policy_failures: dict[str, int] = {}
        self.undelivered_seconds = 0.0
        self.budgets: list[Budget] = []

        self._instruments = Instruments()
        counter, gauge = self._instruments.counter, self._instruments.gauge
        self._add_ticks = counter("ai_expiry_ticks_total", "Ticks, failed ones too.")
        self._add_processed = counter("ai_expiry_holds_processed_total", "Attempts to expire a hold.")
        self._add_succeeded = counter("ai_expiry_holds_succeeded_total", "Holds expired.")
        self._add_failed = counter("ai_expiry_holds_failed_total", "Attempts to expire a hold that failed.")
        self._record_duration = self._instruments.histogram(
            "ai_expiry_tick_duration_seconds", "How long ticks take.", _TICK_BUCKETS
        )
        self._add_outcomes = counter(
            "holdkeeper_policy_holds_total", "Holds that a policy was asked about.", ["outcome", "reason"]
        )
        for outcome, reason in _POLICY_RESULTS:
            self._add_outcomes(0, outcome, reason)
        self.count_webhook_attempts = counter(
            "holdkeeper_webhook_attempts_total", "Attempts to deliver an event.", ["outcome"]
        )
        for outcome in ("delivered", "failed"):
            self.count_webhook_attempts(0, outcome)
        self._instruments.observed_counter(
            "holdkeeper_log_lines_lost_total", "Log lines that stdout did not take.", lost_log_lines
        )

        # The one that ends in _total is a gauge too: it resets, and a counter would clash with the other's name.
        for name in ("ai_expiry_consecutive_failures", "ai_expiry_consecutive_failures_total"):
            gauge(name, "Ticks that have failed in a row.", lambda: self.consecutive_failures)
        gauge("cleanup_holds_pending_gauge", "Lapsed holds that are still to expire.", lambda: self.pending)
        gauge(
            "holdkeeper_oldest_pending_seconds",
            "How long ago the oldest pending hold lapsed.",
            # It goes on growing while the daemon cannot look, which is when an alert needs it.
            lambda: self.oldest_pending_seconds and self.oldest_pending_seconds + time.monotonic() - self.counted_at,
        )
        gauge(
            "holdkeeper_unsealed_seconds",
            "The age of the oldest change that is not in the chain yet.",
            lambda: self.lags.unsealed_seconds,
        )
        gauge(
            "holdkeeper_relay_lag_records",
            "Sealed records that the external writer does not have yet.",
            lambda: self.lags.relay_lag_records,
        )
        gauge(
            "holdkeeper_relay_stalled_seconds",
            "How long the relay has had work and made no progress.",
            lambda: self.lags.relay_stalled_seconds,
        )
        gauge(
            "holdkeeper_policy_failures",
            "Failures of this daemon's policies since the last clean pass of each.",
            lambda: sum(self.policy_failures.copy().values()),
        )
        gauge(
            "holdkeeper_webhook_undelivered_seconds",
            "The age of the oldest event that is still to be delivered.",
            lambda: self.undelivered_seconds,
        )

    def add_budget_gauges(self) -> None:
        descriptions = {
            "cap": "A budget's cap for the period, or its credit. An unlimited one has none.",
            "spent": "What a budget has spent in the period.",
            "held": "What a budget's open holds reserve.",
        }
        for figure, description in descriptions.items():
            read = partial(self._of_each_cap, figure)
            self._instruments.labelled_gauge(f"holdkeeper_budget_{figure}", description, ["tenant", "period"], read)

    def _of_each_cap(self, figure: str) -> dict[tuple[str, ...], float]:
        return {
            (budget.tenant, period): float(amount)
            for budget in self.budgets
            for period, cap in budget.balance.by_period.items()
            if (amount := getattr(cap, figure)) is not None
        }

    def count_tick(self, seconds: float, report: TickReport | None) -> None:
        self._record_duration(seconds)
        if report:
            self._add_processed(report.holds_processed)
            self._add_succeeded(report.holds_succeeded)
            self._add_failed(report.holds_failed)
        self._add_ticks(1)

    def count_outcome(self, outcome: Outcome) -> None:
        self._add_outcomes(1, outcome.outcome, outcome.reason or "none")

    def close(self) -> None:
        self._instruments.close()
