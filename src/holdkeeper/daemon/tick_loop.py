"""Run ticks: choose the pause after each, and report it to the log, the metrics and `status`."""

import math
import time
from collections.abc import Callable

from holdkeeper.daemon.contact import Contact
from holdkeeper.daemon.logs import log
from holdkeeper.daemon.state import State, backoff_seconds, error_fields
from holdkeeper.errors import HoldkeeperError, InvalidInput, Unavailable
from holdkeeper.sweep import HoldsHidden, Tick, backlog, has_lapsed_leases, run_tick
from holdkeeper.values import without_passwords

_ALARMING_FAILURES = 10
_LOCKED_RETRY_SECONDS = 5  # after a tick that had to leave holds, and could expire none


class TickLoop:
    def __init__(self, state: State, contact: Contact) -> None:
        self._state = state
        self._contact = contact

    def run(self, before_first_tick: Callable[[], None], after_tick: Callable[[], None]) -> None:
        state = self._state
        is_prepared = False
        while not state.stop.is_set():
            started = time.monotonic()
            try:
                renewable_before = self._contact.touch()
                if not is_prepared:
                    before_first_tick()
                    is_prepared = True
                tick = run_tick(state.database, renewable_before)
            except Exception as error:
                if isinstance(error, InvalidInput) and not is_prepared:
                    raise  # a wrong setting, so trying again cannot help
                if not state.stop.is_set():
                    state.stop.wait(self._after_failure(error, time.monotonic() - started))
            else:
                pause = self._after_success(tick, time.monotonic() - started)
                after_tick()
                self._sleep(pause, until_grace_ends=renewable_before == "-infinity" and self._has_spared_leases())

    def problem(self) -> str | None:
        """For /healthz. None if the last tick succeeded."""
        state = self._state
        return state.last_error or (None if state.last_tick_id else "The first tick has not finished yet.")

    def _after_success(self, tick: Tick, seconds: float) -> float:
        """Return the pause before the next tick, as `_after_failure` does."""
        state, metrics, report = self._state, self._state.metrics, tick.report
        is_catching_up = state.settings.catch_up and tick.left_some and report.holds_succeeded > 0
        state.last_tick_id, state.last_error, metrics.consecutive_failures = report.tick_id, None, 0
        # Counting a large backlog after every tick would make draining it quadratic.
        if is_catching_up and time.monotonic() < metrics.counted_at + state.settings.tick_seconds:
            metrics.pending = max(metrics.pending - report.holds_succeeded, 0)
        elif not state.stop.is_set():  # a late touch would bring back the row of a daemon that has signed off
            self._publish()
        metrics.count_tick(seconds, report)
        log.info(
            "expiry_tick_complete",
            holds_processed=report.holds_processed,
            holds_succeeded=report.holds_succeeded,
            holds_failed=report.holds_failed,
            duration_ms=report.duration_ms,
            tick_id=report.tick_id,
            head=str(tick.head),
        )
        if is_catching_up:
            return seconds
        return _LOCKED_RETRY_SECONDS if state.settings.catch_up and tick.left_some else state.settings.tick_seconds

    def _after_failure(self, error: Exception, seconds: float) -> float:
        state, metrics = self._state, self._state.metrics
        state.last_error = without_passwords(str(error) or repr(error))
        metrics.consecutive_failures += 1
        metrics.count_tick(seconds, None)
        failures, pause = metrics.consecutive_failures, backoff_seconds(metrics.consecutive_failures)
        log.error("expiry_tick_failed", **error_fields(error), consecutive_failures=failures, retry_in_seconds=pause)
        if failures >= _ALARMING_FAILURES:
            log.error("expiry_consecutive_failures_threshold", consecutive_failures=failures)
        if self._contact.is_up.is_set():
            if isinstance(error, Unavailable):
                self._contact.mark_broken()
            self._publish()
        return pause

    def _publish(self) -> None:
        """Bring `status` and the gauges up to date. If that fails, the next tick will say why."""
        metrics = self._state.metrics
        try:
            self._contact.touch()
            metrics.pending, oldest_seconds = backlog(self._state.database)
            metrics.counted_at = time.monotonic()
            metrics.oldest_pending_seconds = oldest_seconds or 0
        except HoldsHidden:
            metrics.pending = math.nan
        except HoldkeeperError:
            pass

    def _has_spared_leases(self) -> bool:
        state = self._state
        try:
            return state.metrics.pending > 0 and has_lapsed_leases(state.database)
        except HoldkeeperError:  # the next tick will say why
            return True

    def _sleep(self, seconds: float, *, until_grace_ends: bool) -> None:
        """Lost contact ends the sleep early, so that an outage shows at once and reconnecting starts at 1 s."""
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0:
            if self._state.stop.wait(min(left, 0.25)) or not self._contact.is_up.is_set():
                return
            if until_grace_ends and self._contact.grace.is_over:
                return
