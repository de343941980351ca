import os
import re
import signal
import subprocess
import tempfile
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from support import environment, holdkeeper, wait_until
from support.commands import BIN
from support.faults import alive
from support.holds import seed, states

from holdkeeper import Ledger


@pytest.fixture
def scratch():
    """Not `tmp_path`, which the account that root runs PostgreSQL under cannot reach."""
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        yield Path(name)


class Job(subprocess.Popen):
    """A command in a process group of its own, as at a terminal."""

    def __init__(self, folder, *arguments):
        self.descendants = set()
        self.text = ""
        super().__init__(
            [BIN / "holdkeeper", *arguments],
            cwd=folder,
            env=environment(None, {"TMPDIR": str(folder)}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def read_until(self, words=None):
        """Return the first line with these words. Without any, read to the end."""
        for line in self.stdout:
            self.text += line
            with suppress(psutil.NoSuchProcess):
                self.descendants.update(psutil.Process(self.pid).children(recursive=True))
            if words and words in line:
                return line
        assert words is None, self.text
        return None

    def press_ctrl_c(self):
        os.killpg(self.pid, signal.SIGINT)

    def finish(self):
        """Return the exit code, once it is known to have left no process behind."""
        self.wait(60)
        assert self.descendants
        assert not list(filter(alive, self.descendants))
        self.read_until()
        assert "Traceback" not in self.text
        return self.returncode


@contextmanager
def running(folder, *arguments):
    with Job(folder, *arguments) as job:
        try:
            yield job
        finally:
            job.kill()


def test_dev_runs_the_daemon_keeps_its_data_and_leaves_no_process(scratch):
    with running(scratch, "dev") as dev:
        url = dev.read_until("DATABASE_URL=").partition("=")[2].strip()
        dev.read_until("expiry_tick_complete")
        with Ledger(url) as ledger:
            ledger.set_budget("acme", cap=100)
        seed(url, 2)
        dev.press_ctrl_c()
        assert dev.finish() == 0

    with running(scratch, "dev") as dev:
        assert url in dev.read_until("DATABASE_URL=")
        dev.read_until("expiry_tick_complete")
        with Ledger(url) as ledger:
            assert ledger.balance("acme").cap == 100
        assert Counter(states(url)) == {"expired": 2}
        holdkeeper(url, "status")
        dev.terminate()
        assert dev.finish() == 0
    assert [path.name for path in scratch.iterdir()] == [".holdkeeper"]


def test_a_killed_dev_takes_its_server_with_it(scratch):
    with running(scratch, "dev", "--folder", "elsewhere") as dev:
        dev.read_until("expiry_tick_complete")
        assert "postgres" in {process.name() for process in dev.descendants if alive(process)}
    wait_until(lambda: not any(map(alive, dev.descendants)))


def test_demo_expires_the_right_holds_catches_an_edit_and_leaves_nothing(scratch):
    with running(scratch, "demo") as demo:
        demo.read_until("The database is gone")
        assert demo.finish() == 0
    assert not list(scratch.iterdir())

    def history(reference):
        return re.findall(rf"^{reference} +\S+ +\S+ +(\w+)", demo.text, re.MULTILINE)

    assert history("stream:killed") == ["held", "expired", "expired"]
    assert history("stream:long") == ["held", "held", "reconciled"]
    assert history("job:alive") == ["held", "held", "held"]
    assert history("job:dead") == ["held", "refunded", "refunded"]
    assert "spent 3.6, held 20, available 76.4" in demo.text
    assert re.search(r"The chain holds.*The chain breaks at seq \d+", demo.text, re.DOTALL)


@pytest.mark.parametrize("moment", ["Two render jobs", "The daemon starts"])
def test_demo_leaves_nothing_after_ctrl_c(scratch, moment):
    with running(scratch, "demo") as demo:
        demo.read_until(moment)
        demo.press_ctrl_c()
        assert demo.finish() == 130
    assert not list(scratch.iterdir())
