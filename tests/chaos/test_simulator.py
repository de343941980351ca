"""Short runs of the simulator. Each goes on until it has seen what it needs, so a slow machine only delays it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from chaos.__main__ import main
from chaos.auditor import PROMISES
from chaos.breaks import BREAKS

pytestmark = pytest.mark.timeout(400)


def test_a_short_run_with_every_fault_breaks_no_promise(tmp_path, capsys):
    assert main(["--seed=1", "--minutes=0", "--light", f"--folder={tmp_path}"]) == 0
    [audited] = re.findall(r"Audited [\d,]+ holds", capsys.readouterr().out)
    [kept] = tmp_path.iterdir()
    assert main([f"--audit={kept}"]) == 0
    assert audited in capsys.readouterr().out


@pytest.mark.parametrize("name", BREAKS)
def test_the_auditor_catches_a_broken_product_under_the_right_promise(name, tmp_path, capsys):
    code = main(["--seed=7", f"--break={name}", "--light", f"--folder={tmp_path}"])
    printed = capsys.readouterr().out
    assert code == 1, printed
    assert f"VIOLATED [{BREAKS[name].promise}]" in printed
    assert "FAILED with seed 7" in printed


def test_every_promise_has_a_break():
    assert {broken.promise for broken in BREAKS.values()} == set(PROMISES)


def test_the_auditor_imports_nothing_from_the_product():
    program = "import sys, chaos.auditor; sys.exit('holdkeeper' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[1]).returncode == 0
