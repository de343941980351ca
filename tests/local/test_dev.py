"""`holdkeeper dev` stays on its own database, whatever the developer's variables name."""

import pytest
from support import Daemon, holdkeeper, wait_until

POLICY = """
import os, pathlib
from holdkeeper import Keep, Ledger

pathlib.Path("seen").write_text(f"{os.environ['DATABASE_URL']} {Ledger()._database.url}")
decide = lambda hold: Keep()
"""


@pytest.mark.parametrize("variables", [["DATABASE_URL"], ["DATABASE_URL", "HOLDKEEPER_DATABASE_URL"]], ids=len)
def test_dev_prints_and_hands_to_policies_each_variable_that_would_lead_elsewhere(empty_url, tmp_path, variables):
    (tmp_path / "jobs.py").write_text(POLICY)
    seen, own = tmp_path / "seen", dict.fromkeys(variables, empty_url)
    with Daemon(None, "--policy", "job:=jobs", env=own, command=("holdkeeper", "dev"), cwd=tmp_path) as dev:
        urls = wait_until(lambda: seen.exists() and seen.read_text(), timeout=120).split()
        dev.process.terminate()
        assert dev.process.wait() == 0
    assert urls[0] == urls[1] != empty_url
    exports = [line for line in dev.lines if line.startswith("export")]
    assert exports == [f"export {variable}={urls[0]}\n" for variable in variables]


def test_a_wrong_option_is_refused_before_a_database_is_made(tmp_path):
    assert "PREFIX=RECONCILER" in holdkeeper(None, "dev", "--policy", "jobs", cwd=tmp_path, expect=2).stderr
    assert not list(tmp_path.iterdir())
