"""A change of settings that carries a key's prefixes leaves the links to other budgets alone, and names none."""

import json

import pytest
from support import sql

from holdkeeper.values import new_id


@pytest.fixture
def scoped(ledger, url):
    """Makes a call on settings for the prefix `a:`, whose tenants count against the company by default."""
    for name in ("company", "a:team"):
        ledger.set_budget(name, cap=100)
    ledger.set_default("a:", cap=5, also=["company"])

    def call(op, name, **settings):
        fields = {"op": op, "reference": new_id(), "prefixes": ["a:"], "tenant" if "budget" in op else "prefix": name}
        fields["settings"] = settings if op.startswith("set") else None
        return sql(url, "SELECT holdkeeper.apply_one(%s, NULL)", json.dumps(fields))[0][0]

    return call


def budgets_reached(ledger, tenant):
    return set(ledger.reserve(tenant, 0, ttl=60).also)


@pytest.mark.parametrize("own", [None, {}, {"also": ["company"]}], ids=["unused", "follower", "own link"])
def test_new_links_keep_the_outside_ones(ledger, scoped, own):
    if own is not None:
        ledger.set_budget("a:1", cap=1, **own)
    assert scoped("set_budget", "a:1", also=["a:team"])["status"] == "ok"
    assert budgets_reached(ledger, "a:1") == {"a:team", "company"}
    assert scoped("set_budget", "a:1", also=[])["status"] == "ok"
    assert budgets_reached(ledger, "a:1") == {"company"}


@pytest.mark.parametrize("prefix", ["a:", "a:long:"])
@pytest.mark.parametrize("links", [{}, {"also": []}])
def test_a_default_keeps_or_inherits_the_outside_links(ledger, scoped, prefix, links):
    assert scoped("set_default", prefix, cap="50", **links)["status"] == "ok"
    assert ledger.balance("a:long:1").cap == 50
    assert budgets_reached(ledger, "a:long:1") == {"company"}


@pytest.mark.parametrize(
    ("op", "name", "settings"),
    [
        ("set_budget", "a:1", {"unset": ["also"]}),
        ("delete_budget", "a:1", {}),
        ("set_default", "a:", {"unset": ["also"]}),
        ("delete_default", "a:", {}),
    ],
)
def test_no_other_way_drops_an_outside_link(ledger, scoped, op, name, settings):
    ledger.set_budget("a:1", also=["acme"])
    before = ledger.budgets(), ledger.defaults()
    answer = scoped(op, name, **settings)
    assert answer["status"] == "forbidden"
    assert "acme" not in str(answer) and "company" not in str(answer)
    assert (ledger.budgets(), ledger.defaults()) == before


def test_what_leaves_the_same_outside_links_can_be_deleted(ledger, scoped):
    ledger.set_budget("a:1", cap=1)
    ledger.set_default("a:free:", cap=1)
    assert scoped("delete_budget", "a:1")["changes"]
    assert scoped("delete_default", "a:free:")["changes"]
    assert scoped("delete_budget", "a:never-used")["status"] == "ok"


def test_a_default_of_its_own_is_no_way_out(ledger, scoped):
    # Once its default is deleted, a budget with a cap of its own follows none.
    scoped("set_default", "a:long:", cap="1")
    scoped("set_budget", "a:long:1", cap="1000")
    assert scoped("delete_default", "a:long:")["status"] == "forbidden"
    assert budgets_reached(ledger, "a:long:1") == {"company"}


def test_a_link_through_an_inside_budget_can_be_moved_but_not_dropped(ledger, scoped):
    ledger.set_budget("a:team", also=["company"])
    ledger.set_budget("a:other", cap=100, also=["company"])
    ledger.set_default("a:", also=["a:team"])
    for op, name in [("set_budget", "a:1"), ("set_default", "a:"), ("set_default", "a:long:")]:
        assert scoped(op, name, cap="1", also=[])["status"] == "forbidden"
        assert scoped(op, name, cap="1", also=["a:other"])["status"] == "ok"
        assert budgets_reached(ledger, name) == {"a:other", "company"}


def test_refusals_of_links_name_no_outside_budget(ledger, scoped):
    ledger.set_budget("secret", cap=1, also=["a:team"])
    ledger.set_budget("a:1", also=["secret"])
    answers = [scoped("delete_budget", "a:team"), scoped("set_budget", "a:team", also=["a:1"])]
    assert [answer["status"] for answer in answers] == ["conflict", "invalid_input"]
    assert "secret" not in str(answers)
