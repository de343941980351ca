"""The real commands, as real processes."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from support import preloaded
from support.waiting import wait_until

BIN = Path(sys.executable).parent

# A developer's own would win over the DATABASE_URL that a test sets in this process.
os.environ.pop("HOLDKEEPER_DATABASE_URL", None)


def environment(url, extra=None):
    """This process's, less any setting that would point a command at something real."""
    settings = ("DATABASE_URL", "HOLDKEEPER_", "CYBEROS_", "OTEL_")
    clean = {name: value for name, value in os.environ.items() if not name.startswith(settings)}
    ours = {"DATABASE_URL": url, "HOLDKEEPER_METRICS_ADDR": "127.0.0.1:0", "HOLDKEEPER_AUDIT_RELAY": "off"}
    return {name: value for name, value in (clean | ours | (extra or {})).items() if value is not None}


def holdkeeper(url, *args, env=None, expect=0, fresh=False, **options):
    """Run a command to its end. `expect` is its exit code; in `env`, None unsets a variable.

    It skips the imports where it can, unless `fresh` asks for a new interpreter.
    """
    command, env = [BIN / "holdkeeper", *map(str, args)], environment(url, env)
    if not fresh and preloaded.suits(env) and options.keys() <= {"cwd"}:
        done = preloaded.run(command, env, **options)
    else:
        done = subprocess.run(command, env=env, capture_output=True, text=True, **options)
    assert expect is None or done.returncode == expect, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def holdkeeper_json(url, *args, **options):
    return json.loads(holdkeeper(url, *args, "--json", **options).stdout)


class Daemon:
    """`with Daemon(url, "--policy", ...) as daemon:` runs `holdkeeper run`, ticking every 5 s."""

    def __init__(self, url, *args, env=None, command=("holdkeeper", "run"), **options):
        self.lines = []
        self.process = subprocess.Popen(
            [BIN / command[0], *command[1:], *map(str, args)],
            env=environment(url, {"CYBEROS_AI_EXPIRY_TICK_SECONDS": "5"} | (env or {})),
            stdout=subprocess.PIPE,
            text=True,
            **options,
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with self.process.stdout:
            for line in self.process.stdout:
                self.lines.append(line)

    def __enter__(self):
        return self

    def __exit__(self, error_type, *_):
        self.process.kill()
        self.process.wait()
        if error_type:
            print("".join(self.lines[-40:]))

    def events(self, name=None):
        return [entry for entry in map(json.loads, list(self.lines)) if name in (None, entry["event"])]

    def wait_for(self, name, count=1, timeout=60):
        """Return the `count`th log entry of this event."""
        wait_until(lambda: len(self.events(name)) >= count, timeout=timeout, what=f"{name} number {count}")
        return self.events(name)[count - 1]

    @property
    def address(self):
        return self.wait_for("process_start")["metrics_address"]

    def metrics(self):
        """Each sample's value, by a name such as `a_total` or `b_total{outcome=kept,reason=none}`."""
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{self.address}/metrics", timeout=10) as reply:
            families = list(text_string_to_metric_families(reply.read().decode()))
        samples = {}
        for sample in (sample for family in families for sample in family.samples):
            labels = ",".join(f"{name}={value}" for name, value in sorted(sample.labels.items()))
            samples[f"{sample.name}{{{labels}}}" if labels else sample.name] = sample.value
        return samples

    def stop(self, by=signal.SIGTERM):
        """Assert the promised end: exit 0 within 5 s."""
        started = time.monotonic()
        self.process.send_signal(by)
        assert self.process.wait(30) == 0
        assert time.monotonic() - started < 5
        self._reader.join(10)
