"""Grants of credit: the spending order, expiry, debt, give-backs and taking back."""

import asyncio
from datetime import UTC, date, datetime, timedelta, timezone

import pytest
from support import sql
from support.books import apply, audit_kinds, decimals, figures, spend
from support.credit import DAY, MICROSECOND, START, available_at, day, moves, parts

from holdkeeper import AsyncLedger, Conflict, Grant, InvalidInput, OverBudget, UnknownTenant
from holdkeeper.testing import set_clock

pytestmark = pytest.mark.usefixtures("acct")


@pytest.fixture
def trial_and_pack(ledger, acct):
    ledger.grant("acct", 50, reference="trial", expires=14 * DAY, category="trial")
    ledger.grant("acct", 100, reference="pack")


@pytest.mark.usefixtures("trial_and_pack")
def test_a_trial_expires_on_its_day_with_no_daemon(ledger, url):
    spend(ledger, 30, "acct")
    assert available_at(ledger, day(14) - MICROSECOND) == 120
    assert available_at(ledger, day(14)) == 100
    assert available_at(ledger, day(20)) == 100
    assert ledger.grants("acct") == [
        Grant("trial", "trial", 50, 30, 20, 0, 0, START, day(14), 50),
        Grant("pack", None, 100, 0, 0, 0, 100, START, None, 50),
    ]
    assert moves(url, "expired") == [("expired", 20, day(14))]
    with pytest.raises(OverBudget):
        ledger.reserve("acct", 101, ttl=60)
    assert moves(url, "expired") == [("expired", 20, day(14))]
    assert sql(url, "SELECT at, amount FROM holdkeeper.records WHERE kind = 'credit_expired'") == [(day(14), 20)]


def test_a_grant_repays_debt_first(ledger):
    ledger.adjust("acct", 5)
    assert ledger.grant("acct", 50, reference="day pass", expires=DAY).available == 45
    assert available_at(ledger, day(1)) == 0
    assert parts(ledger) == {"day pass": (5, 45, 0, 0)}


@pytest.mark.usefixtures("trial_and_pack")
def test_a_refund_returns_to_the_grants_drawn_last_and_expires_with_them(ledger, url):
    hold = spend(ledger, 70, "acct")
    assert available_at(ledger, day(15)) == 80
    ledger.refund(hold.id, 10)
    assert parts(ledger) == {"trial": (50, 0, 0, 0), "pack": (10, 0, 0, 90)}
    ledger.refund(hold.id)
    assert ledger.balance("acct").available == 100
    assert parts(ledger) == {"trial": (0, 50, 0, 0), "pack": (0, 0, 0, 100)}
    assert moves(url, "expired") == [("expired", 50, day(15))]


def test_credit_is_spent_by_priority_then_expiry_then_age(ledger):
    terms = {
        "last": {"priority": 51, "expires": DAY},
        "never": {},
        "older": {"expires": 9 * DAY},
        "newer": {"expires": day(9)},
        "sooner": {"expires": 2 * DAY},
        "first": {"priority": 49},
    }
    for reference, given in terms.items():
        ledger.grant("acct", 1, reference=reference, **given)
    order = []
    for _ in terms:
        spend(ledger, 1, "acct")
        order += [grant.reference for grant in ledger.grants("acct") if grant.used and grant.reference not in order]
    assert order == ["first", "sooner", "older", "newer", "never", "last"]


def test_a_cost_is_paid_by_the_grants_that_were_live_then_and_dated_by_its_local_day(ledger, url):
    ledger.set_budget("acct", timezone="Asia/Tokyo")
    ledger.grant("acct", 100, reference="pack")
    spend(ledger, 10, "acct")
    set_clock(ledger, START + timedelta(hours=3))  # midnight there
    spend(ledger, 20, "acct")
    set_clock(ledger, day(40))
    ledger.grant("acct", 50, reference="gift", priority=1)
    assert parts(ledger) == {"pack": (30, 0, 0, 70), "gift": (0, 0, 0, 50)}
    used = sql(url, "SELECT day, amount FROM holdkeeper.credit_move WHERE kind = 'used' ORDER BY id")
    assert used == [(date(2026, 1, 1), 10), (date(2026, 1, 2), 20)]


@pytest.mark.usefixtures("trial_and_pack")
def test_a_negative_grant_takes_what_would_be_spent_last_and_the_rest_is_debt(ledger):
    spend(ledger, 20, "acct")
    assert ledger.grant("acct", -110, reference="chargeback").available == 20
    assert parts(ledger) == {"trial": (20, 0, 10, 20), "pack": (0, 0, 100, 0)}
    assert ledger.grant("acct", -30).available == -10
    ledger.adjust("acct", 4)
    assert ledger.grant("acct", 6, reference="small").available == -8
    assert parts(ledger)["small"] == (4, 0, 2, 0)
    assert ledger.adjust("acct", -14).available == 6
    assert parts(ledger) == {"trial": (10, 0, 34, 6), "pack": (0, 0, 100, 0), "small": (0, 0, 6, 0)}


def test_a_give_back_first_cancels_debt_and_beyond_all_costs_never_expires(ledger):
    ledger.grant("acct", 10, reference="trial", expires=DAY)
    ledger.adjust("acct", 15)
    set_clock(ledger, day(2))
    assert ledger.adjust("acct", -5).available == 0
    assert ledger.adjust("acct", -13) == ledger.balance("acct")
    assert (available_at(ledger, day(900)), parts(ledger)) == (3, {"trial": (0, 10, 0, 0)})
    ledger.grant("acct", 10, reference="pack")
    spend(ledger, 4, "acct")
    assert parts(ledger)["pack"] == (1, 0, 0, 9)


def test_a_negative_grant_takes_a_surplus(ledger):
    ledger.adjust("acct", -10)
    ledger.grant("acct", -10)
    ledger.grant("acct", 50, reference="day pass", expires=DAY)
    assert (available_at(ledger, day(1)), parts(ledger)) == (0, {"day pass": (0, 50, 0, 0)})


@pytest.mark.usefixtures("trial_and_pack")
def test_end_grant_expires_what_is_left_and_what_comes_back(ledger):
    hold = spend(ledger, 60, "acct")
    set_clock(ledger, day(1))
    first, second = (ledger.end_grant("acct", "pack") for _ in range(2))
    assert (first.available, first.replayed, second.available, second.replayed) == (0, False, 0, True)
    assert not ledger.end_grant("acct", "trial").replayed
    ledger.refund(hold.id)
    assert parts(ledger) == {"trial": (0, 50, 0, 0), "pack": (0, 100, 0, 0)}
    assert [grant.expires_at for grant in ledger.grants("acct")] == [day(1), day(1)]
    assert ledger.grant("acct", 50, reference="trial", expires=14 * DAY, category="trial").replayed


def test_the_same_grant_is_a_replay_even_after_its_expiry_and_other_terms_are_a_conflict(ledger):
    ledger.grant("acct", 5, reference="duration", expires=DAY, category="trial")
    ledger.grant("acct", 5, reference="time", expires=day(1), priority=50)
    ledger.grant("acct", 5, reference="plain")
    set_clock(ledger, day(3))
    assert ledger.grant("acct", "5.0", reference="duration", expires=86_400, category="trial", priority=50).replayed
    assert ledger.grant("acct", 5, reference="time", expires=day(1).astimezone(timezone(timedelta(hours=9)))).replayed
    assert ledger.grant("acct", 5, reference="plain", priority=50).replayed
    for reference, amount, terms, difference in [
        ("duration", 5, {"expires": 2 * DAY, "category": "trial"}, "expires 86400 seconds, not 172800 seconds"),
        ("duration", 5, {"expires": DAY}, 'category "trial", not none'),
        ("time", 5, {"expires": day(9)}, "expires 2026-01-02T12:00:00Z, not 2026-01-10T12:00:00Z"),
        ("time", 5, {}, "expires 2026-01-02T12:00:00Z, not none"),
        ("plain", 5, {"priority": 1}, "priority 50, not 1"),
        ("plain", "6.50", {}, "amount 5, not 6.5"),
    ]:
        with pytest.raises(Conflict) as conflict:
            ledger.grant("acct", amount, reference=reference, **terms)
        assert str(conflict.value) == f'Reference "{reference}" already names another grant, with {difference}.'
    assert figures(ledger, "acct") == (0, 0, 5)


def test_bad_input_is_refused_by_name_and_leaves_nothing(ledger, url):
    naive = datetime(2030, 1, 1)  # noqa: DTZ001
    for named, tenant, amount, terms in [
        ("expires must be in the future", "acct", 5, {"expires": START}),
        ("expires.*time zone", "acct", 5, {"expires": naive}),
        ("expires.*time zone", "acct", 5, {"expires": date(2030, 1, 1)}),
        ("expires", "acct", 5, {"expires": 0}),
        ("expires", "acct", 5, {"expires": -DAY}),
        ("expires", "acct", 5, {"expires": 1e300}),
        ("not a Unix timestamp", "acct", 5, {"expires": day(14).timestamp()}),
        ("at most 30 years", "acct", 5, {"expires": 10_958 * DAY + timedelta(seconds=1)}),
        ("expires must be a duration or a datetime", "acct", 5, {"expires": "2030-01-01T00:00Z"}),
        ("expires", "acct", 5, {"expires": datetime.max.replace(tzinfo=UTC)}),
        ("priority", "acct", 5, {"priority": 1.5}),
        ("priority", "acct", 5, {"priority": 10**7}),
        ("priority", "acct", 5, {"priority": 10**5000}),
        ("category", "acct", 5, {"category": ""}),
        ("category", "acct", 5, {"category": "x" * 256}),
        ("for allowances", "acct", 5, {"reference": "holdkeeper:allowance:1"}),
        ("negative grant takes no category", "acct", -5, {"category": "pack"}),
        ("not prepaid.*expires", "acme", 5, {"expires": DAY}),
        ("not prepaid.*priority", "acme", 5, {"priority": 50}),
    ]:
        with pytest.raises(InvalidInput, match=named):
            ledger.grant(tenant, amount, **terms)
    for named, amount, terms in [
        ("amount", -1, {}),
        ("rollover", 5, {"rollover": -1}),
        ("every", 5, {"every": "fortnight"}),
        ("start.*time zone", 5, {"start": naive}),
        ("start", 5, {"start": datetime(1900, 1, 1, tzinfo=UTC)}),
    ]:
        with pytest.raises(InvalidInput, match=named):
            ledger.set_allowance("acct", amount, **terms)
    with pytest.raises(InvalidInput, match=r'no grant.*"nothing"'):
        ledger.end_grant("acct", "nothing")
    for call in (lambda name: ledger.set_allowance(name, 5), lambda name: ledger.end_grant(name, "r")):
        with pytest.raises(InvalidInput, match="not prepaid"):
            call("acme")
        with pytest.raises(UnknownTenant):
            call("nobody")
    with pytest.raises(UnknownTenant):
        ledger.grants("nobody")
    assert (ledger.grants("acct"), ledger.grants("acme"), audit_kinds(url, "acct")) == ([], [], ["budget_set"])


def test_amounts_of_credit_are_rounded_like_any_other(ledger):
    assert ledger.grant("acct", 200 / 3, reference="share") == ledger.balance("acct")
    assert ledger.grant("acct", -100 / 3) == ledger.balance("acct")
    [grant] = ledger.grants("acct")
    assert (grant.amount, grant.taken_back) == decimals("66.666666666667", "33.333333333333")


def test_a_duration_can_be_30_years_and_a_time_later_still(ledger):
    ledger.grant("acct", 1, expires=10_958 * DAY)
    ledger.grant("acct", 1, expires=START.replace(year=2500))
    assert [grant.expires_at.year for grant in ledger.grants("acct")] == [2056, 2500]


def test_malformed_terms_spoil_no_other_call_of_their_batch(connect):
    bad = [[], "x", {"expires": "2030-02-30T00:00Z"}, {"expires": {}}, {"priority": "x"}, {"category": 1}, {"size": 1}]
    grant = {"op": "grant", "tenant": "acct", "amount": 1}
    calls = [
        grant | {"reference": "r"},
        *(grant | {"reference": name, "terms": terms} for name in "sr" for terms in bad),
    ]
    statuses = [result["status"] for result in apply(connect(autocommit=True), calls)]
    assert statuses[: 1 + len(bad)] == ["ok", *["invalid_input"] * len(bad)]
    assert "ok" not in statuses[1:]


def test_each_kind_of_move_has_its_own_kind_of_record_without_names(ledger, url):
    ledger.grant("acct", 50, reference="private", category="private", expires=DAY)
    ledger.set_allowance("acct", 10, category="private")
    ledger.grant("acct", -5, reference="private too")
    hold = ledger.reserve("acct", 20, ttl=None)
    ledger.end_grant("acct", "private")
    ledger.settle(hold.id, 15)
    assert audit_kinds(url, "acct")[1:] == [
        *["credit_granted", "allowance_set", "credit_renewed", "credit_debited", "credit_taken_back", "hold_reserved"],
        *["credit_ended", "credit_kept", "credit_expired", "hold_settled", "credit_used", "credit_expired"],
    ]
    assert sql(url, "SELECT FROM holdkeeper.audit WHERE extra::text LIKE '%%private%%'") == []


def test_the_async_client_and_a_transaction_have_the_same_calls(ledger, url, connect):
    async def use():
        async with AsyncLedger(url) as calls:
            await calls.grant("acct", 50, reference="trial", expires=DAY)
            await calls.set_allowance("acct", 10)
            await calls.end_grant("acct", "trial")
            return await calls.grants("acct")

    connection = connect()
    connection.execute("SET TIME ZONE 'Asia/Kathmandu'")
    calls = ledger.using(connection)
    calls.grant("acct", 50, reference="trial", expires=DAY)
    calls.set_allowance("acct", 10)
    calls.end_grant("acct", "trial")
    in_transaction = calls.grants("acct")
    connection.rollback()
    assert ledger.grants("acct") == []
    assert asyncio.run(use()) == in_transaction
    assert [(grant.remaining, grant.granted_at.tzinfo) for grant in in_transaction] == [(0, UTC), (10, UTC)]


def test_negative_grants_take_a_capped_budget_no_lower_than_0(ledger):
    ledger.set_budget("user", caps={"day": 5, "month": 50})

    def caps(balance):
        assert balance == ledger.balance("user")
        return [under.cap for under in balance.by_period.values()]

    assert caps(ledger.grant("user", -20)) == [0, 30]
    with pytest.raises(OverBudget):
        ledger.reserve("user", 1, ttl=60)
    assert caps(ledger.set_budget("user", caps={"day": 5, "month": 10})) == [0, 0]
    assert caps(ledger.grant("user", 20)) == [5, 10]


def test_a_grant_is_rounded_like_any_amount(ledger):
    ledger.set_budget("rounded", prepaid=True)
    assert ledger.grant("rounded", "1.0000000000004", reference="pack").cap == 1
    assert [grant.amount for grant in ledger.grants("rounded")] == [1]
