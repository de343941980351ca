"""A policy that is one SQL query."""

from decimal import Decimal

import pytest
from support import PgBouncer, sql, wait_until

from holdkeeper import InvalidInput, Ledger

RELEASED, KEPT, INVALID = ("released", None), ("kept", None), ("kept", "callback_invalid")
OTHERS = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"


@pytest.fixture(autouse=True)
def jobs(url):
    sql(url, "CREATE TABLE jobs (reference text, decision text, cost numeric)")
    sql(url, "INSERT INTO jobs VALUES ('job:1', 'release', NULL)")


@pytest.fixture
def query(write):
    return lambda text: write("policy.sql", text)


def test_only_one_row_with_a_valid_decision_closes_a_hold(url, reserve, verdicts, query, money, caplog):
    rows = """('keep', 'keep', 1), ('settle', 'settle', 2.5), ('two', 'release', 0), ('two', 'release', 0),
              ('null', NULL, 1), ('word', 'refund', 1), ('no amount', 'settle', NULL), ('negative', 'settle', -1),
              ('nan', 'settle', 'NaN')"""
    sql(url, f"INSERT INTO jobs VALUES {rows}")
    invalid = ["two", "null", "word", "no amount", "negative", "nan"]
    reserve("job:1", "keep", "settle", "no row", *invalid)

    found = verdicts(query("SELECT decision, cost FROM jobs WHERE reference = %(reference)s;\n"))

    valid = {"job:1": RELEASED, "keep": KEPT, "settle": ("settled", None), "no row": KEPT}
    assert found == valid | dict.fromkeys(invalid, INVALID)
    assert money() == (Decimal("2.5"), 80)
    assert "more than one row" in caplog.text
    assert "'refund', not keep, release or settle" in caplog.text


def test_the_three_values_are_bound_and_stay_text(reserve, verdicts, query):
    reference = "x' OR true; -- %s %(tenant)s"
    reserve(reference)
    policy = query(
        """SELECT 'release', NULL FROM cost_ledger_hold
           WHERE id = %(hold_id)s AND tenant_id = %(tenant)s AND idempotency_key = %(reference)s"""
    )
    assert verdicts(policy) == {reference: RELEASED}


def test_a_file_is_plain_sql_however_it_was_saved(reserve, verdicts, query):
    reserve("job:1")
    for text in [
        "SELECT 'release', 0 WHERE %(reference)s LIKE 'job:%'",
        "SELECT 'release', 0 WHERE %(reference)s LIKE 'job:%%'",
        "SELECT 'release', 0 WHERE 7 % 4 = 3 AND 7%4 = 3 AND format('%s', 1) = '1'",
        "-- it's 100%, see %(other)s\nSELECT 'release', 0 /* it's 5% */ WHERE %(tenant)s = 'acme' -- the end",
        "SELECT 'release', 0 WHERE $$it's 5%$$ = $q$it's 5%$q$ || '' AND %(tenant)s = 'acme'",
        "SELECT 'release', 0 WHERE $$it's$$ <> %(tenant)s AND E'it\\'s' <> %(reference)s AND 'é' <> ''",
        "\ufeff-- saved on Windows\r\nSELECT 'release', 0\r\nWHERE 'a\r\nb' = E'a\\nb';\r\n",
    ]:
        assert verdicts(query(text), dry_run=True) == {"job:1": RELEASED}, text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("SELEC 'release', 0", 'syntax error at or near "SELEC"'),
        ("", "syntax error"),
        ("SELECT decision, cost FROM no_jobs", '"no_jobs" does not exist'),
        ("SELECT 'release'", "two columns"),
        ("SELECT 'release', %(cost)s", "cost"),
        ("SELECT 'release', 0 WHERE NOT EXISTS (SELECT FROM jobs WHERE reference = '%(reference)s')", "inside quotes"),
        ("DELETE FROM jobs RETURNING decision, cost", "DELETE"),
        ("WITH gone AS (DELETE FROM jobs RETURNING 1) SELECT 'release', 0", "data-modifying"),
        ("SELECT 'release', 0; COMMIT; DELETE FROM jobs", "multiple commands"),
        ("SELECT decision, cost FROM jobs FOR UPDATE", "read-only"),
    ],
)
def test_a_file_that_is_not_one_reading_query_is_refused(url, reserve, verdicts, query, money, text, cause):
    reserve("job:1")
    with pytest.raises(InvalidInput, match=rf"policy\.sql.*{cause}"):
        verdicts(query(text))
    assert money() == (0, 10)
    assert sql(url, "SELECT count(*) FROM jobs") == [(1,)]


def test_a_file_that_is_not_utf8_is_refused(verdicts, query):
    path = query("")
    path.write_text("SELECT 'release', 0", "utf-16")
    with pytest.raises(InvalidInput, match="UTF-8"):
        verdicts(path)


def test_a_write_inside_a_function_fails_and_keeps_the_hold(url, reserve, verdicts, query, caplog):
    sql(url, "CREATE FUNCTION tidy() RETURNS int LANGUAGE sql AS 'DELETE FROM jobs RETURNING 1'")
    reserve("job:1")
    assert verdicts(query("SELECT 'release', tidy()")) == {"job:1": ("kept", "callback_exit")}
    assert sql(url, "SELECT count(*) FROM jobs") == [(1,)]
    assert "read-only" in caplog.text
    assert "unavailable" not in caplog.text


def test_a_query_that_sleeps_is_ended_on_the_server_too(url, reserve, verdicts, query):
    reserve("job:1")
    found = verdicts(query("SELECT 'release', 0 FROM pg_sleep(600)"), timeout=1)
    assert found == {"job:1": ("kept", "callback_timeout")}
    wait_until(lambda: not sql(url, f"SELECT {OTHERS} AND wait_event = 'PgSleep'"), what="the query to end")


def test_a_connection_lost_between_passes_is_no_failure(url, reserve, verdicts, query):
    reserve("job:1")
    policy = query("SELECT 'keep', 0")
    verdicts(policy)
    sql(url, f"SELECT pg_terminate_backend(pid, 10000) {OTHERS}")
    assert verdicts(policy) == {"job:1": KEPT}


def test_it_works_through_pgbouncer_and_leaves_no_setting_behind(url, reserve, query):
    reserve("job:1", "job:2")
    policy = query("SELECT decision, cost FROM jobs WHERE reference = %(reference)s")
    with PgBouncer(url, pool_size=1) as bouncer, Ledger(bouncer.url) as pooled:
        report = pooled.reconcile_holds(older_than=0, reconciler=policy)
        assert [(each.outcome, each.reason) for each in report.outcomes] == [RELEASED, KEPT]
        settings = "SELECT current_setting('statement_timeout'), current_setting('transaction_read_only')"
        assert sql(bouncer.url, settings) == [("0", "off")]
