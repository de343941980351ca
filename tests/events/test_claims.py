"""The rules of delivery, and what `status` and `events` say of it. The tests play the daemon's part."""

import pytest
from support import holdkeeper, holdkeeper_json, sql
from support.receiver import add_events
from support.sweeping import open_transaction

from holdkeeper.events import store
from holdkeeper.events.store import Outcome
from holdkeeper.reports.status import status


@pytest.fixture
def claim(database):
    """The webhook is in use from the first call on."""
    return lambda most=10, with_retries=True, seconds=600: store.claim(
        database, most, with_retries=with_retries, seconds=seconds
    )


@pytest.fixture
def fail(database, claim):
    """Fails the events that are due."""

    def run():
        claims = claim()
        store.finish(database, [Outcome(each, "No luck.") for each in claims if not each.is_given_up])
        return claims

    return run


def ids(claims):
    return [str(claim.event.id) for claim in claims]


def deliveries(url):
    return [delivery for (delivery,) in sql(url, "SELECT delivery FROM holdkeeper.events ORDER BY seq")]


def test_the_pause_doubles_to_an_hour_and_the_event_is_given_up_after_three_days(url, advance, fail):
    add_events(url)
    started, pauses = advance(), []
    while not (claims := fail())[0].is_given_up:
        [(pause,)] = sql(url, "SELECT next_attempt_at - last_attempt_at FROM holdkeeper.events")
        assert fail() == []
        pauses.append(pause.total_seconds())
        now = advance(seconds=pauses[-1], hours=12 if len(pauses) > 13 else 0)
    assert all(0.75 <= pause / min(2**number, 3600) <= 1 for number, pause in enumerate(pauses, 1))
    assert 72 < (now - started).total_seconds() / 3600 <= 72 + 13
    assert (claims[0].attempt, deliveries(url), fail()) == (len(pauses), ["failed"], [])


def test_a_wait_that_the_receiver_asks_for_only_lengthens_the_pause_and_to_an_hour_at_most(
    url, database, advance, claim
):
    add_events(url, count=3)
    store.finish(database, list(map(Outcome, claim(), ["No luck."] * 3, [1, 90, float("inf")])))
    rows = sql(url, "SELECT next_attempt_at - last_attempt_at FROM holdkeeper.events ORDER BY seq")
    assert [round(pause.total_seconds()) for (pause,) in rows] == [2, 90, 3600]


def test_new_events_come_before_retries_which_can_be_left_out(url, advance, claim, fail):
    failing = add_events(url, count=2)
    fail()
    advance(minutes=1)
    first, second = add_events(url, count=2)
    assert ids(claim(1)) == [first]
    assert ids(claim(with_retries=False)) == [second]
    assert ids(claim()) == failing


def test_a_claim_outlasts_a_moved_clock_and_a_locked_event_is_skipped(url, advance, claim):
    locked, free = add_events(url, count=2)
    with open_transaction(url, f"SELECT FROM holdkeeper.event WHERE id = '{locked}' FOR UPDATE"):
        assert ids(claim()) == [free]
    advance(hours=1)
    assert ids(claim()) == [locked]


def test_a_late_failure_leaves_a_newer_claim_alone_and_a_late_success_counts(url, database, advance, claim):
    add_events(url)
    [late], [newer] = claim(seconds=0), claim()
    store.finish(database, [Outcome(late, "No luck.")])
    advance(hours=1)
    assert claim() == []
    store.finish(database, [Outcome(late, None)])
    store.finish(database, [Outcome(newer, "No luck.")])
    assert sql(url, "SELECT delivery, attempts, last_error FROM holdkeeper.events") == [("delivered", 2, None)]


def test_a_first_url_gets_only_the_last_hours_events(url, advance, claim):
    add_events(url, count=10_001, age="61 minutes")
    recent = add_events(url, age="59 minutes")
    assert set(deliveries(url)) == {"unsent"}
    assert [ids(claim()) for _ in range(3)] == [[], [], recent]
    assert deliveries(url) == ["unsent"] * 10_001 + ["pending"]


@pytest.mark.parametrize(("hours", "is_sent"), [(71, True), (73, False)])
def test_events_wait_three_days_for_a_daemon_that_had_the_url(url, advance, claim, hours, is_sent):
    claim()
    waiting = add_events(url)
    advance(hours=hours)
    assert ids(claim() + claim()) == (waiting if is_sent else [])
    assert deliveries(url) == ["pending" if is_sent else "unsent"]


def test_a_claim_reads_few_rows_however_many_are_done_or_waiting(url, claim):
    claim()
    add_events(url, count=20_000)
    sql(url, "UPDATE holdkeeper.event SET delivery = 'delivered' WHERE seq <= 10000")
    read = """SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class WHERE relname LIKE 'event%'"""
    sql(url, "VACUUM holdkeeper.event")
    with open_transaction(url, "SELECT holdkeeper.claim_events(8, true, 60)") as connection:
        connection.execute("SELECT holdkeeper.finish_attempts('{10001}', '{1}', '{NULL}')")
        assert 8 <= connection.execute(read).fetchone()[0] < 100


@pytest.fixture
def verdict(url, database):
    """The problems and the warnings, beside a daemon that is ticking."""

    def read():
        sql(url, "DELETE FROM holdkeeper.daemon")
        sql(url, "SELECT holdkeeper.touch_daemon(gen_random_uuid(), 'node', 7, 30, 't', 0, NULL)")
        found = status(database)
        return " ".join(found.problems), " ".join(found.warnings)

    return read


def test_status_is_silent_for_someone_who_has_no_webhook(url, advance, verdict):
    add_events(url, age="2 days")
    assert verdict() == ("", "")


def test_status_warns_of_a_failure_and_is_unhealthy_from_the_third(url, database, advance, claim, fail, verdict):
    add_events(url)
    for _ in range(2):
        fail()
        problems, warnings = verdict()
        assert not problems
        assert "The webhook is failing" in warnings
        advance(seconds=5)
    fail()
    assert "(1 in all, the oldest for 10s). No luck." in verdict()[0]
    store.retry_now(database)
    store.finish(database, [Outcome(each, None) for each in claim()])
    assert verdict() == ("", "")


def test_an_event_that_fails_while_later_ones_are_delivered_is_only_a_warning(
    url, database, advance, claim, fail, verdict
):
    add_events(url, count=2, age="10 minutes")
    store.finish(database, list(map(Outcome, claim(), ["No luck.", None])))
    for _ in range(3):
        advance(hours=1)
        fail()
    problems, warnings = verdict()
    assert (problems, store.delivery(database).oldest_pending_seconds) == ("", 0)
    assert "Some events have failed (1 in all), though the webhook has delivered later ones" in warnings

    add_events(url, age="2 minutes")
    fail()
    assert "The webhook is failing, so events are waiting (1 in all, the oldest for 2m" in verdict()[0]


def test_status_only_warns_once_the_url_is_taken_away_and_then_forgets(url, advance, fail, verdict):
    add_events(url, age="5 minutes")
    fail()
    assert "The webhook is failing" in verdict()[0]
    advance(seconds=11)
    problems, warnings = verdict()
    assert not problems
    assert "give one HOLDKEEPER_WEBHOOK_URL" in warnings
    advance(days=3)
    assert verdict() == ("", "")


def test_status_warns_of_a_backlog_and_for_a_day_of_what_was_given_up(url, advance, claim, fail, verdict):
    add_events(url, age="2 minutes")
    claim(0)
    assert "The webhook is behind" in verdict()[1]
    for _ in range(3):
        advance(days=1)
        fail()
    assert "given up after 3 days without delivery (1 in the last day)" in verdict()[1]
    advance(days=1)
    assert verdict() == ("", "")


def test_the_command_lists_and_filters_events(url, database, advance, claim):
    [taken], [refused] = add_events(url, "a\x1b[2J", label="<A & B>"), add_events(url, "b")
    store.finish(database, list(map(Outcome, claim(), [None, "No luck."])))

    def listed(*filters):
        return [event["id"] for event in holdkeeper_json(url, "events", *filters)]

    newest, oldest = holdkeeper_json(url, "events")
    assert (newest["id"], newest["delivery"], newest["last_error"]) == (refused, "pending", "No luck.")
    assert (oldest["delivery"], oldest["attempts"], oldest["next_attempt_at"]) == ("delivered", 1, None)
    assert listed("--tenant", "b ", "--type", "budget.warning") == [refused]
    assert listed("--delivery", "delivered") == [taken]
    assert holdkeeper(url, "events", "--type", "credit.low").stdout == "No events match.\n"
    assert "raise --limit" in holdkeeper(url, "events", "--limit", 1).stderr
    table = holdkeeper(None, "--database-url", url, "events").stdout
    assert r"Budget a\x1b[2J (<A & B>) has reached 80%" in table
    assert "spent. No luck." in table


def test_a_gateways_database_has_no_events(gateway_url):
    assert "Traceback" not in holdkeeper(gateway_url, "events", expect=1).stderr
