"""Names that are pasted with spaces and line breaks at their ends."""

import pytest
from support import Daemon, holdkeeper, holdkeeper_json, sql, wait_until

from holdkeeper.values import trim


def padded(text):
    return f"\u200b {text}\u00a0\r\n"


@pytest.fixture
def policy(tmp_path):
    (tmp_path / "release.sql").write_text("SELECT 'release', NULL")
    return tmp_path / "release.sql"


def test_only_the_ends_are_trimmed_and_joiners_stay():
    assert trim("\ufeff\t\u202aa \u200b b\u202c\u3000\u2060\u202f\r\n") == "a \u200b b"
    assert trim("\u0d28\u0d4d\u200d") == "\u0d28\u0d4d\u200d"


def test_budget_commands_reach_the_real_budget(ledger, url):
    ledger.set_budget("team", prepaid=True)
    said = holdkeeper(url, "budget", "set", "acme ", "--cap", padded(0), "--also", padded("team")).stdout
    assert said.startswith("Changed the budget 'acme'")
    holdkeeper(url, "budget", "grant", padded("team"), padded(5), "--reference", padded("r"))
    holdkeeper(url, "budget", "adjust", padded("acme"), padded(2), "--reference", padded("r"))
    assert ledger.grant("team", 5, reference="r").replayed
    assert ledger.adjust("acme", 2, reference="r").replayed
    shown = holdkeeper_json(url, "budget", "show", padded("acme"))
    assert (shown["tenant"], shown["cap"], shown["spent"], shown["also"]) == ("acme", "0", "2", ["team"])
    holdkeeper(url, "budget", "set", "acme", "--also", padded(""), expect=2)  # only '' removes the links
    assert sql(url, "SELECT count(*) FROM holdkeeper.budgets") == [(2,)]


def test_hold_commands_reach_the_real_hold(ledger, url):
    first, second = (ledger.reserve("acme", 5, ttl=None, reference=f"job:{n}") for n in (1, 2))
    assert len(holdkeeper_json(url, "holds", "list", "--tenant", padded("acme"))) == 2
    assert holdkeeper_json(url, "holds", "show", padded("job:1"), "--tenant", padded("acme"))["id"] == str(first.id)
    assert holdkeeper_json(url, "holds", "show", padded(second.id))["reference"] == "job:2"
    assert holdkeeper_json(url, "holds", "release", padded(second.id))["state"] == "refunded"
    holdkeeper(url, "holds", "settle", padded(first.id), padded(3))
    holdkeeper(url, "holds", "refund", padded(first.id), padded(1), "--reference", padded("r"))
    assert ledger.refund(first.id, 1, reference="r").replayed


def test_a_name_that_exists_exactly_is_kept(ledger, url):
    ledger.set_budget("acme ", cap=100)
    for reference in ("job", "job ", "jobs"):
        ledger.reserve("acme", 1, ttl=None, reference=reference)
    holdkeeper(url, "budget", "set", "acme ", "--cap", "7")
    assert (ledger.balance("acme").cap, ledger.balance("acme ").cap) == (100, 7)
    assert holdkeeper_json(url, "holds", "show", "job ")["reference"] == "job "
    assert [hold["reference"] for hold in holdkeeper_json(url, "holds", "list", "--prefix", "job ")] == ["job "]
    assert holdkeeper_json(url, "holds", "list", "--prefix", "jo ") == []


def test_the_replay_of_a_call_with_an_untrimmed_reference_moves_no_money(ledger, url):
    ledger.set_budget("wallet", prepaid=True)
    hold = ledger.settle(ledger.reserve("acme", 5, ttl=None).id, 5)
    ledger.grant("wallet", 10, reference="g\r")
    ledger.adjust("wallet", 1, reference="a ")
    ledger.refund(hold.id, 1, reference=" r")
    assert holdkeeper_json(url, "budget", "grant", "wallet ", "10", "--reference", "g\r")["replayed"]
    assert holdkeeper_json(url, "budget", "adjust", "wallet", "1", "--reference", "a ")["replayed"]
    assert holdkeeper_json(url, "holds", "refund", hold.id, "1", "--reference", " r")["replayed"]
    assert (ledger.balance("wallet").available, ledger.balance("acme").spent) == (9, 4)


def test_another_budgets_untrimmed_reference_does_not_turn_a_replay_into_a_second_grant(ledger, url):
    for tenant, reference in (("other", "r "), ("wallet", "r")):
        ledger.set_budget(tenant, prepaid=True)
        ledger.grant(tenant, 10, reference=reference)
    assert holdkeeper_json(url, "budget", "grant", "wallet", "10", "--reference", "r ")["replayed"]


def test_a_prefix_is_taken_as_typed_so_that_it_reaches_no_other_holds(ledger, url, policy):
    hold = ledger.reserve("acme", 1, ttl=None, reference="jobs:1")
    filters = ["--prefix", "job ", "--tenant", padded("acme"), "--older-than", "0"]
    assert "Examined 0:" in holdkeeper(url, "reconcile", "--policy", policy, *filters, "--apply").stdout

    with Daemon(url, "--policy", f"job ={padded(policy)}", "--older-than", "0") as daemon:
        wait_until(lambda: sql(url, "SELECT prefix FROM holdkeeper.policy") == [("job ",)])
        daemon.stop()
    assert ledger.get(hold.id).state == "held"
    holdkeeper(url, "policy", "drop", "job  ", expect=1)
    assert holdkeeper_json(url, "policy", "drop", "job ") == {"dropped": "job "}


def test_a_tenant_that_is_only_padding_does_not_stand_for_all(ledger, url, policy):
    hold = ledger.reserve("acme", 1, ttl=None)
    done = holdkeeper(url, "reconcile", "--policy", policy, "--older-than", "0", "--tenant", " ", "--apply")
    assert "Examined 0:" in done.stdout
    assert ledger.get(hold.id).state == "held"
