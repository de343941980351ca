"""A key learns nothing of what is outside its prefixes, and changes nothing there, even through links."""

import json
from types import SimpleNamespace
from uuid import uuid4

import pytest
from support.books import figures, spend
from support.servers import answer, every_item, reservation

pytestmark = pytest.mark.xdist_group("server")

DAYS = {"first": "2000-01-01", "last": "2999-01-01"}


@pytest.fixture
def world(site, prefix):
    """The key has `user` and `team`. Its user counts against an outside company, and an outsider against its team.

    All that is outside has "secret" in its text, and the company's cap is 7777.
    """
    ledger, inside = site.ledger, f"{prefix}in:"
    user, team, company, outsider = f"{inside}user:1", f"{inside}team", f"{prefix}secret-co", f"{prefix}secret-user"
    ledger.set_budget(company, cap=7777, warn_at=[0.01], label="secret")
    ledger.set_budget(team, prepaid=True)
    ledger.grant(team, 100, reference="pack", category="ours")
    ledger.set_default(f"{inside}user:", cap=None, also=[company, team])
    ledger.set_default(f"{prefix}secret-", cap=5, also=[team], warn_at=[1])
    ledger.set_budget(f"{prefix}secret-account", prepaid=True)
    ledger.grant(f"{prefix}secret-account", 5, category="secret")
    own = spend(ledger, 1, user, metadata={"model": "ours"})
    closed = spend(ledger, 2, outsider, reference="secret", metadata={"model": "secret"})
    ledger.refund(closed.id, 1, reference="secret", note="secret")
    ledger.adjust(outsider, 2, reference="secret", note="secret", metadata={"model": "secret"})
    held = ledger.reserve(outsider, 1, ttl=600, reference="secret-open")
    client = site.server.client(site.key("manage", inside))

    def check(reply):
        text = reply.read().decode()
        assert not any(word in text for word in ("secret", '"7777', " 7777", str(held.id), str(closed.id))), text

    client.event_hooks["response"] = [check]
    names = {"user": user, "team": team, "company": company, "outsider": outsider, "inside": inside}
    return SimpleNamespace(api=client, own=own, held=held, closed=closed, **names)


def test_lists_and_totals_have_only_what_is_inside(site, world, prefix):
    api, user, team = world.api, world.user, world.team
    site.ledger.reserve(user, 1, ttl=600)

    def listed(path, *fields, **query):
        return [tuple(item[field] for field in fields) for item in every_item(api, path, limit=1, **query)]

    for query in ({}, {"tenant": team}):
        assert listed("/v1/holds", "tenant", "also", **query) == [(user, [team])]
    for query in ({}, {"prefix": prefix}):
        assert listed("/v1/budgets", "tenant", "also", **query) == [(team, []), (user, [team])]
        assert listed("/v1/defaults", "settings", **query) == [({"caps": {"month": None}, "also": [team]},)]
        assert listed("/v1/credits", "category", "granted", **DAYS, **query) == [("ours", "100")]
    assert listed("/v1/budgets", "tenant", prefix=world.company[:-1]) == listed("/v1/events", "tenant") == []
    for query in ({}, {"budget": team}, {"prefix": prefix}):
        assert listed("/v1/spend", "key", "spent", "charges", **DAYS, **query) == [(user, "1", 1)]
        assert listed("/v1/spend", "spent", "charges", by="day", **DAYS, **query) == [("1", 1)]
        assert listed("/v1/spend", "key", "spent", by="metadata.model", **DAYS, **query) == [("ours", "1")]
        assert listed("/v1/spend", "key", "spent", by="budget", **DAYS, **query) == [(team, "4"), (user, "1")]


def test_a_budget_names_its_default_only_if_that_is_inside(site, world):
    for prefixes, default in [(world.inside, f"{world.inside}user:"), (world.user, None)]:
        [budget] = every_item(site.client("read", prefixes), "/v1/budgets", prefix=world.user)
        assert budget["default"] == default


def test_a_statement_adds_up_but_does_not_say_whose_the_outside_entries_are(site, world):
    site.ledger.end_grant(world.team, "pack")
    own = site.ledger.grant(world.team, 9, reference="more") and site.ledger.reserve(world.user, 9, ttl=600)
    site.ledger.end_grant(world.team, "more")
    for hold in (world.held, own):  # the credit that each had kept expires
        site.ledger.release(hold.id)
    entries = every_item(world.api, "/v1/statement", tenant=world.team, limit=2)
    assert [(entry["kind"], entry["balance"], entry["tenant"], entry["hold_id"]) for entry in entries] == [
        ("grant", "100", world.team, None),
        ("charge", "99", world.user, str(world.own.id)),
        ("charge", "97", None, None),
        ("refund", "98", None, None),
        ("adjustment", "96", None, None),
        ("expiry", "1", world.team, None),
        ("grant", "10", world.team, None),
        ("expiry", "9", world.team, None),
        ("expiry", "0", world.team, str(own.id)),
    ]


def test_an_outside_event_is_no_cursor(site, world):
    [event] = answer(site.client().get("/v1/events", params={"tenant": world.company}))["items"]
    replies = [world.api.get("/v1/events", params={"after": str(id)}) for id in (event["id"], uuid4())]
    assert answer(replies[0], 422) == answer(replies[1], 422)


def test_what_is_outside_gets_the_same_reply_as_what_does_not_exist(site, world):
    api = site.client("manage", world.inside)
    answer(site.client("spend", world.outsider).post(f"/v1/holds/{world.held.id}/heartbeat"))  # now it is remembered

    def ask(line, body, name):
        content = json.dumps(body).replace("NAME", name) if body else ""
        reply = api.request(*line.replace("NAME", name).split(), content=content)
        return reply.status_code, reply.text.replace(name, "NAME")

    for line, body in [
        ("GET /v1/holds/NAME", None),
        ("POST /v1/holds/NAME/settle", {"actual": 1}),
        ("POST /v1/holds/NAME/settle", {"actual": -1}),
        ("POST /v1/holds/NAME/refund", {"reference": "secret"}),
    ]:
        [(status, _)] = {ask(line, body, str(id)) for id in (world.held.id, world.closed.id, uuid4())}
        assert status == 404
    for line, body in [
        ("GET /v1/budgets/NAME", None),
        ("GET /v1/grants?tenant=NAME", None),
        ("GET /v1/statement?tenant=NAME", None),
        ("POST /v1/holds", reservation("NAME")),
        ("POST /v1/holds", reservation(world.user, also=["NAME"])),
        ("POST /v1/adjustments", {"tenant": world.user, "amount": 1, "reference": "r", "also": ["NAME"]}),
        (f"PATCH /v1/budgets/{world.team}", {"also": ["NAME"]}),
        (f"PATCH /v1/defaults/{world.inside}new:", {"cap": 1, "also": ["NAME"]}),
    ]:
        [(status, _)] = {ask(line, body, name) for name in (world.company, "nobody", f"{world.inside}nobody")}
        assert status == 404
    assert figures(site.ledger, world.company) == (1, 0, 7776)


def test_a_hold_shows_only_its_inside_budgets(world):
    hold = answer(world.api.post("/v1/holds", json=reservation(world.user, reference="job")))
    path = f"/v1/holds/{hold['id']}"
    replies = [
        world.api.get(path),
        world.api.post(f"{path}/heartbeat"),
        world.api.post(f"{path}/progress", json={"total": 1}),
        world.api.post(f"{path}/resize", json={"amount": 2}),
        world.api.post(f"{path}/settle", json={"actual": 1}),
        world.api.post(f"{path}/release"),
        world.api.post(f"{path}/refund", json={"reference": "r"}),
    ]
    found = every_item(world.api, "/v1/holds", tenant=world.user, reference="job")
    assert [shown["also"] for shown in (hold, *found, *map(answer, replies))] == [[world.team]] * 9


def test_a_refusal_by_an_outside_budget_has_no_name_and_no_figures(site, world):
    hold = answer(world.api.post("/v1/holds", json=reservation(world.user)))
    assert answer(world.api.post("/v1/holds", json=reservation(world.user, 200)), 402)["tenant"] == world.team
    site.ledger.grant(world.team, 100_000)
    for code in ("over_budget", "blocked"):
        for path, body in [("", reservation(world.user, 9000)), (f"/{hold['id']}/resize", {"amount": 9000})]:
            refusal = answer(world.api.post(f"/v1/holds{path}", json=body), 402, code)
            assert refusal.keys() == {"type", "title", "status", "code", "detail"}
            assert not any(map(str.isdigit, refusal["detail"]))
        site.ledger.set_budget(world.company, mode="blocked")

    site.ledger.set_default(f"{world.inside}user:", also=[])
    site.ledger.delete_default(world.company.removesuffix("co"))
    site.ledger.delete_budget(world.company)
    answer(world.api.post(f"/v1/holds/{hold['id']}/resize", json={"amount": 2}), 404, "unknown_tenant")


def test_links_to_outside_budgets_stay_and_conflicts_name_none(site, world):
    api = world.api
    answer(api.patch(f"/v1/budgets/{world.user}", json={"also": []}))
    assert site.ledger.reserve(world.user, 0, ttl=5).also == (world.company,)
    answer(api.delete(f"/v1/defaults/{world.inside}user:"), 403, "forbidden")
    answer(api.patch(f"/v1/defaults/{world.inside}user:", json={"also": []}))
    assert site.ledger.defaults()[f"{world.inside}user:"]["also"] == [world.company]
    assert every_item(api, "/v1/defaults")[0]["settings"].get("also", []) == []
    answer(api.delete(f"/v1/budgets/{world.team}"), 409, "conflict")  # the outsiders count against it


def test_only_a_refund_makes_room_in_an_outside_budget(site, world):
    def give_back(tenant, client=world.api, **more):
        return client.post("/v1/adjustments", json={"tenant": tenant, "amount": -50, "reference": "back"} | more)

    answer(give_back(world.user), 403, "forbidden")
    answer(give_back(world.team, also=[world.user]), 403, "forbidden")
    answer(world.api.post(f"/v1/holds/{world.own.id}/refund", json={"amount": 50, "reference": "r"}), 409)
    assert figures(site.ledger, world.company)[0] == 1
    answer(world.api.post(f"/v1/holds/{world.own.id}/refund", json={"reference": "r"}))
    answer(give_back(world.team))
    assert figures(site.ledger, world.company)[0] == 0
    answer(give_back(world.user, site.client("manage", world.inside, world.company)))
    assert figures(site.ledger, world.company)[0] == -50


def test_a_key_with_several_prefixes_lists_each_budget_once_and_in_order(site, prefix):
    names = [f"{prefix}{name}" for name in ("a", "a1", "b", "c", "c1")]
    for name in names:
        site.ledger.set_budget(name, cap=1)
    api = site.client("read", f"{prefix}c", f"{prefix}a1", f"{prefix}a")
    for limit in (1, 3):
        assert [budget["tenant"] for budget in every_item(api, "/v1/budgets", limit=limit)] == names[:2] + names[3:]
