"""The commands for several caps, modes, defaults, lists and refusals, as real processes."""

import shlex

import pytest
from support import holdkeeper, holdkeeper_json, sql
from support.books import spend, utc
from support.output import ESCAPED, HOSTILE, lines, on_terminal

from holdkeeper import Blocked, Ledger, OverBudget, UnknownTenant
from holdkeeper.testing import set_clock


@pytest.fixture
def ledger(url):
    with Ledger(url, timeout=60) as opened:
        set_clock(opened, utc("2026-05-15 12:00"))
        opened.set_budget("company", cap=1000)
        opened.set_default("user:", caps={"day": 5, "month": 50}, also=["company"])
        yield opened


@pytest.fixture
def budget(url, ledger):
    """`budget("show acme")` gives the lines that the command prints."""
    return lambda command, **options: lines(url, "budget", *shlex.split(command), **options)


def test_set_takes_every_setting_and_says_what_changed(budget, ledger):
    assert budget("set key --cap month=12 --cap day=5 --mode observe --label ' CI ' --warn-at 80% --warn-at 50") == [
        "Created the budget 'key'.",
        "tenant cap spent held available resets at period mode",
        "------ --- ----- ---- --------- -------------------- ------ -------",
        "key 5 0 0 5 2026-05-16T00:00:00Z day observe",
        "key 12 0 0 12 2026-06-01T00:00:00Z month observe",
    ]
    assert budget("set key --cap 3 --period week --label '' --unset mode --warn-at ''")[0] == (
        "Changed the budget 'key': label from 'CI' to none; caps from 5 a day, 12 a month to 3 a week; "
        "mode from observe to enforce; warn-at from 50%, 80% to none."
    )
    budget("set wallet --prepaid --warn-below 10.50")
    assert budget("set wallet --warn-below ''")[0] == "Changed the budget 'wallet': warn-below from 10.5 to none."


def test_set_says_when_a_follower_takes_or_leaves_its_default(budget, ledger):
    assert budget("set user:1")[0] == "Created the budget 'user:1', which follows the default 'user:'."
    assert budget("set user:1 --cap day=5 --cap month=50")[0].endswith(": caps unchanged, but set on it.")
    ledger.set_default("user:", caps={"day": 9})
    assert budget("set user:1 --unset cap")[0].endswith(": caps from 5 a day, 50 a month to 9 a day.")


def test_defaults_are_set_listed_and_deleted_by_their_prefix_as_typed(budget, ledger, url):
    assert budget("default set 'run ' --cap 2 --period lifetime --delete-after 36h")[0] == "Created the default 'run '."
    assert budget("default set '' --cap unlimited --label Rest")[0] == "Created the default ''."
    assert budget("default set 'run ' --cap 3")[0] == "Changed the default 'run ': cap from 2 to 3."
    heading, _, *rows = budget("default list")
    assert heading == "prefix caps also delete after label"
    assert rows == [
        "'' unlimited a month - - 'Rest'",
        "'run ' 3 in all - 36h -",
        "'user:' 5 a day, 50 a month company - -",
    ]
    assert holdkeeper_json(url, "budget", "default", "set", "run ", "--delete-after", "never")["delete_after"] is None
    budget("default delete run", expect=1)
    assert budget("default delete 'run '") == ["Deleted the default 'run '."]
    assert [row["prefix"] for row in holdkeeper_json(url, "budget", "default", "list")] == ["", "user:"]


def test_a_block_is_lifted_back_to_the_defaults_mode(budget, ledger):
    ledger.set_default("user:", mode="observe")
    assert budget("block ' user:1 '")[0] == "Blocked 'user:1', a name under the default 'user:' that was not in use."
    with pytest.raises(Blocked):
        ledger.reserve("user:1", 0, ttl=60)
    assert "blocked already" in budget("block user:1")[0]
    assert budget("unblock user:1")[0] == "Unblocked the budget 'user:1'; its mode is observe."
    ledger.set_default("user:", mode="enforce")
    assert ledger.balance("user:1").mode == "enforce"


@pytest.mark.parametrize(("tenant", "mode"), [("company", "observe"), ("user:pilot", "enforce")])
def test_unblock_gives_back_the_budgets_own_mode(budget, ledger, tenant, mode):
    ledger.set_default("user:", mode="observe")
    ledger.set_budget(tenant, mode=mode)
    ledger.set_budget(tenant, mode="blocked")
    ledger.set_budget(tenant, label="Changed meanwhile")
    assert budget(f"unblock {tenant}")[0].endswith(f"its mode is {mode}.")


def test_output_is_utf_8_in_every_locale(ledger, url):
    ledger.set_budget("company", label="Zo\u00eb")
    assert "Zo\u00eb" in holdkeeper(url, "budget", "list", env={"PYTHONIOENCODING": "ascii"}).stdout


def test_unblock_overrides_a_blocked_default_and_says_what_still_refuses(budget, ledger):
    ledger.set_default("user:", mode="blocked")
    assert budget("block company")[0] == "Blocked the budget 'company'."
    assert budget("unblock user:1")[:2] == [
        "Unblocked the budget 'user:1'; its mode is enforce.",
        "Its reserves are still refused, since 'company' is blocked.",
    ]


def test_unblock_leaves_a_budget_that_is_not_blocked_as_it_is(budget, ledger):
    ledger.set_budget("company", mode="observe")
    assert "was not blocked" in budget("unblock company")[0]
    assert "was not blocked" in budget("unblock user:1")[0]
    assert [(found.tenant, found.balance.mode) for found in ledger.budgets()] == [("company", "observe")]


def test_delete_says_that_a_default_will_make_the_budget_again(budget, ledger):
    spend(ledger, 1, "user:1")
    assert "Its next use makes it again, unblocked, from the default 'user:'." in budget("delete 'user:1 '")[0]
    assert [found.tenant for found in ledger.budgets()] == ["company"]


def test_grant_raises_each_cap_and_adjust_takes_budgets_and_metadata(budget, ledger, url):
    ledger.set_budget("model", cap=10)
    budget("""adjust user:1 5 --also ' model' --metadata '{"ticket": 4}'""")
    assert [ledger.balance(name).spent for name in ("user:1", "model", "company")] == [5, 5, 5]
    assert sql(url, "SELECT metadata FROM holdkeeper.charges") == [({"ticket": 4},)]
    assert [row.split()[:5] for row in budget("grant user:1 20")[2:]] == [
        ["user:1", "25", "5", "0", "20"],
        ["user:1", "70", "5", "0", "65"],
    ]


def test_show_has_every_cap_and_setting_of_a_follower(budget, ledger):
    assert "default 'user:'; its first use will make this budget" in budget("show user:1")
    assert ledger.budgets("user:") == []
    ledger.set_budget("user:1", label="Ada", mode="observe", warn_at=[80])
    spend(ledger, 6, "user:1")
    assert [line for line in budget("show user:1") if line.strip("- ")] == [
        "A reserve of up to 994 fits, which is what company has available.",
        "user:1 has nothing available, and would refuse if it did not only observe.",
        "tenant user:1",
        "label Ada",
        "mode observe",
        "timezone UTC",
        "also company",
        "warn at 80%",
        "default 'user:', except for its own mode, warn at",
        "tenant cap spent held available resets at period",
        "user:1 5 6 0 -1 2026-05-16T00:00:00Z day",
        "user:1 50 6 0 44 2026-06-01T00:00:00Z month",
        "company 1000 6 0 994 2026-06-01T00:00:00Z month",
    ]


def test_show_names_the_budget_that_a_refusal_names(budget, ledger, url):
    ledger.set_budget("key", cap=None, also=["user:1"])
    ledger.adjust("key", 6)
    assert budget("show key")[0] == "Reserves are refused, since user:1 has nothing available."
    ledger.set_budget("company", cap=None, mode="blocked")
    shown = budget("show key")
    assert shown[0] == "Reserves are refused, since company is blocked."
    assert shown[-2].startswith("user:1 5 6 0 -1") and shown[-3].startswith("company unlimited 6 0 0 ")
    with pytest.raises(Blocked) as refusal:
        ledger.reserve("key", 1, ttl=60)
    assert holdkeeper_json(url, "budget", "show", "key")["refused_by"] == refusal.value.tenant


def test_list_filters_by_prefix_name_label_and_mode(budget, ledger, url):
    ledger.set_budget("user:1", label="ÉCOLE 100%")
    ledger.set_budget("user:2", mode="blocked")
    ledger.set_budget("users", cap=1)

    def listed(*options):
        return [row["tenant"] for row in holdkeeper_json(url, "budget", "list", *options)]

    assert listed("--prefix", "user:") == ["user:1", "user:2"]
    assert listed("--prefix", "user_") == listed("--prefix", "user: ") == []
    assert listed("--search", " école 100% ") == ["user:1"]
    assert listed("--search", "SER", "--mode", "enforce") == ["user:1", "users"]
    assert budget("list --mode blocked")[2] == "user:2 5 0 0 0 2026-05-16T00:00:00Z day company blocked"
    assert budget("list --search nobody") == ["No budgets match."]


def test_long_lists_have_every_row_once_under_one_heading(budget, ledger, url, tmp_path):
    names = [f"user:{number:04}" for number in range(2001)]
    (tmp_path / "many.toml").write_text("".join(f'[budgets."{name}"]\n' for name in names) + 'label = "last"')
    budget(f"sync {tmp_path}/many.toml --apply")
    assert [row["tenant"] for row in holdkeeper_json(url, "budget", "list")] == ["company", *names]
    heading, _, *rows = budget("list --prefix user:")
    assert [row.split()[0] for row in rows] == names
    assert (heading.split()[-1], rows[-1].split()[-1]) == ("label", "last")
    assert len(budget("list --search LAST")) == 3

    days = "generate_series(date '2026-05-13', '2026-05-15', '1 day')"
    sql(url, f"INSERT INTO holdkeeper.refusal_count SELECT tenant_id, day, 1, 0 FROM holdkeeper.budget, {days} day")
    counted = [(row["tenant"], row["day"]) for row in holdkeeper_json(url, "budget", "refusals", "--prefix", "user:")]
    assert counted == [(name, f"2026-05-{day}") for name in names for day in (13, 14, 15)]


def test_refusals_are_listed_by_budget_and_local_day(budget, ledger):
    assert budget("refusals") == ["No refusal, real or observed, was counted from 2026-05-08 on."]
    ledger.set_budget("user:1", mode="observe", label="Ada", timezone="Asia/Tokyo")
    for moment in ("2026-05-15 12:00", "2026-05-15 13:00", "2026-05-15 20:00"):
        set_clock(ledger, utc(moment))
        ledger.reserve("user:1", 6, ttl=None)
        with pytest.raises(OverBudget):
            ledger.reserve("user:2", 6, ttl=None)
    heading, _, *rows = budget("refusals")
    assert heading == "tenant day refused observed label"
    assert rows == ["user:1 2026-05-15 0 2 Ada", "user:1 2026-05-16 0 1 Ada", "user:2 2026-05-15 3 0 -"]
    assert budget("refusals --prefix user:1 --to 2026-05-15")[2:] == rows[:1]
    assert budget("refusals --from 2026-05-16")[2:] == rows[1:2]


def test_show_names_a_budget_that_was_deleted_while_its_member_had_no_default(budget, ledger):
    ledger.set_budget("team", cap=1)
    ledger.set_budget("user:1", also=["team"])
    ledger.delete_default("user:")
    ledger.delete_budget("team")
    ledger.set_default("user:", cap=1)
    assert budget("show user:1")[0] == "Reserves are refused, since team does not exist."
    with pytest.raises(UnknownTenant, match="team"):
        ledger.reserve("user:1", 1, ttl=60)


def test_hostile_names_and_labels_stay_text(ledger, url):
    ledger.set_default(HOSTILE, cap=0, label=HOSTILE, mode="observe")
    ledger.set_budget(HOSTILE, label=HOSTILE)
    ledger.reserve(HOSTILE, 1, ttl=None)
    commands = (["list"], ["refusals"], ["default", "list"], ["show", HOSTILE], ["set", HOSTILE, "--label", "x"])
    for command in (*commands, ["block", HOSTILE], ["delete", HOSTILE]):
        shown = on_terminal(url, "budget", *command, columns=400)
        assert ESCAPED in shown
        assert shown.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("code", "said", "command"),
    [
        (1, "; create it, or a default that matches its name.", "block compny"),
        (1, "There is no budget", "unblock compny"),
        (1, "There is no budget", "delete compny"),
        (1, "counts against it", "delete company"),
        (2, "as in --cap day=AMOUNT --cap month=AMOUNT", "set user:1 --cap 9"),
        (2, "as in --cap day=AMOUNT --cap month=AMOUNT", "default set user: --period week"),
        (2, "as in --cap day=5", "set company --cap 5 --cap 50"),
        (2, "twice", "set company --cap day=5 --cap day=6"),
        (2, "--period goes with", "set company --cap day=5 --period day"),
        (2, "--cap must be a finite decimal", "set company --cap 1,000"),
        (2, '"company": warn_at must be', "set company --warn-at 0"),
        (2, "only a prepaid budget can warn below an amount", "set company --warn-below 5"),
        (2, "--unset takes one of", "set company --unset prepaid"),
        (2, "needs a cap, which can be unlimited", "set company --unset cap"),
        (2, "add --cap AMOUNT", "default set run: --mode observe"),
        (2, "--delete-after is 'week'", "default set user: --delete-after week"),
        (2, "--metadata must be a JSON object", "adjust company 1 --metadata model=x"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(ledger, url, code, said, command):
    before = ledger.budgets(), ledger.defaults()
    done = holdkeeper(url, "budget", *shlex.split(command), expect=code)
    assert (done.stdout, done.stderr.count("\n")) == ("", 1)
    assert said in done.stderr
    assert (ledger.budgets(), ledger.defaults()) == before
