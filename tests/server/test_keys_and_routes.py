"""Every route with every kind of key, inside and outside its prefixes."""

import itertools
import json
from uuid import uuid4

import jsonschema_rs
import pytest
from support import sql
from support.servers import answer, reservation

pytestmark = pytest.mark.xdist_group("server")

ANY, SPEND, READ, MANAGE = {"spend", "read", "manage"}, {"spend", "manage"}, {"read", "manage"}, {"manage"}
DAYS = "first=2000-01-01&last=2999-01-01"

# Who may, the request, and the status that a key gets for which it is all outside. With 200, the reply must be empty.
# TENANT is a prepaid budget with a grant, an allowance, events, a hold that is OPEN and one that is CLOSED.
ROWS = [
    ("reserve", SPEND, "POST /v1/holds", reservation("TENANT", reference="new"), 404),
    ("get_hold", ANY, "GET /v1/holds/OPEN", None, 404),
    ("heartbeat", SPEND, "POST /v1/holds/OPEN/heartbeat", None, 404),
    ("progress", SPEND, "POST /v1/holds/OPEN/progress", {"total": 1}, 404),
    ("resize", SPEND, "POST /v1/holds/OPEN/resize", {"amount": 3}, 404),
    ("settle", SPEND, "POST /v1/holds/OPEN/settle", {"actual": 1}, 404),
    ("release", SPEND, "POST /v1/holds/OPEN/release", None, 404),
    ("refund", MANAGE, "POST /v1/holds/CLOSED/refund", {"reference": "new"}, 404),
    ("adjust", SPEND, "POST /v1/adjustments", {"tenant": "TENANT", "amount": 1, "reference": "new"}, 404),
    ("adjust", MANAGE, "POST /v1/adjustments", {"tenant": "TENANT", "amount": -1, "reference": "new"}, 404),
    ("get_balance", ANY, "GET /v1/budgets/TENANT", None, 404),
    ("set_budget", MANAGE, "PATCH /v1/budgets/TENANT", {"mode": "blocked"}, 404),
    ("delete_budget", MANAGE, "DELETE /v1/budgets/TENANT:capped", None, 404),
    ("set_default", MANAGE, "PATCH /v1/defaults/TENANT:user:", {"cap": 7}, 404),
    ("delete_default", MANAGE, "DELETE /v1/defaults/TENANT:user:", None, 404),
    ("grant", MANAGE, "POST /v1/grants", {"tenant": "TENANT", "amount": 1, "reference": "new"}, 404),
    ("end_grant", MANAGE, "POST /v1/grants/end", {"tenant": "TENANT", "reference": "pack"}, 404),
    ("get_allowance", READ, "GET /v1/budgets/TENANT/allowance", None, 404),
    ("set_allowance", MANAGE, "PUT /v1/budgets/TENANT/allowance", {"amount": 9}, 404),
    ("list_holds", READ, "GET /v1/holds?tenant=TENANT", None, 404),
    ("list_holds", READ, "GET /v1/holds?tenant=TENANT&reference=TENANT:closed", None, 404),
    ("list_holds", READ, "GET /v1/holds?reference_prefix=TENANT", None, 200),
    ("list_budgets", READ, "GET /v1/budgets?prefix=TENANT", None, 200),
    ("list_defaults", READ, "GET /v1/defaults?prefix=TENANT", None, 200),
    ("list_grants", READ, "GET /v1/grants?tenant=TENANT", None, 404),
    ("list_events", READ, "GET /v1/events?tenant=TENANT", None, 404),
    ("list_events", READ, "GET /v1/events", None, 200),
    ("statement", READ, "GET /v1/statement?tenant=TENANT", None, 404),
    ("spend", READ, f"GET /v1/spend?{DAYS}&budget=TENANT", None, 404),
    ("spend", READ, f"GET /v1/spend?{DAYS}&prefix=TENANT", None, 200),
    ("credits", READ, f"GET /v1/credits?{DAYS}&tenant=TENANT", None, 404),
    ("credits", READ, f"GET /v1/credits?{DAYS}", None, 200),
]
OPEN_TO_ALL = {"health": "/healthz", "get_openapi": "/openapi.json"}


@pytest.fixture(scope="module")
def document(site):
    return answer(site.server.client().get("/openapi.json"))


@pytest.fixture(scope="module")
def operations(document):
    return {operation["operationId"]: operation for path in document["paths"].values() for operation in path.values()}


def furnished(ledger):
    tenant = f"in:{uuid4().hex}"
    ledger.set_budget(tenant, prepaid=True, warn_below=104)
    ledger.grant(tenant, 100, reference="pack", expires=3600)
    ledger.set_allowance(tenant, 5)
    ledger.set_budget(f"{tenant}:capped", caps={"day": 1, "month": 2}, warn_at=[50])
    ledger.set_default(f"{tenant}:user:", cap=1, also=[tenant], delete_after="7d", warn_at=[50], label="Users")
    closed = ledger.settle(ledger.reserve(tenant, 2, ttl=600, reference=f"{tenant}:closed").id, 2)
    held = ledger.reserve(tenant, 2, ttl=600, reference=f"{tenant}:open")
    return {"TENANT": tenant, "OPEN": str(held.id), "CLOSED": str(closed.id)}


def actors(url):
    """Of the changes that calls have made so far, but for the making of keys."""
    query = "SELECT actor FROM holdkeeper.audit_pending WHERE actor IS NOT NULL AND kind NOT LIKE 'key%' ORDER BY id"
    return [actor for (actor,) in sql(url, query)]


def test_every_route_has_a_row(operations):
    assert operations.keys() == {row[0] for row in ROWS} | OPEN_TO_ALL.keys()


@pytest.mark.parametrize(("operation", "allowed", "request_line", "body", "outside"), ROWS, ids=[r[2] for r in ROWS])
def test_each_key_can_do_just_its_rows_inside_its_prefixes(
    site, document, operations, operation, allowed, request_line, body, outside
):
    names = furnished(site.ledger)

    def ask(client, status):
        line, content = request_line, json.dumps(body) if body else ""
        for placeholder, name in names.items():
            line, content = line.replace(placeholder, name), content.replace(placeholder, name)
        reply = client.request(*line.split(), content=content)
        given = answer(reply, status)
        described = operations[operation]["responses"][str(status)]
        schema = described["content"][reply.headers["content-type"]]["schema"]
        jsonschema_rs.validate(schema | {"components": document["components"]}, given, validate_formats=True)
        assert status == 200 or f"`{given['code']}`" in described["description"]
        return given

    before = actors(site.url)
    for key in (None, "wrong", "hk_" + "0" * 64):
        ask(site.server.client(key), 401)
    for can, prefixes in itertools.product(ANY - allowed, [(), ("in:",), ("out:",)]):
        ask(site.client(can, *prefixes), 403)
    for can in allowed:
        assert not ask(site.client(can, "out:"), outside).get("items")
    assert actors(site.url) == before

    # The least of the keys goes first, so that the change is its own.
    for can, prefixes in itertools.product(sorted(allowed, reverse=True), [("other:", "in:"), ()]):
        assert ask(site.client(can, *prefixes), 200).get("items", True)
    if not request_line.startswith("GET") and operation != "heartbeat":
        assert actors(site.url)[len(before)].startswith(f"key:{max(allowed)}-")


@pytest.mark.parametrize("path", OPEN_TO_ALL.values())
def test_health_and_the_document_need_no_key(site, path):
    assert answer(site.server.client().get(path))
    assert site.server.client().head(path).status_code == 200


def test_the_document_has_the_bearer_scheme_and_names_that_make_good_types(document, operations):
    assert document["components"]["securitySchemes"]["key"]["scheme"] == "bearer"
    for name, operation in operations.items():
        assert operation.get("security") == (None if name in OPEN_TO_ALL else [{"key": []}])
    assert [name for name in document["components"]["schemas"] if not name.isalpha()] == []
    assert "replayed" in document["components"]["schemas"]["Hold"]["required"]
    assert not operations["release"]["requestBody"]["required"]
    assert operations["settle"]["requestBody"]["required"]


@pytest.mark.parametrize("path", ["/", "/docs", "/redoc", "/metrics", "/v1/holds/x/y", "/v1/budgets/a/b", "/v2/holds"])
def test_an_unknown_path_is_a_problem(api, path):
    answer(api.get(path), 404, "not_found")


def test_a_wrong_method_is_a_problem_that_lists_the_right_ones(api):
    reply = api.post("/v1/budgets/acme")
    answer(reply, 405, "method_not_allowed")
    assert reply.headers["allow"] == "GET, PATCH, DELETE"
