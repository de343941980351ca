"""What goes, what stays, and what later calls get."""

import os
import subprocess
import sys
from datetime import date

import psycopg
import pytest
from support import environment, holdkeeper, holdkeeper_json, migrated, sql
from support.books import problems, spend
from support.commands import BIN
from support.holds import seed, states
from support.output import lines, on_terminal
from support.pages import code_blocks
from support.pruning import (
    DAY,
    START,
    archived,
    archived_rows,
    balances,
    move_clock,
    prune,
    stored_rows,
    verify_archives,
)
from support.releases import frozen_site
from support.sweeping import tick

from holdkeeper import Conflict, Ledger, UnknownHold, UnknownTenant
from holdkeeper.local.binaries import find_binaries


def dump(url):
    return subprocess.check_output([find_binaries() / "pg_dump", url], text=True)


def kept_references(url):
    return set(states(url, by="idempotency_key"))


def test_the_command_says_what_would_go_and_then_does_just_that(old_url, folder):
    before, figures = stored_rows(old_url), balances(old_url)
    command = ("prune", "--keep", "90d", "--archive", folder)
    said = lines(old_url, *command)
    assert said[0] == "Would prune, from before 2026-01-11T12:00:00Z:"
    assert said[4:7] == ["4 closed holds", "5 charges", "2 events"]
    assert said[-3:] == [
        "1 deleted budgets, with all their rows",
        f"They would first be archived in {folder}.",
        "Nothing was changed; add --apply to do it.",
    ]
    assert "No copy would be kept." in lines(old_url, *command[:3], "--no-archive")
    assert (stored_rows(old_url), folder.exists()) == (before, False)

    shown = on_terminal(old_url, *command, "--apply")
    assert "Archiving" in shown
    assert all(line in " ".join(shown.split()) for line in said[3:-2])
    assert before - stored_rows(old_url) == archived_rows(folder)
    assert balances(old_url) == figures
    assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o600}
    assert folder.stat().st_mode & 0o777 == 0o700
    [gone] = [line["row"] for line in archived(folder) if line["table"] == "hold" and line["row"]["metadata"]]
    assert (gone["charged"], gone["created_at"]) == ("10.000000000001", "2026-01-01T12:00:00+00:00")
    assert holdkeeper_json(old_url, *command, "--apply")["rows"] == {}
    assert problems(old_url) == []


def test_each_progress_bar_starts_with_its_own_work_and_knows_its_length(old_url, folder):
    def watch(steps, count, title):
        events.append(title)
        done = 0
        for step in steps:
            yield step
            done += 1
        assert count in (None, done)
        events.append("end")

    events = []
    prune(old_url, folder, watch=watch, step_rows=20)
    assert events[::2] == ["Planning", "Archiving", "Deleting", "Planning", "Archiving", "Erasing"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--keep 34d --no-archive", "from 35d"),
        ("--keep 90d", "either"),
        ("--keep 90d --archive=", "either"),
        ("--keep 90d --archive=old --no-archive", "either"),
    ],
)
def test_bad_options_are_refused(options, cause):
    assert cause in holdkeeper(None, "prune", *options.split(), "--apply", expect=2).stderr


def test_late_calls_find_kept_holds_and_every_reference_but_a_pruned_holds(old_url, holds):
    prune(old_url)
    assert kept_references(old_url) >= {"open", "revisited", "recent"}
    with Ledger(old_url) as ledger:
        credit = ledger.balance("acct").available
        for late in (
            lambda: ledger.settle(holds.expired, 1),
            lambda: ledger.refund(holds.refunded, reference="ticket"),
        ):
            with pytest.raises(UnknownHold, match="before 2026-03-07T12:00:00Z may have been pruned"):
                late()
        assert ledger.grant("acct", 100, reference="trial", expires=14 * 86400, category="trial").replayed
        assert ledger.grant("team", 5, reference="raise").replayed
        assert ledger.adjust("acct", 3, reference="storage").replayed
        with pytest.raises(Conflict):
            ledger.refund(holds.recent, reference="ticket")
        assert ledger.balance("acct").available == credit
        assert ledger.reserve("user:1", 1, ttl=None, reference="gone").id != holds.gone

        # These give back charges of January, which frees room only under the cap for a lifetime.
        ledger.refund(holds.revisited)
        ledger.settle(holds.open, 2)
        spent = {period: str(cap.spent) for period, cap in ledger.balance("team").by_period.items()}
        assert spent == {"month": "1", "lifetime": "22.000000000001"}
    assert problems(old_url) == []

    move_clock(old_url, START + 200 * DAY)
    prune(old_url)
    assert kept_references(old_url) == {"gone"}
    left = "SELECT count(*) FROM holdkeeper.{}"
    assert [sql(old_url, left.format(table)) for table in ("charge", "quarter_total", "event")] == [[(0,)]] * 3
    assert {op for (op,) in sql(old_url, "SELECT op FROM holdkeeper.receipt")} == {"grant", "adjust", "refund"}
    assert problems(old_url) == []


def test_a_refund_of_nothing_keeps_its_hold_and_a_hold_that_was_inserted_closed_goes(old_url, holds):
    seed(old_url, state="refunded", age=50 * 86400, prefix="old")
    seed(old_url, state="refunded", prefix="new")
    with Ledger(old_url) as ledger:
        ledger.refund(holds.expired, reference="nothing")
    prune(old_url)
    assert kept_references(old_url) & {"expired", "old1", "new1"} == {"expired", "new1"}
    assert problems(old_url) == []


def test_what_the_relay_owes_stays_and_one_that_starts_later_starts_at_the_cut(old_url):
    sql(old_url, "UPDATE holdkeeper.relay SET position = 9, leased_until = now()")
    outcome = prune(old_url)
    assert (outcome.rows["audit"], outcome.rows["budget"]) == (9, 0)
    assert outcome.records_owed > 20
    assert problems(old_url) == []

    sql(old_url, "UPDATE holdkeeper.relay SET leased_until = NULL")
    assert prune(old_url).rows["audit"] == outcome.records_owed
    assert sql(old_url, "SELECT position FROM holdkeeper.relay") == [(9 + outcome.records_owed,)]


def test_records_from_a_clock_that_was_years_ahead_hold_up_no_others(url):
    move_clock(url, START)
    with Ledger(url) as ledger:
        ledger.set_budget("acme", cap=100)
        for day, reference in [(3650, "ahead"), (1, "old"), (39, "recent")]:
            move_clock(url, START + day * DAY)
            spend(ledger, 1, reference=reference)
            ledger.adjust("acme", 2)
    figures = balances(url)
    assert prune(url).rows["charge"] == 2
    assert kept_references(url) == {"ahead", "recent"}
    assert balances(url) == figures
    assert problems(url) == []


def test_a_gateway_loses_only_the_start_of_the_chain(gateway_url, folder):
    move_clock(gateway_url, START)
    seed(gateway_url, 3)
    tick(gateway_url)
    move_clock(gateway_url, START + 40 * DAY)
    seed(gateway_url)
    tick(gateway_url)
    assert prune(gateway_url, folder).records_owed == 10  # here the relay is on until a daemon turns it off
    sql(gateway_url, "SELECT holdkeeper.retire_relay()")
    assert prune(gateway_url, folder, step_rows=4).rows == {"audit": 10}
    assert states(gateway_url) == ["expired"] * 4
    assert verify_archives(gateway_url, folder).records == 10 + 4 + 3
    assert problems(gateway_url) == []


def test_a_deleted_budget_is_left_nowhere_and_totals_stay(old_url, folder):
    year = date(2026, 1, 1), date(2026, 12, 31)
    with Ledger(old_url) as ledger:
        totals = ledger.spend(*year, "day"), ledger.spend(*year, "day", "team"), ledger.credits(*year)
        with pytest.raises(UnknownTenant):
            ledger.reserve("leaver", 1, ttl=None)  # a refusal is no history
        assert prune(old_url, folder).names_left == 0
        assert (ledger.spend(*year, "day"), ledger.spend(*year, "day", "team"), ledger.credits(*year)) == totals
        assert [(row.spent, row.charges) for row in ledger.spend(*year) if row.key is None] == [(9, 1)]
        assert "leaver" not in dump(old_url).lower()
        assert {line["table"] for line in archived(folder) if line["row"].get("tenant_id") == "leaver"} >= {
            "hold",
            "charge",
            "receipt",
            "daily_total",
            "credit_grant",
        }
        ledger.set_budget("leaver", prepaid=True)
        assert ledger.grant("leaver", 9, reference="pack").available == 9
    assert problems(old_url) == []


def test_names_that_have_only_unreserved_costs_keep_their_spend_unless_they_were_deleted(url):
    move_clock(url, START)
    with Ledger(url) as ledger:
        ledger.set_budget("leaver", cap=1)
        ledger.delete_budget("leaver")
        for name in ("leaver", "user:1", "acct"):
            ledger.record_unreserved(name, 2, reference="job")
        move_clock(url, START + 40 * DAY)
        assert (prune(url).rows["hold"], list(ledger.budgets()), problems(url)) == (3, [], [])
        assert "leaver" not in dump(url)
        ledger.set_default("user:", cap=10, period="lifetime")
        ledger.set_budget("acct", prepaid=True)
        assert (ledger.balance("user:1").available, ledger.grant("acct", 5).available) == (8, 3)
    assert problems(url) == []


def test_it_says_what_keeps_the_name_of_a_deleted_budget(url):
    move_clock(url, START)
    names = ["by-hold", "by-receipt", "by-settings", "by-nothing", "by-activity"]
    with Ledger(url) as ledger:
        for name in names:
            ledger.set_budget(name, cap=100, period="lifetime", timezone="Asia/Tokyo")
        ledger.set_budget("acme", cap=100, also=["by-nothing"], timezone="Asia/Tokyo")
        ledger.refund(spend(ledger, 1).id)
        ledger.set_budget("acme", also=[])
        ledger.reserve("acme", 1, ttl=None, also=["by-hold"])
        ledger.adjust("acme", 1, also=["by-receipt"])
        ledger.set_default("user:", cap=1, also=["by-settings"])
        spend(ledger, 1, "user:1")
        ledger.set_default("user:", also=[])
        late = spend(ledger, 5, "by-activity")
        for name in names:
            ledger.delete_budget(name)
        move_clock(url, START + 40 * DAY)
        ledger.refund(late.id, 1)

        assert prune(url).named_in == {"by-hold": ["hold"], "by-receipt": ["receipt"], "by-settings": ["settings"]}
        everything = dump(url)
        assert [name for name in names if name not in everything] == ["by-nothing"]
        assert ledger.set_budget("by-activity", cap=100, period="lifetime").spent == 4
    assert problems(url) == []


def test_the_chain_stays_append_only(old_url):
    prune(old_url)
    for statement in (
        "DELETE FROM holdkeeper.audit",
        "UPDATE holdkeeper.audit SET op = ''",
        "TRUNCATE holdkeeper.audit",
    ):
        with pytest.raises(psycopg.errors.InsufficientPrivilege, match="append-only"):
            sql(old_url, statement)


def test_an_upgraded_database_is_pruned_by_its_owner_and_read_by_its_roles(postgres, folder):
    with frozen_site(postgres, "0.1") as site:
        migrated(site.owner)
        move_clock(site.owner, site.before.now + 36 * DAY)
        command = "prune", "--keep=35d", "--no-archive"
        assert "Only the tables' owner" in holdkeeper(site.app, *command, "--apply", expect=1).stderr
        sql(site.owner, "CREATE INDEX ON jobs (hold_id); UPDATE holdkeeper.relay SET leased_until = NULL")
        assert "cannot read all" in holdkeeper(site.app, *command, expect=1).stderr
        sql(site.owner, "GRANT SELECT (hold_id) ON jobs TO PUBLIC")
        foreseen = holdkeeper_json(site.app, *command)["rows"]
        sql(site.owner, "ALTER TABLE jobs ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY")
        assert "cannot read all" in holdkeeper(site.owner, *command, "--apply", expect=1).stderr
        sql(site.owner, "ALTER TABLE jobs DISABLE ROW LEVEL SECURITY")

        figures, year = balances(site.app), (date.min, date.max)
        with Ledger(site.app) as ledger:
            reports = ledger.spend(*year), ledger.spend(*year, "budget"), ledger.credits(*year)
            assert prune(site.owner, folder, step_rows=20).rows["hold"] == foreseen["hold"] > 5
            assert (ledger.spend(*year), ledger.spend(*year, "budget"), ledger.credits(*year)) == reports
            assert "pruned" in {entry.kind for row in reports[0] for entry in ledger.statement(row.key)}
        unneeded = "SELECT FROM holdkeeper.hold LEFT JOIN jobs ON hold_id = id WHERE state <> 'held' AND name IS NULL"
        assert sql(site.owner, unneeded) == []
        assert balances(site.app) == figures
        assert problems(site.app) == []
        assert verify_archives(site.app, folder).ok


def test_the_manuals_examples_run(old_url, tmp_path):
    env = environment(old_url, {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"})
    [(_, commands), (_, reader)] = code_blocks("docs/pruning.md")
    subprocess.run(["bash", "-ec", commands], env=env, cwd=tmp_path, check=True)
    printed = subprocess.check_output([sys.executable, "-c", reader], cwd=tmp_path, text=True)
    assert "'large': Decimal('10.000000000001')" in printed
    assert "None: Decimal('12')" in printed
