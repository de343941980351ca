"""How `spend`, `statement` and `credits` print and write. Their figures are tested in tests/reports."""

import csv
import resource
import signal
import subprocess

import pytest
from support import environment, holdkeeper
from support.books import utc, wait_for_lock_waiters
from support.commands import BIN
from support.sweeping import open_transaction

from holdkeeper.testing import set_clock

MAY = ["--from", "2026-05-01", "--to", "2026-05-31"]


@pytest.fixture(autouse=True)
def one_adjustment(ledger):
    set_clock(ledger, utc("2026-05-15 12:00"))
    ledger.adjust("acme", "-1e-7", reference="=1+1", note='@x, "東京"\r\n=2', metadata={"model": "-m"})


@pytest.fixture
def good_file(tmp_path):
    path = tmp_path / "exports" / "may.csv"
    path.parent.mkdir()
    path.write_text("good")
    return path


def is_alone_and_good(path):
    return list(path.parent.iterdir()) == [path] and path.read_text() == "good"


def test_a_file_has_a_byte_order_mark_and_text_stays_text(url, good_file):
    assert holdkeeper(url, "statement", "acme", "--output", good_file).stdout == ""
    assert good_file.read_bytes().startswith(b"\xef\xbb\xbfat,day,kind,amount,balance,")
    with good_file.open(encoding="utf-8-sig", newline="") as file:
        [row] = csv.DictReader(file)
    assert (row["at"], row["amount"], row["balance"]) == ("2026-05-15T12:00:00Z", "-0.0000001", "")
    assert (row["reference"], row["note"], row["metadata"]) == ("'=1+1", '\'@x, "東京"\r\n=2', '{"model": "-m"}')
    printed = holdkeeper(url, "spend", *MAY, "--by", "metadata.model", "--csv").stdout
    assert printed == "key,spent,charges\n'-m,-0.0000001,1\n"


def test_a_file_keeps_its_permissions_and_its_links_and_may_be_a_pipe(url, good_file, tmp_path):
    good_file.chmod(0o600)
    link = tmp_path / "latest.csv"
    link.symlink_to(good_file)
    holdkeeper(url, "spend", *MAY, "--output", link)
    assert (link.is_symlink(), good_file.stat().st_mode & 0o777) == (True, 0o600)
    assert holdkeeper(url, "spend", *MAY, "--output", "/dev/stdout").stdout == good_file.read_text()


def test_a_refused_report_or_a_failed_write_leaves_the_good_file(url, good_file):
    assert "no budget" in holdkeeper(url, "statement", "nobody", "--output", good_file, expect=1).stderr

    def allow_only_small_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    failed = holdkeeper(url, "statement", "acme", "--output", good_file, expect=1, preexec_fn=allow_only_small_files)
    assert f"Cannot write {good_file}" in failed.stderr
    assert is_alone_and_good(good_file)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_export_leaves_the_good_file(url, good_file, stop):
    command = [BIN / "holdkeeper", "spend", *MAY, "--output", good_file]
    with open_transaction(url, "LOCK holdkeeper.charge"), subprocess.Popen(command, env=environment(url)) as export:
        wait_for_lock_waiters(url)
        export.send_signal(stop)
        assert export.wait(60) != 0
    assert is_alone_and_good(good_file)


def test_tables_have_headings_even_with_no_rows(url):
    heading, _, row = holdkeeper(url, "statement", "acme").stdout.splitlines()
    assert heading.split() == ["at", "kind", "amount", "balance", "tenant", "reference", "note"]
    assert row.split()[:6] == ["2026-05-15T12:00:00Z", "adjustment", "-0.0000001", "-", "acme", "=1+1"]
    assert holdkeeper(url, "credits", *MAY).stdout.split()[:3] == ["category", "opening", "granted"]
    assert (
        holdkeeper(url, "credits", *MAY, "--csv").stdout == "category,opening,granted,used,expired,taken_back,closing\n"
    )


@pytest.mark.parametrize(
    ("code", "said", "command"),
    [
        (1, "no budget", ["statement", "nobody", "--csv"]),
        (2, "metadata.KEY", ["spend", *MAY, "--by", "model"]),
        (2, "one of them", ["credits", *MAY, "--json", "--output", "may.csv"]),
        (1, "Cannot write missing/may.csv", ["credits", *MAY, "--output", "missing/may.csv"]),
    ],
)
def test_a_mistake_gets_one_line_and_no_output(url, code, said, command, tmp_path):
    done = holdkeeper(url, *command, expect=code, cwd=tmp_path)
    assert (done.stdout, done.stderr.count("\n"), said in done.stderr) == ("", 1, True)
