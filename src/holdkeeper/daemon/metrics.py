"""The daemon's OpenTelemetry instruments. None has a unit, which would add a suffix to its name, or a tenant."""

import math
import os
import re
import time
from collections.abc import Callable, Iterable

from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.metrics import Counter, Observation
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource

from holdkeeper.audit.chain import Lags
from holdkeeper.daemon.logs import log
from holdkeeper.errors import InvalidInput
from holdkeeper.model import Outcome, TickReport

_TICK_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_POLICY_RESULTS = (
    *((outcome, None) for outcome in ("kept", "released", "settled", "already_closed")),
    *(("kept", reason) for reason in ("changed", "callback_exit", "callback_timeout", "callback_invalid")),
    *(("failed", reason) for reason in ("locked", "database_error")),
)


def _push_readers() -> list[MetricReader]:
    if not any(re.match("OTEL_EXPORTER_OTLP_(?!TRACES|LOGS)", name) and value for name, value in os.environ.items()):
        return []
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_METRICS_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    if protocol not in (None, "", "http/protobuf"):
        log.warning("otlp_protocol_ignored", wanted=protocol, used="http/protobuf")
    from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter  # slow to import

    try:
        return [PeriodicExportingMetricReader(OTLPMetricExporter())]
    except ValueError as error:
        raise InvalidInput(f"An OTEL_ variable has a value that cannot be used ({error}); correct it.") from None


class Metrics:
    def __init__(self) -> None:
        self.consecutive_failures = 0
        self.pending = 0
        self.oldest_pending_seconds = 0.0
        self.counted_at = -math.inf  # when those two were read
        self.lags = Lags(0, False, 0, 0, 0, None)
        self.policy_failures: dict[str, int] = {}

        self._provider = MeterProvider(
            [PrometheusMetricReader(scope_info_enabled=False), *_push_readers()],
            Resource.create({} if "OTEL_SERVICE_NAME" in os.environ else {"service.name": "holdkeeper"}),
            shutdown_on_exit=False,
        )
        self._meter = self._provider.get_meter("holdkeeper")
        self._ticks = self._counter("ai_expiry_ticks_total", "Ticks, failed ones too.")
        self._processed = self._counter("ai_expiry_holds_processed_total", "Attempts to expire a hold.")
        self._succeeded = self._counter("ai_expiry_holds_succeeded_total", "Holds expired.")
        self._failed = self._counter("ai_expiry_holds_failed_total", "Attempts to expire a hold that failed.")
        self._duration = self._meter.create_histogram(
            "ai_expiry_tick_duration_seconds",
            description="How long ticks take.",
            explicit_bucket_boundaries_advisory=_TICK_BUCKETS,
        )
        self._outcomes = self._meter.create_counter(
            "holdkeeper_policy_holds_total", description="Holds that a policy was asked about."
        )
        for outcome, reason in _POLICY_RESULTS:
            self._count_outcome(0, outcome, reason)

        # The one that ends in _total is a gauge too: it resets, and as a counter it would collide with its twin.
        for name in ("ai_expiry_consecutive_failures", "ai_expiry_consecutive_failures_total"):
            self._gauge(name, "Ticks that have failed in a row.", lambda: self.consecutive_failures)
        self._gauge("cleanup_holds_pending_gauge", "Lapsed holds that are still to expire.", lambda: self.pending)
        self._gauge(
            "holdkeeper_oldest_pending_seconds",
            "How long ago the oldest pending hold lapsed.",
            # It goes on growing while the daemon cannot look, which is when an alert needs it.
            lambda: self.oldest_pending_seconds and self.oldest_pending_seconds + time.monotonic() - self.counted_at,
        )
        self._gauge(
            "holdkeeper_unsealed_seconds",
            "The age of the oldest change that is not in the chain yet.",
            lambda: self.lags.unsealed_seconds,
        )
        self._gauge(
            "holdkeeper_relay_lag_records",
            "Sealed records that the external writer does not have yet.",
            lambda: self.lags.relay_lag_records,
        )
        self._gauge(
            "holdkeeper_relay_stalled_seconds",
            "How long the relay has had work and made no progress.",
            lambda: self.lags.relay_stalled_seconds,
        )
        self._gauge(
            "holdkeeper_policy_failures",
            "Failures of this daemon's policies since the last clean pass of each.",
            lambda: sum(self.policy_failures.copy().values()),
        )

    def count_tick(self, seconds: float, report: TickReport | None) -> None:
        self._duration.record(seconds)
        if report:
            self._processed.add(report.holds_processed)
            self._succeeded.add(report.holds_succeeded)
            self._failed.add(report.holds_failed)
        self._ticks.add(1)

    def count_outcome(self, outcome: Outcome) -> None:
        self._count_outcome(1, outcome.outcome, outcome.reason)

    def close(self) -> None:
        """Push the last figures. With the collector down this takes many seconds, so do not wait for it."""
        self._provider.shutdown()

    def _count_outcome(self, count: int, outcome: str, reason: str | None) -> None:
        self._outcomes.add(count, {"outcome": outcome, "reason": reason or "none"})

    def _counter(self, name: str, description: str) -> Counter:
        counter = self._meter.create_counter(name, description=description)
        counter.add(0)
        return counter

    def _gauge(self, name: str, description: str, read: Callable[[], float]) -> None:
        def observe(options: object) -> Iterable[Observation]:
            return [Observation(read())]

        self._meter.create_observable_gauge(name, [observe], description=description)
