"""`audit export | verify | head`, on sound chains and on tampered ones."""

import io
import json
import os
import pty
import subprocess
import tracemalloc
from contextlib import suppress

import pytest
from support import environment, holdkeeper, holdkeeper_json, sql
from support.commands import BIN
from support.holds import seed
from support.sweeping import chain, set_default, tick

from holdkeeper.audit.chain import read_chain
from holdkeeper.audit.export import export_line, read_export, write_export
from holdkeeper.audit.record import GENESIS, Head, chain_hash
from holdkeeper.audit.verify import verify
from holdkeeper.db.connection import Database

RECORDS = 13  # three holds: reserved, three stages each, and the tick's end


@pytest.fixture
def swept_url(url):
    seed(url, 3, tenant="café")
    tick(url)
    return url


@pytest.fixture
def lines(swept_url):
    return [export_line(record) for record in chain(swept_url)]


def verify_lines(lines, kept=None):
    return verify(read_export(io.StringIO("".join(lines)), "export"), kept)


def tamper(url, statement):
    sql(url, f"SET session_replication_role = replica; {statement}")


def test_the_commands_seal_first_and_agree(url, tmp_path):
    seed(url)
    head = holdkeeper(url, "audit", "head").stdout
    assert head == f"1:{chain(url)[0]['chain']}\n"
    seed(url)
    assert holdkeeper_json(url, "audit", "verify", "--head", head)["records"] == 2
    seed(url)
    (tmp_path / "export").write_text(holdkeeper(url, "audit", "export").stdout)
    said = holdkeeper(None, "audit", "verify", "--file", tmp_path / "export", "--head", head).stdout
    assert "3 records" in said
    assert "unproven" not in said


def test_a_read_only_copy_can_be_verified(swept_url):
    set_default(swept_url, "default_transaction_read_only = on")
    assert holdkeeper_json(swept_url, "audit", "verify")["records"] == RECORDS


def test_any_one_changed_character_is_caught_at_its_seq(lines):
    for seq in (1, 6, RECORDS):
        line = lines[seq - 1]
        for place, character in enumerate(line[:-1]):
            edited = line[:place] + ("2" if character == "1" else "1") + line[place + 1 :]
            assert verify_lines([*lines[: seq - 1], edited, *lines[seq:]]).first_bad_seq == seq, edited


def test_a_swapped_dropped_repeated_or_cut_line_is_caught_at_its_seq(lines):
    for seq in range(1, RECORDS):
        before, (line, following, *after) = lines[: seq - 1], lines[seq - 1 :]
        assert verify_lines([*before, following, line, *after]).first_bad_seq == seq
        assert verify_lines([*before, following, *after]).first_bad_seq == seq
        assert verify_lines([*before, line, line, following, *after]).first_bad_seq == seq + 1
        assert verify_lines([*before, line, following[:50]]).first_bad_seq == seq + 1


def test_a_repeated_key_cannot_show_a_reader_what_the_hash_does_not_cover(lines):
    lines[4] = lines[4].replace('"extra": {', '"extra": {"tenant_id": "forged", ')
    assert verify_lines(lines).first_bad_seq == 5


@pytest.mark.parametrize(
    "statement",
    [
        """UPDATE holdkeeper.audit SET extra = extra || '{"refund_amount_usd": "0.0086"}' WHERE seq = 5""",
        "UPDATE holdkeeper.audit SET seq = -seq WHERE seq IN (5, 6);"
        "UPDATE holdkeeper.audit SET seq = 11 + seq WHERE seq < 0",
        "DELETE FROM holdkeeper.audit WHERE seq = 5",
    ],
    ids=["changed", "swapped", "dropped"],
)
def test_tampering_in_the_database_exits_1_and_names_the_seq(swept_url, statement):
    tamper(swept_url, statement)
    assert "breaks at seq 5:" in holdkeeper(swept_url, "audit", "verify", expect=1).stdout


@pytest.mark.parametrize("left", [RECORDS - 5, 0])
def test_a_cut_tail_fails_against_a_kept_head_and_is_unproven_without(swept_url, lines, left):
    kept = Head(RECORDS, json.loads(lines[-1])["chain"])
    assert verify_lines(lines[:left], kept).first_bad_seq == left + 1
    assert ("unproven" if left else "is empty") in verify_lines(lines[:left]).message

    tamper(swept_url, f"DELETE FROM holdkeeper.audit WHERE seq > {left}")
    assert holdkeeper_json(swept_url, "audit", "verify", "--head", kept, expect=1)["first_bad_seq"] == left + 1
    assert "Completeness is unproven" in holdkeeper(swept_url, "audit", "verify").stdout

    seed(swept_url)  # the next record leaves a gap
    assert verify_lines(map(export_line, sealed_records(swept_url))).first_bad_seq == left + 1


def sealed_records(url):
    sql(url, "SELECT holdkeeper.seal()")
    with Database(url) as database:
        return list(read_chain(database))


def test_a_chain_rewritten_from_scratch_fails_only_against_a_kept_head(swept_url):
    records = chain(swept_url)
    kept, previous = Head(RECORDS, records[-1]["chain"]), GENESIS
    records[0]["extra"]["amount_usd"] = "0"
    for record in records:
        record["prev_chain"] = previous
        previous = record["chain"] = chain_hash(record)
    assert verify(records).ok
    assert verify(records, kept).first_bad_seq == RECORDS


@pytest.mark.parametrize(
    "save",
    [lambda text: text.replace("\n", "\r\n"), lambda text: "\ufeff" + text, lambda text: text + "\n", str.strip],
    ids=["CRLF", "byte-order mark", "blank last line", "no last line break"],
)
def test_an_export_that_an_editor_saved_passes(lines, tmp_path, save):
    (tmp_path / "export").write_bytes(save("".join(lines)).encode())
    assert holdkeeper_json(None, "audit", "verify", "--file", tmp_path / "export")["records"] == RECORDS


@pytest.mark.parametrize("content", ["", "\n \r\n", "\ufeff", "\ufeff\r\n"], ids=ascii)
def test_an_empty_file_fails(tmp_path, content):
    (tmp_path / "export").write_bytes(content.encode())
    said = holdkeeper(None, "audit", "verify", "--file", "export", cwd=tmp_path, expect=1).stdout
    assert said.startswith("The file export is empty")


def test_an_export_that_stops_between_any_two_records_fails(swept_url, lines):
    def stopping_after(count):
        yield from map(json.loads, lines[:count])
        raise ConnectionError

    for count in range(1, RECORDS):
        file = io.StringIO()
        with pytest.raises(ConnectionError):
            write_export(stopping_after(count), file)
        found = verify_lines([file.getvalue()])
        assert (found.ok, found.first_bad_seq) == (False, count)
        assert "ends in the middle of a record" in found.message
    assert holdkeeper(swept_url, "audit", "export").stdout == "".join(lines)


def test_an_export_whose_database_goes_away_leaves_a_file_that_fails(url):
    seed(url, 1100)  # two pages, and the first is more than a pipe holds
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([BIN / "holdkeeper", "audit", "export"], env=environment(url), text=True, **pipes) as export:
        written = export.stdout.readline()
        sql(url, "ALTER TABLE holdkeeper.audit RENAME TO gone")
        written += export.stdout.read()
    assert export.returncode == 1
    found = holdkeeper_json(None, "audit", "verify", "--file", "/dev/stdin", input=written, expect=1)
    assert found["first_bad_seq"] == 1000


def test_an_export_can_be_piped_in(lines):
    assert holdkeeper_json(None, "audit", "verify", "--file", "/dev/stdin", input="".join(lines))["records"] == RECORDS


def test_export_and_verify_need_no_more_memory_for_a_longer_chain(url, tmp_path):
    def peak_bytes(records):
        sql(url, "SELECT holdkeeper.seal() FROM generate_series(1, 5)")
        tracemalloc.start()
        try:
            with Database(url, timeout=60) as database, (tmp_path / "export").open("w+") as file:
                file.writelines(map(export_line, read_chain(database)))
                file.seek(0)
                assert verify(read_export(file, "export")).records == records
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    seed(url, 2000)
    short = peak_bytes(2000)
    seed(url, 6000)
    assert peak_bytes(8000) < 1.5 * short


@pytest.mark.parametrize(
    ("command", "label"), [("export", "Exporting"), ("verify", "Verifying"), ("verify --file export", "Verifying")]
)
def test_a_progress_bar_shows_on_a_terminal_and_nowhere_else(swept_url, lines, tmp_path, command, label):
    (tmp_path / "export").write_text("".join(lines))
    piped = holdkeeper(swept_url, "audit", *command.split(), cwd=tmp_path, env={"FORCE_COLOR": "1"})
    assert piped.stderr == ""

    terminal, device = pty.openpty()
    shown = b""
    with (tmp_path / "stdout").open("w") as stdout:
        process = subprocess.Popen(
            [BIN / "holdkeeper", "audit", *command.split()],
            env=environment(swept_url, {"TERM": "xterm", "FORCE_COLOR": "1"}),
            cwd=tmp_path,
            stdout=stdout,
            stderr=device,
        )
    os.close(device)
    with suppress(OSError):  # how Linux reports the other end's close
        while data := os.read(terminal, 4096):
            shown += data
    os.close(terminal)
    assert process.wait() == 0
    assert label in shown.decode()
    assert "━" in shown.decode()
    assert (tmp_path / "stdout").read_text() == piped.stdout
