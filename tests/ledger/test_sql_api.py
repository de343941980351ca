"""The SQL functions for budgets, credit and corrections: how they read their arguments, and what they return."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal
from uuid import uuid4

import psycopg
import pytest
from psycopg.rows import namedtuple_row

from holdkeeper import Ledger


@pytest.fixture(scope="module")
def connection(module_url):
    with psycopg.connect(module_url, autocommit=True, row_factory=namedtuple_row) as opened:
        yield opened


@pytest.fixture(scope="module")
def ledger(module_url):
    with Ledger(module_url, timeout=60) as opened:
        yield opened


@pytest.fixture
def name():
    return uuid4().hex


@pytest.fixture
def call(connection, name):
    """`NAME` stands for the test's own name. Text and None are bound with no type, as node-postgres does."""

    def call(text, *params):
        query = "SELECT * FROM holdkeeper." + text.replace("NAME", f"'{name}'")
        return connection.execute(query, params or None).fetchone()

    return call


def settings(ledger, name):
    [budget] = ledger.budgets(name, limit=1)
    return budget


def test_set_budget_changes_only_what_it_names(call, ledger, name):
    made = call("set_budget(NAME, cap => 100, period => 'day', label => 'Acme', warn_at => ARRAY[80, 100])")
    assert (made.status, made.message, made.cap, made.spent, made.held, made.available) == ("ok", None, 100, 0, 0, 100)
    assert (made.period, made.mode, made.resets_at - made.period_start) == ("day", "enforce", timedelta(days=1))

    changed = call("set_budget(tenant => NAME, mode => %s, label => %s, period => %s)", "blocked", None, None)
    assert (changed.cap, changed.available, changed.period, changed.mode) == (100, 0, "day", "blocked")
    assert (settings(ledger, name).label, settings(ledger, name).warn_at) == ("Acme", (80, 100))

    several = call("set_budget(NAME, caps => %s, unset => %s, label => '')", '{"day": 5, "month": "0.1"}', "{mode}")
    assert (several.period, several.available, several.by_period["day"]["cap"]) == ("month", Decimal("0.1"), "5")
    assert settings(ledger, name).label is None


@pytest.mark.parametrize("cap", ["2.5", 2.5, Decimal("2.5")])
def test_a_cap_can_be_bound_as_text_or_as_any_number(call, cap):
    assert call("set_budget(NAME, cap => %s)", cap).cap == Decimal("2.5")


@pytest.mark.parametrize("count", range(2, 8))
def test_untyped_arguments_by_position_never_reach_the_old_clients_function(call, count):
    arguments = ["7", "week", "UTC", "observe", "label", None][: count - 1]
    assert call(f"set_budget(NAME{', %s' * len(arguments)})", *arguments).cap == 7


def test_only_the_word_unlimited_removes_a_cap(call):
    assert call("set_budget(NAME, cap => 'unlimited')").available is None
    assert call("""set_budget(NAME, caps => '{"day": 5, "month": "unlimited"}')""").cap == 5
    assert call("set_budget(NAME, cap => %s, mode => 'observe')", None).status == "invalid_input"
    assert call("set_budget(NAME, cap => coalesce(%s, 'unchanged'), mode => 'observe')", None).cap == 5


def test_defaults_and_deleting_say_whether_anything_changed(call, ledger, name):
    set_default = "set_default(NAME, cap => 2, period => 'lifetime', delete_after => '7d')"
    assert [call(set_default), call(set_default)] == [("ok", None, True), ("ok", None, False)]
    assert ledger.defaults()[name] == {"caps": {"lifetime": "2"}, "delete_after": 7 * 86400}
    assert call("set_budget(NAME, cap => 3)").period == "lifetime"
    for delete in ("delete_budget(tenant => NAME)", "delete_default(prefix => NAME)"):
        assert [call(delete), call(delete)] == [("ok", None, True), ("ok", None, False)]
    assert call("balance(NAME)").status == "unknown_tenant"


def test_money_moves_once_and_python_sees_the_same_calls(call, connection, ledger, name):
    call("set_budget(NAME, prepaid => true, warn_below => 5)")
    hold = "(SELECT hold_id FROM holdkeeper.find(NAME, 'job'))"
    for text, available in [
        ("grant(NAME, 100, 'pay', expires => '14 days', priority => 1, category => 'pack')", 100),
        ("grant(tenant => NAME, amount => 50, reference => 'trial')", 150),
        ("adjust(NAME, 7, 'fee', note => 'why', metadata => '{\"a\": 1}')", 143),
        ("end_grant(NAME, reference => 'trial')", 93),
        ("reserve(NAME, 20, '60 s', 'job')", 73),
        (f"settle({hold}, 10)", 83),
        (f"refund(id => {hold}, amount => 4, reference => 'part', note => 'why')", 87),
        (f"refund({hold}, reference => 'rest')", 93),
        ("set_allowance(NAME, 10, every => 'week', rollover => 5, category => 'plan')", 103),
        ("stop_allowance(NAME)", 103),
    ]:
        first, again = call(text), call(text)
        assert (first.status, again.status, ledger.balance(name).available) == ("ok", "replayed", available), text
        assert {getattr(result, "available", available) for result in (first, again)} == {available}
    assert ledger.allowance(name) is None
    assert ledger.grant(name, 100, reference="pay", expires=timedelta(days=14), priority=1, category="pack").replayed
    assert call("grant(NAME, 99, 'pay')").status == "conflict"

    commit_adjust = "CALL holdkeeper.commit_adjust(%s, 3, 'batch')"
    results = [connection.execute(commit_adjust, [name]).fetchone().result for _ in range(2)]
    assert [(each["status"], each["balance"]["available"]) for each in results] == [("ok", "100"), ("replayed", "100")]


def test_get_and_find_read_one_hold(call, ledger, tenant):
    hold = ledger.reserve(tenant, 2, ttl=60, reference="job", metadata={"a": 1})
    for found in (call("get(%s)", hold.id), call("find(%s, 'job')", tenant)):
        assert (found.status, found.hold_id, found.amount, found.metadata) == ("ok", hold.id, 2, {"a": 1})
    assert {call(text).status for text in ("get(NULL)", "find(NAME, 'job')", "find(NULL, NULL)")} == {"unknown_hold"}


IN_2100 = datetime(2100, 1, 1, tzinfo=UTC)


@pytest.mark.parametrize(
    "expires", ["2 days", "P2D", "172800", 172800, timedelta(days=2), IN_2100, "2100-01-01T09:00:00.000+09:00"]
)
def test_expires_is_a_duration_or_a_time_typed_or_not(call, ledger, name, expires):
    call("set_budget(NAME, prepaid => true)")
    assert call("grant(NAME, 1, 'r', expires => %s)", expires).status == "ok"
    [grant] = ledger.grants(name)
    assert grant.expires_at == (IN_2100 if "2100" in str(expires) else grant.granted_at + timedelta(days=2))


REFUSED = {
    "set_budget(NULL, cap => 1)": "tenant is required",
    "set_budget('', cap => 1)": "tenant must be 1 to 255",
    "set_budget(NAME)": "needs at least one setting",
    "set_budget(NAME, mode => NULL)": "needs at least one setting",
    "set_budget(NAME, cap => NULL, label => 'x')": "cap must not be null",
    "set_budget(NAME, cap => 'NaN')": "cap must be a finite number",
    "set_budget(NAME, cap => 'Infinity'::float8)": "cap must be a finite number",
    "set_budget(NAME, cap => 'unlimted')": "cap must be a finite number",
    "set_budget(NAME, cap => true)": "cap must be a finite number",
    "set_budget(NAME, cap => -1)": "cap must not be negative",
    "set_budget(NAME, period => 'daily')": "period must be",
    "set_budget(NAME, mode => 'block')": "mode must be",
    "set_budget(NAME, timezone => 'CEST')": "timezone must be",
    "set_budget(NAME, caps => '{\"dya\": 1}')": "caps: period must be",
    "set_budget(NAME, caps => '{\"day\": null}')": "cap must not be null",
    "set_budget(NAME, caps => '{\"day\": [1]}')": "cap must be a finite number",
    "set_budget(NAME, caps => '[1]')": "caps must give an amount",
    "set_budget(NAME, caps => '{}')": "caps must give an amount",
    "set_budget(NAME, also => '{a, NULL}')": "also must be a list",
    "set_budget(NAME, also => '{{a}}')": "also must be a list",
    "set_budget(NAME, warn_at => '{80, NULL}')": "warn_at must be",
    "set_budget(NAME, warn_at => '{NaN}')": "warn_at must be",
    "set_budget(NAME, warn_below => 'NaN')": "warn_below must be a finite number",
    "set_budget(NAME, unset => '{cpas}')": "unset can name",
    "set_budget(NAME, unset => '{NULL}')": "unset can name",
    "set_budget(NAME, prepaid => false)": "prepaid cannot be changed",
    "set_default(NULL, cap => 1)": "prefix is required",
    "set_default(NAME, cap => NULL)": "cap must not be null",
    "set_default(NAME, cap => 1, delete_after => '1 month')": "delete_after must not be given in months",
    "set_default(NAME, cap => 1, delete_after => '-1 day')": "delete_after must be from",
    "delete_budget(NULL)": "tenant is required",
    "delete_default(NULL)": "prefix is required",
    "grant(NULL, 1, 'r')": "tenant must be",
    "grant(NAME, NULL, 'r')": "amount is required",
    "grant(NAME, 'NaN', 'r')": "amount must be a finite number",
    "grant(NAME, 1, NULL)": "reference must be",
    "grant(NAME, 1, 'r', expires => '1 month')": "expires must not be given in months",
    "grant(NAME, 1, 'r', expires => interval '1 year 2 days')": "expires must not be given in months",
    "grant(NAME, 1, 'r', expires => '2100-01-01')": "with a time zone",
    "grant(NAME, 1, 'r', expires => '2100-01-01 12:00')": "with a time zone",
    "grant(NAME, 1, 'r', expires => timestamp '2100-01-01')": "with a time zone",
    "grant(NAME, 1, 'r', expires => date '2100-01-01')": "with a time zone",
    "grant(NAME, 1, 'r', expires => timestamptz 'infinity')": "with a time zone",
    "grant(NAME, 1, 'r', expires => 'soon')": "must be a duration, or a time",
    "grant(NAME, 1, 'r', expires => '')": "must be a duration, or a time",
    "grant(NAME, 1, 'r', expires => '1798761600')": "not a Unix timestamp",
    "grant(NAME, 1, 'r', expires => 1798761600000)": "not a Unix timestamp",
    "grant(NAME, 1, 'r', expires => '-1 day')": "more than 0 seconds",
    "grant(NAME, 1, 'r', expires => '2001-01-01T00:00Z')": "must be in the future",
    "grant(NAME, 1, 'r', expires => '9999-01-01T00:00Z')": "between the years",
    "grant(NAME, 1, 'r', priority => 1.5)": "priority must be a whole number",
    "grant(NAME, 1, 'r', priority => 'NaN')": "priority must be a whole number",
    "grant(NAME, 1, 'r', category => '')": "category must be",
    "end_grant(NAME, NULL)": "reference must be",
    "end_grant(NAME, 'misspelt')": "has no grant of credit",
    "set_allowance(NAME, NULL)": "call stop_allowance",
    "set_allowance(NAME, 'NaN')": "amount must be a finite number",
    "set_allowance(NAME, 1, every => 'monthly')": "every must be",
    "set_allowance(NAME, 1, rollover => -1)": "rollover must not be negative",
    "set_allowance(NAME, 1, start => '2100-01-01 00:00')": "start must be a time with a time zone",
    "set_allowance(NAME, 1, start => 1798761600)": "start must be a time with a time zone",
    "stop_allowance(NULL)": "tenant is required",
    "adjust(NAME, NULL, 'r')": "amount is required",
    "adjust(NAME, 1, NULL)": "reference must be",
    "adjust(NAME, 1, 'r', also => '{NULL}')": "a tenant in also",
    "adjust(NAME, 1, 'r', metadata => '[]')": "metadata must be a JSON object",
    "refund(NULL, 1, 'r')": "hold_id is required",
    "refund(gen_random_uuid(), NULL, 'r')": "amount must not be NULL",
    "refund(gen_random_uuid(), 'half', 'r')": "amount must be a finite number",
    "refund(gen_random_uuid(), -1, 'r')": "amount must not be negative",
    "refund(gen_random_uuid(), 1)": "reference must be",
}


def test_what_is_not_understood_is_refused_by_name_and_leaves_the_transaction_usable(call, connection):
    call("set_budget(NAME, prepaid => true)")
    records = "SELECT count(*) FROM holdkeeper.audit_pending"
    before = connection.execute(records).fetchone()
    with connection.transaction():
        results = {text: call(text) for text in REFUSED}
    wrong = {
        text: (result.status, result.message)
        for text, result in results.items()
        if result.status != "invalid_input" or REFUSED[text] not in result.message
    }
    assert wrong == {}
    assert connection.execute(records).fetchone() == before


def test_a_hosts_function_that_returns_a_result_outlives_a_refresh(connection, ledger, name):
    connection.execute(
        """CREATE FUNCTION sign_up(name text) RETURNS holdkeeper.balance_result
           RETURN holdkeeper.set_budget(name, cap => 5);
           UPDATE holdkeeper.installation SET functions_sha256 = ''"""
    )
    ledger.migrate()
    assert connection.execute("SELECT cap FROM sign_up(%s)", [name]).fetchone() == (5,)


def test_calls_roll_back_with_the_transaction(call, connection):
    with connection.transaction(force_rollback=True):
        call("set_budget(NAME, prepaid => true)")
        assert call("grant(NAME, 5, 'pay')").available == 5
    assert call("balance(NAME)").status == "unknown_tenant"
