import os
import sys
import tempfile
from pathlib import Path

import pytest
from support import sql

from holdkeeper.errors import HoldkeeperError
from holdkeeper.local import LocalPostgres, binaries


@pytest.fixture
def bare_machine(monkeypatch):
    """A machine without PostgreSQL, and the one folder on its PATH, which the server's account can read."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        folder.chmod(0o755)
        monkeypatch.setenv("PATH", str(folder))
        monkeypatch.setattr(binaries, "_USUAL_FOLDERS", ())
        monkeypatch.setattr(binaries, "_cache", lambda: folder / "cache")
        yield folder


def program(path, prints):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\necho '{prints}'\n")
    path.chmod(0o755)


def installation(folder, version):
    for name in ("postgres", "initdb"):
        program(folder / name, f"{name} (PostgreSQL) {version}")
    return folder


@pytest.mark.parametrize(("version", "found"), [("9.6.24", False), ("13.9", False), ("14.0", True), ("19beta1", True)])
def test_the_path_is_used_from_version_14(bare_machine, version, found):
    installation(bare_machine, version)
    assert binaries.system_binaries() == (bare_machine if found else None)


def test_pg_config_is_asked_next(bare_machine):
    installation(bare_machine, "13.9")
    program(bare_machine / "pg_config", installation(bare_machine / "newer", "17.2"))
    assert binaries.system_binaries() == bare_machine / "newer"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root runs the server as another user")
def test_programs_that_only_root_can_reach_are_passed_over(bare_machine):
    installation(bare_machine, "17.2").chmod(0o700)
    assert binaries.system_binaries() is None


def test_with_no_way_to_get_it_the_error_names_the_line_to_run(bare_machine, monkeypatch):
    monkeypatch.setitem(sys.modules, "rattler", None)
    with pytest.raises(HoldkeeperError, match=r"`postgres` extra.*(apt-get|brew) install postgresql"):
        LocalPostgres().start()


def test_with_none_installed_it_comes_from_conda_forge(bare_machine, monkeypatch):
    pytest.importorskip("rattler", reason="the postgres extra is not installed")
    try:
        folder = binaries.find_binaries()
    except HoldkeeperError as error:
        if type(error.__cause__).__name__ not in ("SolverError", "GatewayError"):
            raise
        pytest.skip(f"conda-forge has no postgresql for this machine: {error}")
    assert folder.is_relative_to(bare_machine / "cache")
    monkeypatch.setitem(sys.modules, "rattler", None)  # From now on, the cache is enough.
    with LocalPostgres() as server:
        assert sql(server.url, "SELECT 1") == [(1,)]
