"""The examples, as real processes."""

import os
import shutil
import signal
import subprocess
from contextlib import contextmanager, suppress

from support.commands import BIN, environment
from support.pages import ROOT

# npm may fetch the locked packages, and do nothing else on the network.
QUIET_NPM = {f"npm_config_{name}": "false" for name in ("audit", "fund", "update_notifier")}
QUIET_NPM |= {"npm_config_prefer_offline": "true", "npm_config_ignore_scripts": "true", "REDOCLY_TELEMETRY": "off"}


def example_environment(url, extra=None):
    """With this Python first on the path, and no way to a real provider or through a proxy."""
    foreign = {name: None for name in os.environ if name.upper().startswith(("OPENAI_", "PROVIDER_"))}
    ours = {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "no_proxy": "*", "NO_PROXY": "*"}
    return environment(url, foreign | ours | (extra or {}))


def copy_example(name, folder):
    return shutil.copytree(ROOT / "examples" / name, folder / name, ignore=shutil.ignore_patterns(".*", "node_modules"))


@contextmanager
def running(command, folder, env, **options):
    """A command in a process group of its own, all of which ends with the block."""
    with subprocess.Popen(command, cwd=folder, env=env, text=True, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
