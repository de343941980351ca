import json
import re
import socket
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import psutil
import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from support import Daemon, Proxy, holdkeeper, require_program, wait_until
from support.daemons import get
from support.holds import seed

from holdkeeper.daemon import endpoints
from holdkeeper.local.folder import free_port

# After ten holds have expired.
FIGURES = {
    "ai_expiry_holds_processed_total": 10,
    "ai_expiry_holds_succeeded_total": 10,
    "ai_expiry_holds_failed_total": 0,
    "ai_expiry_consecutive_failures": 0,
    "ai_expiry_consecutive_failures_total": 0,
    "cleanup_holds_pending_gauge": 0,
}


def picked(samples):
    return {name: samples.get(name) for name in FIGURES}


def documented_types():
    page = (Path(__file__).parents[2] / "docs/logs-and-metrics.md").read_text()
    rows = re.findall(r"^\| (.*) \| (counter|gauge|histogram) \|", page, re.MULTILINE)
    return {name.strip("`"): kind for names, kind in rows for name in names.split(", ")}


def test_ac10_metrics_after_three_ticks_and_ten_holds(url):
    seed(url, 6)
    with Daemon(url) as daemon:
        daemon.wait_for("expiry_tick_complete")
        seed(url, 4)
        daemon.wait_for("expiry_tick_complete", 3)
        samples = daemon.metrics()
        _, text = get(daemon.address, "/metrics")
        assert get(daemon.address, "/healthz") == (200, '{"healthy": true, "problem": null}\n')
    assert picked(samples) == FIGURES
    assert samples["ai_expiry_tick_duration_seconds_count"] == samples["ai_expiry_ticks_total"] == 3
    assert "tenant" not in text
    assert "acme" not in text

    lint = subprocess.run([require_program("promtool"), "check", "metrics"], input=text, capture_output=True, text=True)
    # The specification fixes these two names.
    assert {line.split()[0] for line in lint.stderr.splitlines()} == {
        "ai_expiry_consecutive_failures_total",
        "cleanup_holds_pending_gauge",
    }


def test_every_counter_and_gauge_is_there_before_the_first_tick(url):
    with Proxy(url) as proxy:
        proxy.silence()
        with Daemon(proxy.url) as daemon:
            samples = daemon.metrics()
            code, health = get(daemon.address, "/healthz")
            assert get(daemon.address, "/other")[0] == 404
    assert picked(samples) == dict.fromkeys(FIGURES, 0)
    assert samples["ai_expiry_ticks_total"] == 0
    assert (code, json.loads(health)["healthy"]) == (503, False)


@contextmanager
def otlp_receiver():
    """Yields its URL, and the latest value of each metric that it was sent, and of each of the sender's attributes."""
    latest = {}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = ExportMetricsServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
            [sent] = request.resource_metrics
            latest.update({each.key: each.value.string_value for each in sent.resource.attributes})
            for metric in sent.scope_metrics[0].metrics:
                kind = metric.WhichOneof("data")
                point = getattr(metric, kind).data_points[0]
                latest[metric.name] = point.count if kind == "histogram" else point.as_int or point.as_double
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", latest
        finally:
            server.shutdown()


@contextmanager
def prometheus(target, folder):
    """Yields a function that gives the latest value of each metric that it has scraped."""
    address = f"127.0.0.1:{free_port()}"
    job = {"job_name": "holdkeeper", "scrape_interval": "1s", "static_configs": [{"targets": [target]}]}
    (folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))

    def scraped():
        with suppress(OSError, ValueError):  # it is still starting
            _, reply = get(address, "/api/v1/query?query=%7Bjob=%22holdkeeper%22%7D")
            return {row["metric"]["__name__"]: float(row["value"][1]) for row in json.loads(reply)["data"]["result"]}

    options = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    with subprocess.Popen([require_program("prometheus"), *options], cwd=folder) as server:
        try:
            yield scraped
        finally:
            server.kill()


def test_prometheus_and_an_otlp_receiver_get_the_same_figures(url, tmp_path):
    seed(url, 10)
    with otlp_receiver() as (endpoint, pushed):
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "no_proxy": "*"}
        with Daemon(url, "--tick-seconds", 300, env=env) as daemon:
            daemon.wait_for("expiry_tick_complete")
            with prometheus(daemon.address, tmp_path) as scraped:
                samples = wait_until(scraped, timeout=60, interval=0.2)
            daemon.stop()  # which pushes once more
    assert picked(samples) == picked(pushed) == FIGURES
    assert samples["ai_expiry_ticks_total"] == pushed["ai_expiry_ticks_total"] == 1
    assert samples["ai_expiry_tick_duration_seconds_count"] == pushed["ai_expiry_tick_duration_seconds"] == 1


def served_and_pushed(url, env):
    seed(url, 10)
    with otlp_receiver() as (endpoint, pushed):
        env = env | {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "no_proxy": "*"}
        with Daemon(url, "--tick-seconds", 300, env=env) as daemon:
            daemon.wait_for("expiry_tick_complete")
            _, served = get(daemon.address, "/metrics")
            assert picked(daemon.metrics()) == FIGURES
            daemon.stop()
    return served, pushed


@pytest.mark.parametrize(
    "env", [{"OTEL_METRICS_EXPORTER": "none"}, {"OTEL_METRICS_EXPORTER": "prometheus"}, {"OTEL_SDK_DISABLED": "true"}]
)
def test_switching_opentelemetry_off_ends_the_push_and_leaves_the_endpoint_whole(url, env):
    served, pushed = served_and_pushed(url, env)
    assert pushed == {}
    assert (
        dict(re.findall(r"^# TYPE ((?:ai|cleanup|holdkeeper)_\w+) (\w+)", served, re.MULTILINE)) == documented_types()
    )
    assert 'ai_expiry_tick_duration_seconds_bucket{le="30"} 1.0' in served


@pytest.mark.parametrize(
    ("env", "name"),
    [
        ({"OTEL_SERVICE_NAME": "", "OTEL_METRICS_EXPORTER": "prometheus, OTLP"}, "holdkeeper"),
        ({"OTEL_RESOURCE_ATTRIBUTES": "team=money,service.name=sweeper"}, "sweeper"),
        ({"OTEL_RESOURCE_ATTRIBUTES": "service.name=sweeper", "OTEL_SERVICE_NAME": "expiry"}, "expiry"),
    ],
)
def test_every_metric_is_pushed_under_the_service_name_that_was_given(url, env, name):
    served, pushed = served_and_pushed(url, env)
    assert pushed["service.name"] == name
    assert f'service_name="{name}"' in served
    assert set(pushed) >= set(documented_types())


def test_an_unusable_otel_setting_is_one_sentence_and_exit_2(url):
    with otlp_receiver() as (endpoint, _):
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "OTEL_METRIC_EXPORT_INTERVAL": "-1", "no_proxy": "*"}
        [sentence] = holdkeeper(url, "run", env=env, expect=2, timeout=60).stderr.splitlines()
    assert "OTEL_" in sentence


@pytest.fixture
def busy():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        yield taken.getsockname()


def test_a_busy_default_port_is_a_warning(busy, monkeypatch, caplog):
    monkeypatch.setattr(endpoints, "DEFAULT_METRICS_ADDRESS", busy)
    assert endpoints.serve(True, lambda: None) is None
    assert [(record.levelname, record.msg["event"]) for record in caplog.records] == [
        ("WARNING", "metrics_unavailable")
    ]


def test_a_busy_port_that_was_asked_for_is_an_error(url, busy):
    env = {"HOLDKEEPER_METRICS_ADDR": f"{busy[0]}:{busy[1]}"}
    [sentence] = holdkeeper(url, "run", env=env, expect=2, timeout=60).stderr.splitlines()
    assert "HOLDKEEPER_METRICS_ADDR" in sentence


def test_off_opens_no_port(url):
    with Daemon(url, env={"HOLDKEEPER_METRICS_ADDR": "off"}) as daemon:
        daemon.wait_for("expiry_tick_complete")
        assert psutil.CONN_LISTEN not in {link.status for link in psutil.Process(daemon.process.pid).net_connections()}
