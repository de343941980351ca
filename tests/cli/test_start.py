"""What happens before a command runs: imports, early signals, and mistakes in usage."""

import signal
import subprocess
import sys
import tomllib

import pytest
from support import holdkeeper
from support.commands import BIN, environment
from support.pages import ROOT

# Python imports this at start-up. It signals its own process when the driver's slow import begins.
SIGNAL_DURING_IMPORT = """
import os, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs start with it ignored
sys.addaudithook(lambda event, args: event == "import" and args[0] == "psycopg" and os.kill(os.getpid(), {}))
"""


def python(source):
    return subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)


def signalled_early(url, folder, number, program, *args):
    (folder / "sitecustomize.py").write_text(SIGNAL_DURING_IMPORT.format(int(number)))
    env = environment(url, {"PYTHONPATH": str(folder)})
    return subprocess.run([BIN / program, *args], env=env, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize(
    ("number", "command"), [(signal.SIGTERM, "holdkeeper run"), (signal.SIGINT, "cost_hold_expiry")], ids=str
)
def test_a_daemon_that_is_signalled_during_its_imports_exits_0(url, tmp_path, number, command):
    done = signalled_early(url, tmp_path, number, *command.split())
    assert (done.returncode, done.stderr) == (0, "")
    assert number.name in done.stdout


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, -signal.SIGTERM), (signal.SIGINT, 130)])
def test_any_other_command_ends_before_it_does_anything(url, tmp_path, number, code):
    done = signalled_early(url, tmp_path, number, "holdkeeper", "budget", "set", "acme", "--cap", "1")
    assert (done.returncode, done.stdout, done.stderr) == (code, "", "")


def test_the_version_needs_no_database():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert holdkeeper(None, "--version", fresh=True).stdout == f"holdkeeper {version}\n"


@pytest.mark.parametrize(
    ("command", "named"),
    [("budget show", "TENANT"), ("spend", "--from"), ("holds list --state open", "held"), ("tick --jsn", "--jsn")],
)
def test_wrong_usage_is_one_line_and_exit_2(command, named):
    [sentence] = holdkeeper(None, *command.split(), expect=2).stderr.splitlines()
    assert named.lower() in sentence.lower()
    assert sentence.endswith("--help`.")


def test_help_lists_the_commands_and_their_options():
    assert "budget" in holdkeeper(None, "--help").stdout
    assert "--no-catch-up" in holdkeeper(None, "run", "--help").stdout


def test_without_fork_the_import_fails_with_a_sentence():
    last_line = python("import os; del os.register_at_fork; import holdkeeper").stderr.splitlines()[-1]
    assert last_line.startswith("ImportError: holdkeeper needs a POSIX system, such as Linux or macOS;")


def test_the_library_loads_the_driver_and_little_else():
    source = "import sys, psycopg; before = {*sys.modules}; from holdkeeper import *; print(*{*sys.modules} - before)"
    added = {name for name in python(source).stdout.split() if not name.startswith("_")}
    packages = {name.partition(".")[0] for name in added}
    assert {"holdkeeper"} <= packages - sys.stdlib_module_names <= {"holdkeeper", "ulid", "typing_extensions"}
    assert "multiprocessing" not in packages
    assert not added & {f"holdkeeper.{layer}" for layer in ("cli", "daemon", "local", "web")}
    reports = {name.removeprefix("holdkeeper.reports.") for name in added if name.startswith("holdkeeper.reports.")}
    assert reports == {"credit_outlook", "finance"}  # which a ledger's own calls need


def test_the_lock_names_no_host():
    assert "://" not in (ROOT / "requirements.lock").read_text()
