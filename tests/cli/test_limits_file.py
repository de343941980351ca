"""`budget sync` and `budget export`."""

import subprocess
import tomllib

import psycopg
import pytest
from support import environment, holdkeeper, holdkeeper_json, sql, wait_until
from support.commands import BIN
from support.output import ESCAPED, HOSTILE

from holdkeeper import InvalidInput, Ledger, UnknownTenant
from holdkeeper.limits_file.reading import read_limits

# Each table comes before those that it needs.
LIMITS = """\
[defaults."user:"]
caps = { day = 5, month = "50.00" }
also = ["team"]
delete_after = "7d"

[budgets."team"]
label = "Équipe"
cap = 123456789012.123456789012
also = ["company"]
warn_at = [100, 80]

[budgets.company]
cap = "unlimited"
"""


@pytest.fixture
def ledger(url):
    with Ledger(url, timeout=60) as opened:
        yield opened


@pytest.fixture
def file(tmp_path):
    return tmp_path / "limits.toml"


@pytest.fixture
def sync(url, file):
    def run(text, *options, url=url, expect=0):
        file.write_text(text)
        done = holdkeeper(url, "budget", "sync", file, *options, expect=expect)
        return done.stderr if expect else done.stdout

    return run


@pytest.fixture
def other_url(postgres, fresh_template):
    other = postgres.create_database(fresh_template)
    yield other
    postgres.drop_database(other)


def tenants(ledger):
    return [budget.tenant for budget in ledger.budgets()]


def test_a_sync_shows_each_field_and_changes_nothing_until_it_is_applied(sync, ledger, url, file):
    created = """\
create default 'user:'
    caps: 5 a day, 50 a month
    also: team
    delete_after: 7d
create budget 'company'
    caps: unlimited a month
create budget 'team'
    label: 'Équipe'
    caps: 123456789012.123456789012 a month
    also: company
    warn_at: 80%, 100%
"""
    assert sync(LIMITS) == created + "3 to create, 0 to change, 0 to delete. Add --apply to do that.\n"
    assert (ledger.budgets(), ledger.defaults()) == ([], {})
    assert sync(LIMITS, "--apply") == created + "Applied: 3 created, 0 changed, 0 deleted.\n"
    assert sync(LIMITS, "--apply") == "No differences.\n"

    changed = sync(LIMITS.replace('"unlimited"', '9\ntimezone = "Asia/Tokyo"')).splitlines()
    assert changed[:3] == ["change budget 'company'", "    cap: unlimited -> 9", "    timezone: not set -> Asia/Tokyo"]
    file.write_text('[budgets.company]\ncap = 0.1\n[budgets.team]\nunset = ["warn_at"]')
    answer = holdkeeper_json(url, "budget", "sync", file, "--apply")
    assert (answer["applied"], answer["kept"], "warn_at" in answer["changes"][1]["after"]) == (True, [], False)
    before, after = {"caps": {"month": None}}, {"caps": {"month": "0.1"}}
    assert answer["changes"][0] == {
        "action": "change",
        "kind": "budget",
        "name": "company",
        "before": before,
        "after": after,
    }


def test_unlimited_is_read_in_any_case_as_on_the_command_line(file):
    file.write_text('[budgets.a]\ncap = "Unlimited"')
    assert read_limits(file).budgets == {"a": {"cap": None}}


def test_a_file_saved_on_windows_reads_the_same(file):
    text = LIMITS + 'label = """\nTwo\nlines"""\n'
    file.write_text(text)
    clean = read_limits(file)
    file.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert read_limits(file) == clean
    file.write_text(text, encoding="utf-16")
    with pytest.raises(InvalidInput, match="is not UTF-8"):
        read_limits(file)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[budgets.a]\ncap = 1,000\n", "line 2, 'cap = 1,000', is not TOML"),
        ('[budgets.a]\nalso = [\n"b",\n', "line 3"),
        ("[budgets.a]\n[budgets.a]", "line 2, '[budgets.a]', is not TOML: Cannot declare ('budgets', 'a') twice."),
        ("[budgets.user:17]", "a name goes in quotes"),
        ("[budgets.acme.com]\ncap = 1", 'needs quotes: [budgets."acme.com"]'),
        ("[budgets.api.acme.com]\ncap = 1", 'needs quotes: [budgets."api.acme.com"]'),
        ("[budget.a]\ncap = 1", "'budget' is an unknown table; did you mean 'budgets'?"),
        ("[[budgets]]\ncap = 1", 'written [budgets."NAME"]'),
        ("[defaults]\ncap = 1", 'settings go under [defaults."NAME"]'),
        ("[budgets.a]\nwarn-at = [80]", """in [budgets."a"], 'warn-at' is an unknown key; did you mean 'warn_at'?"""),
        ("[budgets.a]\ncapz = { day = 1 }", "'capz' is an unknown key; did you mean"),
        ("[budgets.a]\ncaps = { daily = 1 }", "did you mean 'day'?"),
        ('[budgets.a]\nmode = "block"', "did you mean 'blocked'?"),
        ("[budgets.a]\ncaps = 5", "caps must be a table"),
        ("[budgets.a]\ncaps = {}", "caps is empty"),
        ("[budgets.a]\ncap = true", "cap must be a number, not true"),
        ("[budgets.a]\ncap = inf", 'cap must be a number or "unlimited"'),
        ('[budgets.a]\ncap = "none"', 'cap must be a number or "unlimited"'),
        ("[budgets.a]\ncap = -1", "cap must not be negative"),
        ("[budgets.a]\ncap = 1e9999999999999999999999", "far too long"),
        ('[budgets.a]\nalso = "b"', "also must be a list"),
        ('[budgets.a]\nprepaid = "yes"', "prepaid must be true or false"),
        ("[budgets.a]\nlabel = 2026-05-15", "label must be text in quotes"),
        ('[budgets."a\\u0000"]', "NUL"),
        ("[budgets.a]\ncap = 1\ncaps = { day = 1 }", "exclude each other"),
        ('[budgets.a]\ndelete_after = "7d"', "only for defaults"),
        ('[defaults.a]\ndelete_after = "a week"', "not a duration"),
        ('[defaults.a]\ndelete_after = "7"', 'delete_after needs a unit, as in "7d"'),
        ("[defaults.a]\ndelete_after = 7", 'delete_after must be a duration such as "7d"'),
    ],
)
def test_a_mistake_in_the_file_is_named(file, text, said):
    file.write_text(text)
    with pytest.raises(InvalidInput) as error:
        read_limits(file)
    assert str(error.value).startswith(f"{file}: ")
    assert said in str(error.value)


@pytest.mark.parametrize(
    ("last_lines", "code", "said"),
    [
        ('also = ["team"]', 2, "cycle"),
        ('also = ["holding"]', 1, '"holding"'),
        ('timezone = "Mars"', 2, 'Budget "company": timezone'),
        ("[budgets.other]", 2, 'Budget "other": it needs a cap, which can be unlimited'),
        ("cop = 1", 2, "did you mean 'cap'?"),
    ],
)
def test_a_file_with_a_mistake_applies_nothing(sync, ledger, last_lines, code, said):
    assert said in sync(LIMITS + last_lines, expect=code)
    assert said in sync(LIMITS + last_lines, "--apply", expect=code)
    assert (ledger.budgets(), ledger.defaults()) == ([], {})


def test_prune_deletes_only_what_a_sync_made_and_unblocks_nobody(sync, ledger):
    sync(LIMITS + '[budgets.old]\ncap = 1\n[budgets."user:9"]\nlabel = "x"', "--apply")
    ledger.set_budget("by-hand", cap=1)
    ledger.set_budget("user:9", mode="blocked")
    assert sync(LIMITS, "--apply") == "No differences.\n"
    assert sync(LIMITS, "--prune", "--apply").splitlines() == [
        "delete budget 'old'",
        "    caps: was 1 a month",
        "keep budget 'user:9', which the file lacks, since it is blocked",
        "Applied: 0 created, 0 changed, 1 deleted.",
    ]
    assert tenants(ledger) == ["by-hand", "company", "team", "user:9"]


def test_an_empty_or_truncated_file_prunes_nothing_unless_the_count_is_allowed(sync, ledger):
    tables = [f"[budgets.key-{number}]\ncap = 1\n" for number in range(12)]
    sync("".join(tables), "--apply")
    assert "may be cut short, and --prune would delete 11" in sync(tables[0], "--prune")
    assert "add --max-deletes 11" in sync(tables[0], "--prune", "--apply", expect=1)
    assert len(tenants(ledger)) == 12
    sync(tables[0], "--prune", "--apply", "--max-deletes", 11)
    assert "is empty" in sync("# Our limits\n", "--prune", "--apply", expect=1)
    assert "is empty" in sync("", "--apply")
    assert tenants(ledger) == ["key-0"]


def test_only_the_key_mode_lifts_a_block_and_the_difference_says_so(sync, ledger):
    ledger.set_budget("acme", cap=1, mode="blocked")
    assert sync('[budgets.acme]\nmode_unless_blocked = "observe"', "--apply") == "No differences.\n"
    assert "mode: blocked -> enforce (this lifts a block)" in sync('[budgets.acme]\nmode = "enforce"', "--apply")
    sync('[budgets.acme]\nmode_unless_blocked = "observe"', "--apply")
    assert ledger.balance("acme").mode == "observe"


def test_a_block_that_a_budget_has_from_its_default_stays_too(sync, ledger):
    ledger.set_default("user:", cap=1, mode="blocked")
    sync('[budgets."user:1"]\nmode_unless_blocked = "observe"', "--apply")
    assert ledger.balance("user:1").mode == "blocked"


def test_a_sync_waits_for_a_budget_that_a_transaction_has_locked(ledger, url, file):
    ledger.set_budget("acme", cap=1)
    file.write_text("[budgets.acme]\ncap = 2")
    command = [BIN / "holdkeeper", "budget", "sync", file, "--apply"]
    with psycopg.connect(url) as connection:
        ledger.using(connection).reserve("acme", 1, ttl=None)
        process = subprocess.Popen(command, env=environment(url), stdout=subprocess.PIPE, text=True)
        waiting = """SELECT query_start FROM pg_stat_activity
                     WHERE wait_event_type = 'Lock' AND datname = current_database()"""
        attempts = set()
        wait_until(lambda: attempts.update(sql(url, waiting)) or len(attempts) > 1)
    assert "1 changed" in process.communicate()[0]
    assert ledger.balance("acme").available == 1


def awkward_limits(ledger):
    """Budgets of every kind that an export must take care over."""
    ledger.set_budget("company", cap="0.000000000001", period="week", mode="enforce", warn_at=["99.5"])
    ledger.set_budget(HOSTILE + '."\\\t\U000e0001', cap=None, label=HOSTILE)
    ledger.set_budget("user:older", cap=7)
    ledger.set_budget("user:older-wallet", prepaid=True)
    ledger.set_budget("acct:older", cap=7)
    common = {"timezone": "Asia/Tokyo", "also": ["company"], "mode": "observe", "warn_at": [80]}
    ledger.set_default("user:", caps={"day": 5, "month": 50}, label="People", delete_after=90, **common)
    ledger.set_default("acct:", prepaid=True, warn_below=10)
    ledger.set_default("gone:", cap=1)
    ledger.set_default("spent:", prepaid=True)
    for tenant in ("user:bare", "user:vip:older", "acct:bare", "spent:1"):
        ledger.grant(tenant, 0)
    ledger.set_default("user:vip:", cap=500)
    ledger.set_budget("user:pilot", mode="enforce")
    ledger.set_budget("user:blocked", mode="blocked")
    ledger.set_budget("acct:capped", cap=3)
    ledger.set_budget("acct:quiet", warn_below=None)
    ledger.set_budget("key", cap=1, also=["user:bare"], mode="observe")
    ledger.set_budget("gone:blocked", mode="blocked")
    ledger.set_budget("gone:capped", cap=2)
    ledger.delete_default("gone:")
    ledger.delete_default("spent:")


def test_an_export_changes_nothing_here_and_gives_an_empty_database_the_same_limits(sync, ledger, url, other_url):
    awkward_limits(ledger)
    sync('[budgets."user:synced"]', "--apply")
    exported = holdkeeper(url, "budget", "export").stdout
    assert exported.replace("\n", "").isprintable()
    assert "user:bare" not in tomllib.loads(exported)["budgets"]
    assert sync(exported, "--prune") == "No differences.\n"

    created = sync(exported, "--apply", url=other_url)
    assert ESCAPED in created and created.replace("\n", "").isprintable()
    assert sync(exported, "--prune", url=other_url) == "No differences.\n"
    with Ledger(other_url) as other:
        for tenant in ("user:bare", "acct:bare"):
            other.adjust(tenant, 0)
        assert other.defaults() == ledger.defaults()
    limits = "SELECT tenant, label, settings FROM holdkeeper.budgets WHERE tenant <> 'gone:blocked' ORDER BY 1"
    assert sql(other_url, limits) == sql(url, limits)


def test_an_export_keeps_the_block_of_a_follower_whose_default_is_gone(sync, ledger, url, other_url):
    names = ["alone:1", "matched:1"]
    sync("".join(f'[defaults."{name}"]\ncap = 5\n[budgets."{name}"]\nmode = "blocked"\n' for name in names), "--apply")
    for name in names:
        ledger.delete_default(name)
        with pytest.raises(UnknownTenant):
            ledger.reserve(name, 1, ttl=60)
    ledger.set_default("matched:", cap=7)
    exported = holdkeeper(url, "budget", "export").stdout
    assert sync(exported, "--prune") == "No differences.\n"
    sync(exported, "--apply", url=other_url)
    with Ledger(other_url) as other:
        other.set_default("alone:", cap=5)
        assert [(each.balance.mode, each.balance.cap) for each in other.budgets()] == [("blocked", 0), ("blocked", 7)]


def test_syncing_an_export_undoes_no_later_block(sync, ledger, url):
    awkward_limits(ledger)
    exported = holdkeeper(url, "budget", "export").stdout
    for tenant in tenants(ledger):
        ledger.set_budget(tenant, mode="blocked")
    ledger.set_default("user:", mode="blocked")
    sync(exported, "--prune", "--apply")
    assert {budget.balance.mode for budget in ledger.budgets()} == {"blocked"}
    assert ledger.balance("user:new").mode == "blocked"


def test_a_field_in_the_file_is_kept_when_the_same_sync_changes_the_default(sync, ledger):
    ledger.set_default("user:", cap=5)
    ledger.adjust("user:vip:1", 0)
    ledger.set_default("user:vip:", cap=500)
    tables = {'defaults."user:"': 6, 'defaults."user:vip:"': 500, 'budgets."user:vip:1"': 5}
    sync("".join(f'[{name}]\ncap = {cap}\nperiod = "month"\n' for name, cap in tables.items()), "--apply")
    assert ledger.balance("user:vip:1").cap == 5
