import json
from datetime import UTC, datetime
from uuid import uuid4

import pytest

from holdkeeper.events.message import Event

AT = datetime(2026, 5, 15, 9, 30, tzinfo=UTC)


def message(type, **data):
    return json.loads(Event(uuid4(), AT, type, data).body())


def test_a_message_has_its_four_fields():
    data = {"tenant": "user:17", "label": "On call", "period": "day", "cap": "5", "spent": "4.1", "percent": "80"}
    assert message("budget.warning", **data) == {
        "type": "budget.warning",
        "timestamp": "2026-05-15T09:30:00Z",
        "text": "Budget user:17 (On call) has reached 80% of its daily cap of 5, with 4.1 spent.",
        "data": data,
    }


@pytest.mark.parametrize(("kind", "limit"), [({}, "lifetime cap"), ({"prepaid": True}, "prepaid credit")])
def test_a_lifetime_cap_and_prepaid_credit_are_told_apart(kind, limit):
    data = {"tenant": "lab", "period": "lifetime", "cap": "12", "available": "2", "requested": "3"} | kind
    assert message("budget.refused", **data)["text"].endswith(f"with 2 available of its {limit} of 12.")


def test_a_name_mentions_nobody_and_acts_on_no_terminal():
    tenant, label = "<!channel> & é", "a\r\nX-Header: 1\x1b[2J\u202e"
    sent = message("credit.low", tenant=tenant, label=label, credit="3", warn_below="10")
    assert sent["text"].startswith(r"Budget &lt;!channel&gt; &amp; é (a\r\nX-Header: 1\x1b[2J\u202e) has 3 of credit")
    assert (sent["data"]["tenant"], sent["data"]["label"]) == (tenant, label)


@pytest.mark.parametrize("type", ["budget.warning", "grant.expired"])
def test_an_event_of_a_later_release_still_has_a_sentence(type):
    assert message(type, tenant="acme")["text"] == f"Budget acme has the event {type}."


def test_the_spaces_and_joiners_of_a_name_stay_as_typed():
    name = "東京\u3000a\u00a0می\u200cخواهم 👩\u200d💻"  # noqa: RUF001
    text = message("grant.expired", tenant=name + "\u2028\udc80")["text"]
    assert text.startswith(rf"Budget {name}\u2028\udc80 has")
