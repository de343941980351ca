"""Which holds are listed and asked about: filters and pages."""

import threading
from contextlib import closing
from datetime import UTC, datetime, timedelta, timezone

import pytest
from support.holds import seed

from holdkeeper import InvalidInput, Keep, Release
from holdkeeper.db.connection import Database
from holdkeeper.policy.reconcile import reconcile_all
from holdkeeper.policy.reconcilers import prepare
from holdkeeper.policy.runner import Runner
from holdkeeper.policy.selection import Selection
from holdkeeper.testing import set_clock

START = datetime(2026, 5, 15, tzinfo=UTC)


def test_filters_choose_the_same_open_holds_for_both_calls(url, ledger, connect):
    ledger.set_budget("key", cap=None, also=["acme"])
    for hour, (tenant, reference) in enumerate([("acme", "job:1"), ("key", "job_2"), ("acme", "chat"), ("key", "%")]):
        set_clock(ledger, START + timedelta(hours=hour))
        ledger.reserve(tenant, 1, ttl=None, reference=reference)
        ledger.release(ledger.reserve(tenant, 1, ttl=None).id)
    client = connect(url)

    def chosen(older_than=0, **filters):
        listed = client.pending_holds(older_than=older_than, **filters)
        assert [each.hold for each in client.reconcile_holds(older_than=older_than, **filters).outcomes] == listed
        return [hold.reference for hold in listed]

    assert chosen() == chosen(tenant="acme") == chosen(reference_prefix="") == ["job:1", "job_2", "chat", "%"]
    assert chosen(5400) == chosen(timedelta(minutes=90)) == ["job:1", "job_2"]
    assert chosen(datetime(2026, 5, 15, 9, 30, tzinfo=timezone(timedelta(hours=9)))) == ["job:1"]
    assert chosen(tenant="key") == ["job_2", "%"]
    assert chosen(reference_prefix="job_") == chosen(tenant="key", reference_prefix="job") == ["job_2"]
    assert chosen(reference_prefix="%") == ["%"]
    assert chosen(tenant="nobody") == chosen(timedelta.max) == []


def test_pages_miss_and_repeat_nothing_among_holds_of_one_instant(url, ledger, reserve, connect):
    set_clock(ledger, START)
    ids = sorted(hold.id for hold in reserve(*"abcdef"))
    client = connect(url)

    first = client.pending_holds(older_than=0, limit=4)
    ledger.release(first[-1].id)
    assert [hold.id for hold in first + client.pending_holds(older_than=0, after=first[-1])] == ids

    report = client.reconcile_holds(older_than=0, limit=3)
    last = client.reconcile_holds(older_than=0, limit=2, after=report.cursor)
    assert [each.hold.id for each in last.outcomes] == ids[4:]
    assert [hold.id for hold in client.pending_holds(older_than=0, after=report.cursor)] == ids[4:]
    assert last.cursor is None


def test_250_kept_holds_do_not_hide_the_next_10(url, ledger):
    seed(url, 260, prefix="", tenant="acme", amount="0.01", lapsed=None, age=3600)
    reports, cursor = [], None
    while cursor or not reports:
        reports.append(
            ledger.reconcile_holds(
                older_than=0,
                reconciler=lambda hold: Keep() if int(hold.reference) <= 250 else Release(),
                limit=100,
                after=cursor,
            )
        )
        cursor = reports[-1].cursor
    assert [(report.kept, report.released) for report in reports] == [(100, 0), (100, 0), (50, 10)]
    assert [int(each.hold.reference) for report in reports for each in report.outcomes] == list(range(1, 261))
    assert len(ledger.pending_holds(older_than=0)) == 200


def test_a_pass_ends_though_holds_arrive_as_fast_as_it_asks(url, reserve):
    reserve("a", "b")
    asked = []

    def hear(outcome, detail):
        asked.append(outcome.hold.reference)
        reserve(f"after {outcome.hold.reference}")

    with Database(url) as database, closing(Runner()) as runner:
        policy = prepare(lambda hold: Keep(), database, 5)
        selection = Selection(0, limit=1)
        reconcile_all(database, runner, policy, selection, dry_run=False, stop=threading.Event(), listener=hear)
    assert asked == ["a", "b"]


def test_bad_arguments_are_refused_by_name(url, connect):
    client = connect(url)
    bad = {
        "older_than": [-1, float("nan"), True, None, "1h", START.replace(tzinfo=None)],
        "limit": [0, -1, 1.5, True, None, 10**9],
        "after": ["", "nonsense", "2026-05-15_x", 7],
        "tenant": [7, "a\0"],
        "reference_prefix": [b"job", "\ud800"],
    }
    for name, values in bad.items():
        for value in values:
            for call in (client.pending_holds, client.reconcile_holds):
                with pytest.raises(InvalidInput, match=name):
                    call(**{"older_than": 0, name: value})
    for timeout in (0, -1, None, float("inf")):
        with pytest.raises(InvalidInput, match="timeout"):
            client.reconcile_holds(older_than=0, timeout=timeout)
