"""What the routes take and give."""

import json
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from urllib.parse import quote
from uuid import uuid4

import pytest
from support.books import figures
from support.servers import answer, every_item, reservation

from holdkeeper.server.replies import encode
from holdkeeper.values import json_default

pytestmark = pytest.mark.xdist_group("server")

DAYS = {"first": "2000-01-01", "last": "2999-01-01"}


def as_json(value):
    return json.loads(json.dumps(value, default=json_default))


def test_a_holds_life_with_every_request_sent_twice(site, api, tenant):
    def twice(path, body=None):
        first, second = (answer(api.post(f"/v1/holds{path}", json=body)) for _ in range(2))
        assert (first["amount"], first["charged"]) == (second["amount"], second["charged"])
        return second

    hold = twice("", reservation(tenant, "10", metadata={"job": 7}))
    assert (hold["state"], hold["replayed"], hold["metadata"]) == ("held", True, {"job": 7})
    assert twice(f"/{hold['id']}/heartbeat")["expires_at"] > hold["expires_at"]
    assert twice(f"/{hold['id']}/progress", {"total": 4})["charged"] == "4"
    assert twice(f"/{hold['id']}/resize", {"amount": 20})["amount"] == "20"
    assert figures(site.ledger, tenant) == (4, 16, 80)
    assert twice(f"/{hold['id']}/settle", {"actual": 6})["state"] == "reconciled"
    assert twice(f"/{hold['id']}/refund", {"amount": 1, "reference": "sorry"})["replayed"]
    other = twice("", reservation(tenant, ttl=None))
    assert twice(f"/{other['id']}/release", {"reason": "cancelled"})["refund_reason"] == "cancelled"
    assert answer(api.get(f"/v1/budgets/{tenant}")) == as_json(site.ledger.balance(tenant))
    assert figures(site.ledger, tenant) == (5, 0, 95)


def test_credit_with_every_request_sent_twice(site, api, prefix):
    tenant, tomorrow = f"{prefix}7", (datetime.now(UTC) + timedelta(days=1)).isoformat()
    for method, path, body, available in [
        ("PATCH", f"/budgets/{tenant}", {"prepaid": True}, "0"),
        ("POST", "/grants", {"tenant": tenant, "amount": 50, "reference": "trial", "expires": 3600}, "50"),
        ("POST", "/grants", {"tenant": tenant, "amount": 7, "reference": "gift", "expires": tomorrow}, "57"),
        ("PUT", f"/budgets/{tenant}/allowance", {"amount": 100, "every": "week", "rollover": 5}, "157"),
        ("POST", "/adjustments", {"tenant": tenant, "amount": 10, "reference": "call"}, "147"),
        ("POST", "/grants/end", {"tenant": tenant, "reference": "trial"}, "107"),
    ]:
        assert [answer(api.request(method, f"/v1{path}", json=body))["available"] for _ in range(2)] == [available] * 2
    assert answer(api.get(f"/v1/budgets/{tenant}/allowance")) == as_json(site.ledger.allowance(tenant))
    answer(api.put(f"/v1/budgets/{tenant}/allowance", json={"amount": None}))
    assert answer(api.get(f"/v1/budgets/{tenant}/allowance")) is None


@pytest.mark.parametrize(("given", "seconds"), [({}, 60), ({"ttl": "90s"}, 90), ({"ttl": "5"}, 5), ({"ttl": 1.5}, 1.5)])
def test_a_lease_is_a_minute_unless_given_in_seconds_or_with_a_unit(api, tenant, given, seconds):
    hold = answer(api.post("/v1/holds", json={"tenant": tenant, "amount": 1, "reference": "job"} | given))
    lease = datetime.fromisoformat(hold["expires_at"]) - datetime.fromisoformat(hold["held_at"])
    assert lease.total_seconds() == seconds
    assert every_item(api, "/v1/holds", tenant=tenant, older_than="5m") == []


def test_a_grant_expires_after_a_duration_with_a_unit(site, api, prefix):
    site.ledger.set_budget(prefix, prepaid=True)
    answer(api.post("/v1/grants", json={"tenant": prefix, "amount": 1, "reference": "trial", "expires": "14d"}))
    [grant] = site.ledger.grants(prefix)
    assert grant.expires_at - grant.granted_at == timedelta(days=14)


def test_a_path_can_end_in_a_slash_unless_that_could_be_part_of_a_name(api, tenant):
    hold = answer(api.post("/v1/holds/", json=reservation(tenant)))
    answer(api.post(f"/v1/holds/{hold['id']}/settle/", json={"actual": 1}))
    assert answer(api.get("/v1/budgets/", params={"prefix": tenant}))["items"]
    assert "%2F" in answer(api.patch(f"/v1/defaults/{tenant}/", json={"cap": 1}), 404)["detail"]
    answer(api.patch("/v1/defaults/", json={"cap": 1}), 405)  # as from a variable that is not set


def test_a_patch_changes_only_its_fields_and_null_is_unlimited(api, prefix):
    answer(api.patch(f"/v1/defaults/{prefix}", json={"caps": {"day": 5, "month": "50"}, "delete_after": "7d"}))
    path = f"/v1/budgets/{prefix}17"
    assert answer(api.get(path))["by_period"]["month"]["cap"] == "50"
    assert answer(api.patch(path, json={"label": "On call"}))["cap"] == "5"
    assert answer(api.patch(path, json={"cap": None, "period": "day"}))["available"] is None
    assert answer(api.patch(path, json={"unset": ["caps"]}))["cap"] == "5"
    assert [answer(api.delete(path))["deleted"] for _ in range(2)] == [True, False]
    assert [answer(api.delete(f"/v1/defaults/{prefix}"))["deleted"] for _ in range(2)] == [True, False]
    assert answer(api.get(path), 404, "unknown_tenant")["tenant"] == f"{prefix}17"


def test_refusals_have_their_codes_and_figures(site, api, tenant):
    hold = answer(api.post("/v1/holds", json=reservation(tenant, 60, "job")))
    refusal = answer(api.post("/v1/holds", json=reservation(tenant, 41)), 402, "over_budget")
    named = {"tenant": tenant, "requested": "41", "cap": "100", "spent": "0", "held": "60", "available": "40"}
    assert refusal.items() > (named | {"period": "month"}).items()
    assert datetime.fromisoformat(refusal["resets_at"]) == site.ledger.balance(tenant).resets_at
    answer(api.post("/v1/holds", json=reservation(tenant, 1, "job")), 409, "conflict")
    site.ledger.release(hold["id"])
    answer(api.post("/v1/holds", json=reservation(tenant, 60, "job")), 409, "hold_closed")
    answer(api.post(f"/v1/holds/{uuid4()}/release"), 404, "unknown_hold")
    site.ledger.set_budget(tenant, mode="blocked")
    answer(api.post("/v1/holds", json=reservation(tenant)), 402, "blocked")


@pytest.mark.parametrize(
    ("sent", "shown"),
    [
        ("123456789012345.123456789012", "123456789012345.123456789012"),
        ('"123456789012345.123456789012"', "123456789012345.123456789012"),
        ("1e-7", "0.0000001"),
        ('"1.50E+2"', "150"),
        ("1e-999999999", "0"),
    ],
)
def test_amounts_are_read_exactly_and_shown_plainly(site, api, prefix, sent, shown):
    site.ledger.set_budget(prefix, cap=None)
    body = json.dumps(reservation(prefix, "AMOUNT")).replace('"AMOUNT"', sent)
    assert answer(api.post("/v1/holds", content=body))["amount"] == shown
    assert answer(api.get(f"/v1/budgets/{prefix}"))["held"] == shown


def test_numbers_in_metadata_stay_the_same_numbers(api, tenant):
    metadata = '{"a": 0.1, "b": [1.10, {"c": -2.5e-300}], "d": 123456789012345678901234567890, "e": 1e22, "f": "0.1"}'
    reserved = api.post("/v1/holds", content=json.dumps(reservation(tenant, metadata="M")).replace('"M"', metadata))
    for reply in (reserved, api.get(f"/v1/holds/{answer(reserved)['id']}")):
        assert reply.json(parse_float=Decimal)["metadata"] == json.loads(metadata, parse_float=Decimal)


def test_a_hold_has_the_same_json_as_any_other_value(site, tenant):
    hold = site.ledger.reserve(tenant, "1e-9", ttl=5, metadata={"é": [0.5, None, "\n"]})
    for microsecond in (0, 120_000, 123_456):
        timed = replace(hold, held_at=hold.held_at.replace(microsecond=microsecond))
        assert json.loads(encode(timed)) == json.loads(encode([timed]))[0] == as_json(timed)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ('"amount": 1, "ttl": 5', '"reference" is required'),
        ('"amount": 1, "ttl": 5, "reference": null', "reference"),
        ('"amount": 1, "ttl": 5, "reference": "a\\u0000"', "NUL"),
        ('"amount": 1, "ttl": 5, "reference": "\\ud800"', "reference"),
        *(
            (f'"ttl": 5, "reference": "r", "amount": {amount}', named)
            for amount, named in [
                ("NaN", "NaN"),
                ("-Infinity", "Infinity"),
                ('"NaN"', "amount"),
                ('"1_0"', "amount"),
                ('"\u0661"', "amount"),
                ("true", "amount"),
                ("-1", "negative"),
                ("1e999999999", "10^15"),
                ("1e" + "9" * 30, "exponent"),
                ("9" * 5000, "digits"),
                ('1, "amount": 2', '"amount" is given twice'),
                ('1, "amont": 2', 'no field "amont"'),
                ('1, "\\ud800": 2', "field"),
                ('1, "also": "team"', "also"),
                ('1, "metadata": []', "metadata"),
                ('1, "metadata": {"a": 1, "a": 2}', "twice"),
                ('1, "metadata": {"\\ud800": 1}', "surrogate"),
                ('1, "metadata": {"a": "\\u0000"}', "NUL"),
                ('1, "metadata": {"a": 0.12345678901234567890123}', "as a string"),
                ('1, "metadata": {"a": 1e999}', "as a string"),
                ('1, "metadata": {"a": ' + "[" * 500 + "]" * 500 + "}", "32 levels"),
                ('1, "metadata": ' + "[" * 60_000, "body"),
                ("1,", "not JSON"),
            ]
        ),
        *(
            (f'"amount": 1, "reference": "r", "ttl": {ttl}', "ttl")
            for ttl in ('"soon"', "true", "0", "1e999", "9" * 999)
        ),
    ],
    ids=lambda value: value[-40:],
)
def test_a_bad_field_is_named_and_changes_nothing(site, api, tenant, fields, named):
    reply = api.post("/v1/holds", content=f'{{"tenant": "{tenant}", {fields}}}')
    assert named in answer(reply, 422, "invalid_input")["detail"]
    assert figures(site.ledger, tenant) == (0, 0, 100)


@pytest.mark.parametrize(
    ("line", "body", "named"),
    [
        ("POST /v1/holds", b"[]", "JSON object"),
        ("POST /v1/holds", b"null", "JSON object"),
        ("POST /v1/holds", b'{"tenant": "\xff"}', "UTF-8"),
        ("POST /v1/adjustments", b'{"tenant": "a", "amount": 1}', '"reference" is required'),
        ("POST /v1/grants", b'{"tenant": "a", "amount": 1}', '"reference" is required'),
        ("POST /v1/grants", b'{"tenant": "a", "amount": 1, "reference": "r", "expires": "2030-01-01"}', "offset"),
        (f"POST /v1/holds/{uuid4()}/refund", b"", '"reference" is required'),
        (f"POST /v1/holds/{uuid4()}/heartbeat", b'{"ttl": 5}', 'no field "ttl"'),
        (f"POST /v1/holds/{uuid4()}/release?reason=x", b"", 'no query parameter "reason"'),
        ("POST /v1/holds/7/release", b"", "UUID"),
        ("PATCH /v1/budgets/a", b'{"caps": {"year": 1}}', "caps.year"),
        ("PATCH /v1/budgets/a", b'{"delete_after": 60}', 'no field "delete_after"'),
        ("PATCH /v1/defaults/a", b'{"cap": 1, "delete_after": "soon"}', "delete_after"),
        ("PUT /v1/budgets/a/allowance", b'{"amount": 1, "priority": 1e99}', "priority"),
        ("GET /v1/budgets/%ff", b"", "UTF-8"),
        ("GET /v1/budgets/%00", b"", "NUL"),
        ("GET /v1/budgets/a?name=b", b"", "put -"),
        ("GET /v1/budgets?limit=1001", b"", "limit"),
        ("GET /v1/budgets?limit=1&limit=2", b"", "twice"),
        ("GET /v1/budgets?prefix=%ff", b"", "UTF-8"),
        ("GET /v1/holds?reference=r", b"", "tenant"),
        ("GET /v1/holds?older_than=nan", b"", "older_than"),
        ("GET /v1/spend?first=2026-01-01", b"", '"last" is required'),
        ("GET /v1/spend?first=2026-02-30&last=2026-03-01", b"", "first"),
        ("GET /healthz?verbose=1", b"", "verbose"),
        *(
            (f"GET /v1/{path}after={after}", b"", "after")
            for path in ("holds?", "events?", "grants?tenant=a&", "statement?tenant=a&")
            for after in ("x", "%00")
        ),
        *(
            (f"GET /v1/{path}?{name}=%00", b"", "NUL")
            for path in ("budgets", "defaults")
            for name in ("prefix", "after")
        ),
    ],
    ids=lambda value: value.split("/")[-1] if isinstance(value, str) else "",
)
def test_any_other_bad_request_names_its_cause(api, line, body, named):
    assert named in answer(api.request(*line.split(), content=body), 422, "invalid_input")["detail"]


@pytest.mark.parametrize(
    "name", ["a/b", "/", "a/allowance", "../..", "%2F", "100%", "a?b#c", "a+b c ", "école 🎓\n", "*", "-"]
)
def test_any_name_works_in_a_path(site, api, name):
    path = f"/v1/budgets/{quote(name, safe='')}"
    answer(api.patch(path, json={"cap": 3}))
    assert site.ledger.balance(name).cap == 3
    assert answer(api.get(path))["cap"] == "3"
    assert answer(api.get(f"{path}/allowance")) is None
    assert answer(api.delete(path))["deleted"]


@pytest.mark.parametrize("name", [".", "..", "a/b", "🎓" * 255], ids=lambda name: name[:3])
def test_a_name_that_a_path_cannot_carry_goes_in_the_query(site, api, name):
    answer(api.patch("/v1/budgets/-", params={"name": name}, json={"cap": 4}))
    assert site.ledger.balance(name).cap == 4
    assert answer(api.delete("/v1/budgets/-", params={"name": name}))["deleted"]


def test_the_default_for_every_name_goes_in_the_query(site, api):
    answer(api.patch("/v1/defaults/-?name=", json={"cap": 4}))
    assert site.ledger.balance("anyone").cap == 4
    assert answer(api.delete("/v1/defaults/-?name="))["deleted"]


def test_each_list_gives_the_same_page_by_page_as_python_does(site, api, prefix):
    ledger, account = site.ledger, f"{prefix}account"
    ledger.set_budget(account, prepaid=True, warn_below=1)
    for number, word in enumerate(["", "b", None, "B", "é"]):
        ledger.grant(account, 10, reference=f"grant-{number}", category=word or None)
        ledger.set_default(f"{prefix}{number}", cap=1, warn_at=[50], also=[account])
        ledger.adjust(f"{prefix}{number}", 1, metadata={} if word is None else {"word": word})
        ledger.reserve(account, 1, ttl=600, reference=f"{prefix}{number}")

    def paged(path, **query):
        whole = answer(api.get(path, params=query))
        assert whole["next"] is None
        assert len(whole["items"]) > 3
        for limit in (1, 2):
            assert without_ages(every_item(api, path, limit=limit, **query)) == without_ages(whole["items"])
        return whole["items"]

    def without_ages(items):
        return [item | {"age_seconds": None} for item in items]

    assert paged("/v1/budgets", prefix=prefix) == as_json(ledger.budgets(prefix))
    assert paged("/v1/grants", tenant=account) == as_json(ledger.grants(account))
    assert paged("/v1/credits", tenant=account, **DAYS) == as_json(ledger.credits(**DAYS, tenant=account))
    for by in ("tenant", "budget", "metadata.word"):
        assert paged("/v1/spend", by=by, prefix=prefix, **DAYS) == as_json(ledger.spend(**DAYS, by=by, prefix=prefix))
    for newest_first in (False, True):
        entries = as_json(ledger.statement(account, newest_first=newest_first))
        assert [entry.pop("cursor") for entry in entries]
        assert paged("/v1/statement", tenant=account, newest_first=newest_first) == entries
    names = [f"{prefix}{number}" for number in range(5)]
    assert [hold["reference"] for hold in paged("/v1/holds", tenant=account)] == names
    assert [(row["prefix"], row["settings"]) for row in paged("/v1/defaults", prefix=prefix)] == [
        (name, ledger.defaults()[name]) for name in names
    ]
    events = every_item(site.client("read", prefix), "/v1/events", limit=2, type="budget.warning")
    assert [event["tenant"] for event in events] == names[::-1]
    assert answer(api.get("/v1/holds", params={"tenant": account, "older_than": 3600}))["items"] == []
