"""The commands on grants and allowances, as real processes."""

import shlex
from datetime import timedelta

import pytest
from support import holdkeeper, holdkeeper_json, sql
from support.books import spend, utc
from support.output import ESCAPED, HOSTILE, lines, on_terminal

from holdkeeper import Ledger
from holdkeeper.testing import set_clock


@pytest.fixture
def ledger(url):
    with Ledger(url, timeout=60) as opened:
        set_clock(opened, utc("2026-01-31 12:00"))
        opened.set_budget("acct", prepaid=True)
        opened.set_budget("capped", cap=5)
        yield opened


@pytest.fixture
def budget(url, ledger):
    """`budget("show acct")` gives the lines that the command prints."""
    return lambda command: lines(url, "budget", *shlex.split(command))


def test_grants_take_their_terms_and_are_listed(budget, ledger, url):
    assert budget("grants acct") == ["The budget 'acct' has no grants."]
    trial = budget("grant acct 50 --reference trial --expires 14d --category ' trial '")
    gift = budget("grant acct 20 --reference gift --expires '2026-03-01 09:00+09:00' --priority -1")
    assert trial[0] == "Granted credit that expires in 14d."
    assert gift[0] == "Granted credit that expires at 2026-03-01T00:00:00Z."
    ledger.grant("acct", 100, reference="pack")
    spend(ledger, 30, "acct")
    set_clock(ledger, utc("2026-02-20 12:00"))

    assert "nothing changed" in budget("grant acct 50 --reference trial --expires 336h --category trial")[0]
    holdkeeper(url, "budget", "grant", "acct", 50, "--reference", "trial", "--expires", "15d", expect=1)
    heading, _, *rows = budget("grants acct")
    assert heading == "reference category amount used expired taken back remaining granted at expires at priority"
    assert rows == [
        "trial trial 50 10 40 0 0 2026-01-31T12:00:00Z 2026-02-14T12:00:00Z 50",
        "gift - 20 20 0 0 0 2026-01-31T12:00:00Z 2026-03-01T00:00:00Z -1",
        "pack - 100 0 0 0 100 2026-01-31T12:00:00Z never 50",
    ]
    [left] = holdkeeper_json(url, "budget", "grants", "acct", "--remaining")
    assert (left["reference"], left["remaining"], left["expires_at"]) == ("pack", "100", None)


def test_a_grant_is_ended_once_by_its_pasted_reference(budget, ledger, url):
    ledger.grant("acct", 50, reference="trial")
    ledger.grant("acct", 7, reference="trial ")
    assert budget("end-grant ' acct' 'trial '")[0] == "Ended the grant 'trial '."
    assert budget("end-grant acct 'trial '")[0] == "The grant 'trial ' had ended already, so nothing changed."
    ended = holdkeeper_json(url, "budget", "end-grant", "acct", " trial\n")
    assert (ended["available"], ended["replayed"]) == ("0", False)


def test_an_allowance_is_set_changed_shown_and_stopped(budget, ledger, url):
    assert budget("allowance set acct 1000 --rollover 400 --category plan")[:3] == [
        "Set the allowance of 'acct'.",
        "If acct spends no more, 600 of its credit expires at 2026-02-28T12:00:00Z.",
        "The allowance of acct renews at 2026-02-28T12:00:00Z: 1000 a month, with a rollover of up to 400.",
    ]
    assert "nothing changed" in budget("allowance set acct 1e3 --rollover 400 --category plan")[0]
    assert budget("allowance set acct 300 --every week --priority 7")[0] == (
        "Changed the allowance of 'acct' from its next renewal: amount from 1000 to 300; every from month to week; "
        "rollover from 400 to 0; category from plan to none; priority from 50 to 7."
    )
    set_clock(ledger, utc("2026-03-01 12:00"))
    assert holdkeeper_json(url, "budget", "allowance", "show", "acct") == {
        "tenant": "acct",
        "amount": "300",
        "every": "week",
        "rollover": "0",
        "start": "2026-01-31T12:00:00Z",
        "category": None,
        "priority": 7,
        "renews_at": "2026-03-07T12:00:00Z",
    }
    assert budget("allowance stop acct")[0] == "Stopped the allowance of 'acct' from 2026-03-07T12:00:00Z on."
    again = holdkeeper_json(url, "budget", "allowance", "stop", "acct")
    assert (again["available"], again["resets_at"], again["replayed"]) == ("300", None, True)
    assert budget("allowance show acct") == ["The budget 'acct' has no allowance that will renew."]
    assert sql(url, "SELECT DISTINCT actor FROM holdkeeper.audit_pending WHERE kind = 'allowance_set'") == [
        ("operator",)
    ]


def test_an_allowance_can_begin_later_on_an_unused_name(budget, ledger):
    ledger.set_default("user:", prepaid=True)
    printed = budget("allowance set user:1 10 --every year --start 2026-06-01T00:00+02:00")
    assert "The allowance of user:1 begins at 2026-05-31T22:00:00Z: 10 a year, with no rollover." in printed
    assert ledger.balance("user:1").available == 0


def test_show_says_what_really_expires_next_also_through_a_link(budget, ledger, url):
    ledger.set_budget("key", cap=None, also=["acct"])
    ledger.grant("acct", 5, reference="gone", expires=timedelta(days=1))
    ledger.grant("acct", 8, reference="spent", expires=timedelta(days=5), priority=1)
    ledger.grant("acct", 50, reference="trial", expires=timedelta(days=40), priority=2)
    ledger.set_allowance("acct", 100, rollover=100)  # all of it is carried on 28 February
    spend(ledger, 20, "key")
    ledger.reserve("key", 3, ttl=None)
    set_clock(ledger, utc("2026-02-03 12:00"))

    assert budget("show key")[1:3] == [
        "If acct spends no more, 38 of its credit expires at 2026-03-12T12:00:00Z.",
        "The allowance of acct renews at 2026-02-28T12:00:00Z: 100 a month, with a rollover of up to 100.",
    ]
    shown = holdkeeper_json(url, "budget", "show", "acct")
    assert shown["next_expiry"] == {"amount": "38", "at": "2026-03-12T12:00:00Z"}
    assert (shown["allowance"]["amount"], shown["resets_at"]) == ("100", "2026-02-28T12:00:00Z")


def test_show_finds_an_expiry_that_is_years_away(budget, ledger):
    ledger.grant("acct", 5, expires=utc("2500-01-01 00:00"))
    assert "5 of its credit expires at 2500-01-01T00:00:00Z" in budget("show acct")[1]
    ledger.set_allowance("acct", 10, rollover=240)
    assert "10 of its credit expires at 2028-02-29T12:00:00Z" in budget("show acct")[1]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("grant acct 5 --expires 30", "such as 14d"),
        ("grant acct 5 --expires 12m", "such as 14d"),
        ("grant acct 5 --expires 2030-01-31", "with a zone"),
        ("grant acct 5 --expires 2020-01-31T00:00Z", "expires must be in the future"),
        ("grant capped 5 --category gift", "not prepaid"),
        ("end-grant acct nothing", "no grant"),
        ("allowance set acct -5", "amount must not be negative"),
        ("allowance set acct 5 --rollover -1", "rollover must not be negative"),
        ("allowance set acct 5 --start 2030-01-31T00:00", "--start is"),
        ("allowance set capped 5", "--prepaid"),
    ],
)
def test_bad_input_is_refused_by_name_and_grants_nothing(ledger, url, command, cause):
    [error] = holdkeeper(url, "budget", *command.split(), expect=2).stderr.splitlines()
    assert cause in error
    assert (ledger.grants("acct"), ledger.balance("capped").cap) == ([], 5)


def test_names_stay_text_on_a_terminal(ledger, url):
    ledger.set_budget(HOSTILE, prepaid=True)
    ledger.set_allowance(HOSTILE, 5)
    ledger.grant(HOSTILE, 5, reference=HOSTILE, category=HOSTILE)
    for command in (
        ["allowance", "set", HOSTILE, 5, "--category", HOSTILE],
        ["allowance", "show", HOSTILE],
        ["end-grant", HOSTILE, HOSTILE],
        ["grants", HOSTILE],
    ):
        printed = on_terminal(url, "budget", *command)
        assert ESCAPED in printed
        assert not set(printed) & set("\x1b\x07\u202e\x9b")
