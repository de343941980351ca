"""docs/guarantees.md names real tests and real breaks."""

import re

from support.pages import ROOT

from chaos.breaks import BREAKS

PAGE = (ROOT / "docs/guarantees.md").read_text()


def test_the_tests_that_it_names_exist():
    named = set(re.findall(r"`(test_\w+)`", PAGE))
    source = "".join(path.read_text() for path in ROOT.glob("tests/*/test_*.py"))
    assert named
    assert not named - set(re.findall(r"def (test_\w+)\(", source))


def test_it_lists_each_break_under_its_promise():
    listed = dict(re.findall(r"^\| `([a-z-]+)` \| .* \| (.*) \|$", PAGE.partition("| Break |")[2], re.MULTILINE))
    assert listed == {name: broken.promise for name, broken in BREAKS.items()}
