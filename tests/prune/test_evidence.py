"""What `verify` and `check` still catch, and what reports say, once history is pruned."""

import io
import shutil
from datetime import date
from decimal import Decimal

import psycopg
import pytest
from support import holdkeeper, sql
from support.books import problems
from support.pruning import DAY, START, move_clock, prune, verify_archives

from holdkeeper import HoldkeeperError, InvalidInput, Ledger
from holdkeeper.audit.chain import read_chain
from holdkeeper.audit.export import export_line, read_export
from holdkeeper.audit.record import Head
from holdkeeper.audit.verify import verify
from holdkeeper.db.connection import Database
from holdkeeper.reports.holds import history

YEAR = date(2026, 1, 1), date(2026, 12, 31)


def tamper(url, statement):
    sql(url, f"SET session_replication_role = replica; {statement}")


def head_at(url, seq):
    return Head(*sql(url, "SELECT seq, chain FROM holdkeeper.audit WHERE seq = %s", seq)[0])


@pytest.fixture(scope="module")
def pruned_template(postgres, history_template):
    template = postgres.create_database(history_template[0])
    prune(template, step_rows=20)
    yield template
    postgres.drop_database(template)


@pytest.fixture
def pruned_url(postgres, pruned_template):
    url = postgres.create_database(pruned_template)
    yield url
    postgres.drop_database(url)


@pytest.mark.parametrize(
    ("statement", "found"),
    [
        ("DELETE FROM holdkeeper.audit WHERE seq = (SELECT min(seq) FROM holdkeeper.audit)", "no checkpoint says"),
        ("DELETE FROM holdkeeper.hold WHERE idempotency_key = 'revisited'", "has lost hold"),
        ("DELETE FROM holdkeeper.charge WHERE reference = 'open'", "lost a charge of 7"),
        ("DELETE FROM holdkeeper.charge WHERE reference = 'recent'", "lost a charge of 2"),
        ("DELETE FROM holdkeeper.receipt WHERE reference IN ('ticket', 'storage')", "lost the receipt for the refund"),
        ("DELETE FROM holdkeeper.daily_total WHERE period = '2026-01-01'", "has spent 0 on 2026-01-01"),
        ("DELETE FROM holdkeeper.carried_record WHERE extra ? 'key'; DELETE FROM holdkeeper.api_key", "carried over"),
        ("UPDATE holdkeeper.pruned_total SET own_charged = 0", "carried over"),
        ("DELETE FROM holdkeeper.erased_credit", "carried over"),
        ("UPDATE holdkeeper.checkpoint SET carried = 0", "is not as its audit record"),
        ("DELETE FROM holdkeeper.checkpoint", "should start at seq 1"),
    ],
)
def test_check_still_catches_tampering(pruned_url, statement, found):
    tamper(pruned_url, statement)
    assert found in " ".join(problems(pruned_url))


def test_pruning_refuses_to_cover_up_a_broken_chain_or_altered_sums(old_url, pruned_url):
    tamper(old_url, "UPDATE holdkeeper.audit SET ts_ns = ts_ns + 1 WHERE seq = 25")
    with pytest.raises(HoldkeeperError, match="breaks at seq 25"):
        prune(old_url, step_rows=10)
    assert sql(old_url, "SELECT FROM holdkeeper.checkpoint") == []
    tamper(pruned_url, "UPDATE holdkeeper.pruned_total SET own_charged = 0")
    with pytest.raises(HoldkeeperError, match="carried over"):
        prune(pruned_url)


def test_what_check_found_before_pruning_it_finds_afterwards(old_url):
    tamper(
        old_url,
        """DELETE FROM holdkeeper.charge WHERE reference IN ('gone', 'storage');
           UPDATE holdkeeper.hold SET state = 'reconciled' WHERE idempotency_key = 'expired';
           DELETE FROM holdkeeper.hold WHERE idempotency_key = 'refunded'""",
    )
    before = [problem for problem in problems(old_url) if "15 minutes" not in problem]
    assert len(before) > 4
    prune(old_url)
    assert [problem for problem in problems(old_url) if "15 minutes" not in problem] == before


def test_an_export_verifies_alone_and_with_archives_against_a_pruned_head(old_url, folder, tmp_path):
    kept = head_at(old_url, 5)
    prune(old_url, folder, step_rows=20)
    move_clock(old_url, START + 200 * DAY)
    prune(old_url, folder)  # which takes the first checkpoints too
    (tmp_path / "export").write_text(holdkeeper(old_url, "audit", "export").stdout)
    verifying = ("audit", "verify", "--file", tmp_path / "export", "--head", kept)
    assert "has been pruned; add --archive" in holdkeeper(None, *verifying, expect=1).stdout
    assert "matches the kept head at seq 5" in holdkeeper(None, *verifying, "--archive", folder).stdout
    assert "rewritten" in verify_archives(old_url, folder, Head(5, "0" * 64)).message


def test_damage_to_a_pruned_export_is_found_at_its_seq(pruned_url):
    with Database(pruned_url) as database:
        records = list(read_chain(database))
    first, lines = records[0]["seq"], [export_line(record) for record in records]

    def verified(lines, kept=None):
        return verify(read_export(io.StringIO("".join(lines)), "export"), kept)

    assert verified(lines, Head(first - 1, records[0]["prev_chain"])).records == len(lines)
    assert verified(lines, Head(first - 1, "0" * 64)).first_bad_seq == first - 1
    assert verified(lines[1:]).first_bad_seq == first
    assert verified([*lines[:2], *lines[3:]]).first_bad_seq == first + 2
    assert "failed export" in verified([lines[0], lines[1][:50]]).message


def test_a_missing_altered_swapped_or_foreign_archive_is_caught(old_url, folder, tmp_path):
    prune(old_url, folder, step_rows=20)
    assert verify_archives(old_url, folder).ok
    for number, (damage, found) in enumerate(
        [
            (lambda files: files[1].unlink(), "the archive of checkpoint 2"),
            (lambda files: files[0].write_bytes(files[0].read_bytes()[:-1]), "checkpoint 1 states"),
            (lambda files: shutil.copy(files[1], files[2]), "checkpoint 3 states"),
            (lambda files: files[0].with_name(f"holdkeeper-00000001-{'0' * 16}.jsonl.gz").touch(), "No checkpoint"),
        ]
    ):
        copy = shutil.copytree(folder, tmp_path / str(number))
        damage(sorted(copy.iterdir()))
        result = verify_archives(old_url, copy)
        assert (result.ok, found in result.message) == (False, True)


def test_a_prune_with_no_archive_is_a_gap(pruned_url, tmp_path):
    assert "--no-archive" in holdkeeper(pruned_url, "audit", "verify", "--archive", tmp_path, expect=1).stdout


def test_spend_refuses_only_what_the_sums_cannot_answer(old_url, pruned_url):
    with Ledger(old_url) as whole, Ledger(pruned_url) as pruned, psycopg.connect(pruned_url) as connection:
        for by, budget, prefix in [("metadata.model", None, None), ("tenant", "team", None), ("day", "team", "user:")]:
            with pytest.raises(InvalidInput, match=r"pruned.*start on 2026-01-0[24]"):
                pruned.using(connection).spend(*YEAR, by, budget, prefix=prefix)
            later = date(2026, 1, 4), YEAR[1], by, budget
            assert pruned.using(connection).spend(*later, prefix=prefix) == whole.spend(*later, prefix=prefix)
        assert pruned.spend(*YEAR, budget="acct") == whole.spend(*YEAR, budget="acct")


def test_a_statement_has_a_sum_for_each_pruned_day_and_a_cursor_that_pruning_outdates_is_refused(old_url):
    with Ledger(old_url) as ledger:
        whole = ledger.statement("acct")
        prune(old_url)
        entries = ledger.statement("acct")
        assert [(entry.kind, entry.amount, entry.balance) for entry in entries[:4]] == [
            ("grant", 100, None),
            ("grant", 30, None),
            ("pruned", 20, None),
            ("pruned", -17, Decimal(127)),
        ]
        assert entries[4:] == whole[5:]
        assert ledger.statement("acct", after=entries[1]) == entries[2:]
        assert ledger.statement("acct", after=whole[5]) == whole[6:]
        with pytest.raises(InvalidInput, match="pruned since the last page"):
            ledger.statement("acct", after=whole[3], newest_first=True)


def test_a_kept_hold_has_its_whole_history(old_url, pruned_url, holds):
    with Database(old_url) as whole, Database(pruned_url) as pruned:
        assert history(pruned, holds.revisited) == history(whole, holds.revisited)
        assert history(pruned, holds.refunded) == []
