"""`budget`, `holds`, `spend` and `check`, as real processes."""

import csv
import io

import pytest
from support import holdkeeper, holdkeeper_json, sql
from support.books import expire, spend, utc
from support.output import ESCAPED, HOSTILE, lines, on_terminal

from holdkeeper import Ledger
from holdkeeper.testing import lapse, set_clock

MAY = ("--from", "2026-05-01", "--to", "2026-05-31")


@pytest.fixture
def ledger(url):
    with Ledger(url, timeout=60) as opened:
        set_clock(opened, utc("2026-05-15 12:00"))
        opened.set_budget("acme", cap=100)
        yield opened


def test_budget_set_mirrors_the_python_call(ledger, url):
    options = ["--cap", "1e1", "--period", "day", "--timezone", "Asia/Tokyo", "--also", "acme"]
    figures = {
        "cap": "10",
        "spent": "0",
        "held": "0",
        "available": "10",
        "period_start": "2026-05-14T15:00:00Z",
        "resets_at": "2026-05-15T15:00:00Z",
    }
    others = {"tenant": "key", "period": "day", "mode": "enforce", "by_period": {"day": figures}, "replayed": False}
    assert holdkeeper_json(url, "budget", "set", "key", *options) == figures | others
    holdkeeper(url, "budget", "set", "key", "--cap", "unlimited")
    heading, _, *rows = lines(url, "budget", "list")
    assert heading == "tenant cap spent held available resets at period also"
    assert rows == [
        "acme 100 0 0 100 2026-06-01T00:00:00Z month -",
        "key unlimited 0 0 unlimited 2026-05-15T15:00:00Z day acme",
    ]
    holdkeeper(url, "budget", "set", "key", "--also", "")
    assert [(row["cap"], row["also"]) for row in holdkeeper_json(url, "budget", "list")] == [("100", []), (None, [])]


def test_grant_and_adjust_take_negative_amounts_and_say_when_they_replay(url):
    holdkeeper(url, "budget", "set", "wallet", "--prepaid")
    assert holdkeeper_json(url, "budget", "grant", "wallet", "10.50", "--reference", "r")["cap"] == "10.5"
    assert "nothing changed" in holdkeeper(url, "budget", "grant", "wallet", "10.50", "--reference", "r").stdout
    assert holdkeeper_json(url, "budget", "adjust", "wallet", "-1e-9", "--note", "why")["spent"] == "-0.000000001"


def test_show_and_list_explain_a_refusal(ledger, url):
    ledger.set_budget("key", cap=1000, also=["acme"])
    spend(ledger, 55)
    ledger.reserve("key", 10, ttl=None, reference="forever")
    ledger.reserve("acme", 10, ttl=600, reference="leased")
    ledger.reserve("acme", 10, ttl=600, reference="job:1")
    set_clock(ledger, utc("2026-05-15 12:01"))
    lapse(ledger, ledger.reserve("acme", 10, ttl=600, reference="dead").id)
    sql(url, "SELECT holdkeeper.cover_prefix('job:', 'jobs:decide')")
    closers = {
        "forever": "nothing but its worker or an operator",
        "leased": "the sweeper, unless renewed in 9m",
        "job:1": "the policy for 'job:'",
        "dead": "the next tick; it lapsed 0s ago",
    }
    listed = holdkeeper_json(url, "holds", "list", "--tenant", "acme")
    assert {hold["reference"]: hold["closed_by"] for hold in listed} == closers
    assert listed[-1]["reference"] == "dead"

    ledger.resize(ledger.find("acme", "leased").id, 12)
    shown = holdkeeper_json(url, "budget", "show", "key")
    assert (shown["binds"], shown["largest_holds"][0]["reference"]) == ("acme", "leased")
    text = "\n".join(lines(url, "budget", "show", "key"))
    assert all(part in text for part in ["acme 100 55 42 3", "up to 3 fits, which is what acme has", *closers.values()])
    ledger.reserve("key", 3, ttl=None)
    assert lines(url, "budget", "show", "key")[0] == "Reserves are refused, since acme has nothing available."


def test_show_speaks_of_no_limit_being_reached_on_a_nearly_empty_budget(ledger, url):
    spend(ledger, 1)
    assert lines(url, "budget", "show", "acme")[0] == "A reserve of up to 99 fits, which is what acme has available."


def test_budget_set_says_whether_it_created_or_changed(ledger, url):
    def said(*options):
        return lines(url, "budget", "set", "key", *options)[0]

    assert said("--cap", "10") == "Created the budget 'key'."
    assert said("--cap", "10.0") == "The budget 'key' had these settings already, so nothing changed."
    changed = said("--cap", "unlimited", "--also", "acme")
    assert changed == "Changed the budget 'key': cap from 10 to unlimited; also from none to acme."


def test_list_filters_and_says_when_there_are_more(ledger, url):
    for reference in ("a%1", "a%2", "ab"):
        ledger.reserve("acme", 1, ttl=60, reference=reference)
    spend(ledger, 1, reference="a%3")
    assert len(holdkeeper_json(url, "holds", "list", "--prefix", "a%", "--state", "all")) == 3
    cut = holdkeeper(url, "holds", "list", "--limit", 2)
    assert (cut.stdout.count("acme"), "more than these 2" in cut.stderr) == (2, True)


def test_show_tells_who_did_what_to_a_hold(ledger, url):
    hold = ledger.progress(ledger.reserve("acme", 30, ttl=60, reference="job").id, 5)
    expire(ledger, hold)
    assert holdkeeper_json(url, "holds", "settle", hold.id, "12")["charged"] == "12"
    assert "net cost 10" in lines(url, "holds", "refund", hold.id, "2", "--reference", "r")
    shown = holdkeeper_json(url, "holds", "show", "job")
    assert (shown["state"], shown["charged"], shown["net_cost"]) == ("expired", "12", "10")
    assert [(event["kind"], event["by"].split()[0], event.get("charge_usd")) for event in shown["history"]] == [
        ("ai.hold_reserved", "application", "0"),
        ("ai.hold_progressed", "application", "5"),
        ("ai.hold_expired_started", "the", None),
        ("ai.hold_expired", "the", None),
        ("ai.hold_expired_completed", "the", None),
        ("ai.hold_settled", "operator", "7"),
        ("ai.hold_refunded", "operator", "-2"),
    ]
    assert lines(url, "holds", "show", hold.id)[-1].endswith("hold_refunded 2 -2 operator (role postgres)")


def test_an_id_wins_over_a_reference_and_a_shared_reference_needs_its_tenant(ledger, url):
    ledger.set_budget("other", cap=100)
    parent, other = (ledger.reserve(tenant, 1, ttl=60, reference="job") for tenant in ("acme", "other"))
    ledger.reserve("acme", 1, ttl=60, reference=str(parent.id))
    assert holdkeeper_json(url, "holds", "show", parent.id)["reference"] == "job"
    assert "--tenant" in holdkeeper(url, "holds", "show", "job", expect=2).stderr
    assert holdkeeper_json(url, "holds", "show", "job", "--tenant", "other")["id"] == str(other.id)


def test_release_records_its_reason(ledger, url):
    hold = ledger.reserve("acme", 30, ttl=None)
    assert "state refunded" in lines(url, "holds", "release", hold.id, "--reason", "stuck")
    assert ledger.get(hold.id).refund_reason == "stuck"


def test_spend_counts_each_charge_once_by_its_tenants_calendar(ledger, url):
    ledger.set_budget("tokyo", cap=None, timezone="Asia/Tokyo", also=["acme"])
    for moment, amount in [("2026-04-30 20:00", "1"), ("2026-05-15 12:00", "2.50"), ("2026-05-31 20:00", "4")]:
        set_clock(ledger, utc(moment))
        spend(ledger, amount, "tokyo")
        spend(ledger, amount, "acme")
    assert holdkeeper_json(url, "spend", *MAY) == [
        {"tenant": "acme", "spent": "6.5", "charges": 2},
        {"tenant": "tokyo", "spent": "3.5", "charges": 2},
    ]
    assert lines(url, "spend", *MAY)[2:] == ["acme 6.5 2", "tokyo 3.5 2"]


def test_a_tenant_that_looks_like_a_formula_stays_text_in_csv(ledger, url):
    formulas, plain = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1", "'quoted"], ['a,"b"\n=1', "界"]
    for tenant in formulas + plain:
        ledger.set_budget(tenant, cap=None)
        ledger.adjust(tenant, "-1e-7")
    heading, *rows = csv.reader(io.StringIO(holdkeeper(url, "spend", *MAY, "--csv").stdout))
    assert heading == ["tenant", "spent", "charges"]
    assert sorted(rows) == sorted([name, "-0.0000001", "1"] for name in [f"'{name}" for name in formulas] + plain)


def test_hostile_text_reaches_a_terminal_escaped_and_json_whole(ledger, url):
    ledger.set_budget(HOSTILE, cap=100)
    hold = ledger.progress(ledger.reserve(HOSTILE, 5, ttl=60, reference=HOSTILE, metadata={"a": HOSTILE}).id, 1)
    for command in (["budget", "show", HOSTILE], ["holds", "show", hold.id], ["spend", *MAY, "--csv"]):
        shown = on_terminal(url, *command, columns=300)
        assert ESCAPED in shown
        assert shown.replace("\n", "").isprintable()
    assert on_terminal(url, "budget", "show", f"no{HOSTILE}").strip().isprintable()
    assert holdkeeper_json(url, "holds", "list")[0]["tenant"] == HOSTILE


@pytest.mark.parametrize(("columns", "headings"), [(80, 2), (125, 1)])
def test_a_narrow_terminal_breaks_no_id_name_or_amount(ledger, url, columns, headings):
    holds = [ledger.reserve("acme", "12.345678901234", ttl=None, reference=f"render-2026-05-15-{n}") for n in range(2)]
    shown = on_terminal(url, "holds", "list", columns=columns)
    assert max(map(len, shown.splitlines())) <= columns
    assert all(str(hold.id) in shown and hold.reference in shown for hold in holds)
    assert (shown.count("12.345678901234"), shown.count("closed by")) == (2, headings)


@pytest.mark.parametrize(
    ("code", "said", "command"),
    [
        (1, 'no budget "nobody"; create it', ["budget", "show", "nobody"]),
        (2, "--cap AMOUNT, --cap unlimited or --prepaid", ["budget", "set", "new"]),
        (2, "actual must not be negative", ["holds", "settle", "0" * 32, "-1"]),
        (1, "There is no hold", ["holds", "release", "0" * 32]),
        (1, "holds list", ["holds", "show", "nothing"]),
        (2, "not a day", ["spend", "--from", "May", "--to", "2026-05-01"]),
        (2, "swap", ["spend", "--from", "2026-05-02", "--to", "2026-05-01"]),
        (2, "one of them", ["spend", *MAY, "--csv", "--json"]),
    ],
)
def test_a_mistake_gets_one_line_and_its_exit_code(url, code, said, command):
    done = holdkeeper(url, *command, expect=code)
    assert (done.stdout, done.stderr.count("\n")) == ("", 1)
    assert said in done.stderr


@pytest.mark.parametrize("command", [["budget", "list"], ["holds", "list"], ["spend", *MAY]])
def test_on_a_gateways_database_the_commands_say_why_not(gateway_url, command):
    assert "belong to a gateway" in holdkeeper(gateway_url, *command, expect=1).stderr


def test_check_exits_1_and_names_the_budget_that_does_not_add_up(ledger, url):
    spend(ledger, 7)
    assert holdkeeper_json(url, "check")["ok"] is True
    sql(url, "UPDATE holdkeeper.budget SET held = 3")
    assert "Budget 'acme' has held 3, but its holds add up to 0." in lines(url, "check", expect=1)
