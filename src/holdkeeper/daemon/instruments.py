"""Counters, gauges and histograms that are both served to Prometheus and pushed over OTLP.

The figures for Prometheus are kept here, not in OpenTelemetry's SDK, so no OTEL_ variable can empty /metrics.
"""

import os
import re
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence

from opentelemetry.metrics import Observation
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from prometheus_client.core import REGISTRY, CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from holdkeeper.daemon.logs import log
from holdkeeper.errors import InvalidInput


def _is_push_wanted() -> bool:
    exporters = os.environ.get("OTEL_METRICS_EXPORTER", "").strip().lower() or "otlp"
    return (
        any(re.match("OTEL_EXPORTER_OTLP_(?!TRACES|LOGS)", name) and value for name, value in os.environ.items())
        and "otlp" in exporters
        and os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() != "true"
    )


def _push_reader() -> MetricReader:
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_METRICS_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    if protocol not in (None, "", "http/protobuf"):
        log.warning("otlp_protocol_ignored", wanted=protocol, used="http/protobuf")
    from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter  # slow to import

    try:
        return PeriodicExportingMetricReader(OTLPMetricExporter())
    except ValueError as error:
        raise InvalidInput(f"An OTEL_ variable has a value that cannot be used ({error}); correct it.") from None


class Instruments(Collector):
    """No instrument states a unit, since an OTLP collector would append it to the metric's name."""

    def __init__(self) -> None:
        service_name = OTELResourceDetector().detect().attributes.get(SERVICE_NAME) or "holdkeeper"
        resource = Resource.create({SERVICE_NAME: service_name})
        self._is_pushed = _is_push_wanted()
        self._provider = MeterProvider([_push_reader()] if self._is_pushed else [], resource, shutdown_on_exit=False)
        self._meter = self._provider.get_meter("holdkeeper")
        self._lock = threading.Lock()
        self._families: list[Callable[[], Metric]] = []
        REGISTRY.register(self)
        REGISTRY.set_target_info(
            {re.sub("^(?=[0-9])|[^a-zA-Z0-9]", "_", name): str(value) for name, value in resource.attributes.items()}
        )

    def collect(self) -> Iterable[Metric]:
        with self._lock:
            return [family() for family in self._families]

    def close(self) -> None:
        """Push the last figures. With the collector down this takes many seconds, so do not wait for it."""
        self._provider.shutdown()

    def gauge(self, name: str, description: str, read: Callable[[], float]) -> None:
        self._meter.create_observable_gauge(name, [lambda options: [Observation(read())]], description=description)
        self._families.append(lambda: GaugeMetricFamily(name, description, read()))

    def labelled_gauge(
        self, name: str, description: str, labels: Sequence[str], read: Callable[[], Mapping[tuple[str, ...], float]]
    ) -> None:
        """`read` gives a figure for each set of the labels' values."""

        def observe(options: object) -> list[Observation]:
            return [Observation(figure, dict(zip(labels, values, strict=True))) for values, figure in read().items()]

        def family() -> Metric:
            served = GaugeMetricFamily(name, description, labels=labels)
            for values, figure in read().items():
                served.add_metric(values, figure)
            return served

        self._meter.create_observable_gauge(name, [observe], description=description)
        self._families.append(family)

    def observed_counter(self, name: str, description: str, read: Callable[[], float]) -> None:
        self._meter.create_observable_counter(name, [lambda options: [Observation(read())]], description=description)
        self._families.append(lambda: CounterMetricFamily(name, description, read()))

    def counter(self, name: str, description: str, labels: Sequence[str] = ()) -> Callable[..., None]:
        """Return `add(count, *label_values)`. A counter without labels shows 0 from the start."""
        pushed = self._meter.create_counter(name, description=description)
        totals: dict[tuple[str, ...], int] = {}

        def add(count: int, *label_values: str) -> None:
            pushed.add(count, dict(zip(labels, label_values, strict=True)))
            with self._lock:
                totals[label_values] = totals.get(label_values, 0) + count

        def family() -> Metric:
            served = CounterMetricFamily(name, description, labels=labels)
            for label_values, total in totals.items():
                served.add_metric(label_values, total)
            return served

        self._families.append(family)
        if not labels:
            add(0)
        return add

    def histogram(self, name: str, description: str, bounds: Sequence[float]) -> Callable[[float], None]:
        """Return `record(value)`. It shows zeros from the start."""
        record = self.labelled_histogram(name, description, bounds, ())
        record([])
        return lambda value: record([value])

    def labelled_histogram(
        self, name: str, description: str, bounds: Sequence[float], labels: Sequence[str]
    ) -> Callable[..., None]:
        """Return `record(values, *label_values)`, which is quick for thousands of values unless they are pushed."""
        pushed = self._meter.create_histogram(name, description=description, explicit_bucket_boundaries_advisory=bounds)
        counts_up_to: dict[tuple[str, ...], dict[str, int]] = {}
        totals: dict[tuple[str, ...], float] = {}

        def record(values: Iterable[float], *label_values: str) -> None:
            values = sorted(values)
            for value in values if self._is_pushed else ():
                pushed.record(value, dict(zip(labels, label_values, strict=True)))
            with self._lock:
                totals[label_values] = totals.get(label_values, 0) + sum(values)
                counts = counts_up_to.setdefault(label_values, dict.fromkeys([*map(str, bounds), "+Inf"], 0))
                for bound in counts:
                    counts[bound] += bisect_right(values, float(bound))

        def family() -> Metric:
            served = HistogramMetricFamily(name, description, labels=labels)
            for label_values, counts in counts_up_to.items():
                served.add_metric(label_values, list(counts.items()), totals[label_values])
            return served

        self._families.append(family)
        return record
