"""Histories that a run meets too rarely to show that the auditor judges them rightly."""

from collections import Counter
from decimal import Decimal
from types import SimpleNamespace

import pytest

from chaos.auditor.evidence import Call, Case
from chaos.auditor.findings import Findings
from chaos.auditor.model_calls import check_model_call
from chaos.auditor.settings import Request, Settings, Timelines, Version
from chaos.auditor.unreserved import check_unreserved


@pytest.mark.parametrize(("committed_at", "violations"), [(25, 0), (15, 1)])
def test_a_change_to_what_is_in_force_needs_no_record_while_its_replacement_is_uncommitted(committed_at, violations):
    found = []
    timelines = Timelines(SimpleNamespace(violate=lambda *violation: found.append(violation)))
    company = timelines.budgets["company"]
    company.versions += [Version(1, Settings(mode="blocked")), Version(11, Settings(mode="observe"))]
    company.requests += [
        Request(10, committed_at, True, {"mode": "observe"}, (), False, "application", is_in_transaction=True),
        Request(20, 21, True, {"mode": "blocked"}, (), False, "application", is_in_transaction=False),
    ]
    timelines.check_that_requests_took_effect()
    assert len(found) == violations


@pytest.mark.parametrize(("earlier_reserves", "holds", "violations"), [(1, 1, 0), (0, 1, 1), (1, 2, 1)])
def test_an_unreserved_cost_may_be_on_the_hold_of_an_earlier_reserve(earlier_reserves, holds, violations):
    found = []
    calls = [SimpleNamespace(op="reserve", way="plain")] * earlier_reserves
    calls.append(SimpleNamespace(op="settle", way="end", figure=Decimal(1), is_done=True))
    case = SimpleNamespace(
        unreserved=SimpleNamespace(answer={"id": "the block's"}),
        rows=[{"id": "another"}] * holds,
        charges=[{"amount": "1"}],
        calls=calls,
        possible=lambda *ops: [call for call in calls if call.op in ops],
        has_late_hold=False,
        findings=SimpleNamespace(events=Counter()),
        violate=lambda *violation: found.append(violation),
    )
    check_unreserved(case)
    assert len(found) == violations


ADMITTED, REFUSED = (Call(0, "hold", "start", {}, 0, outcome) for outcome in ("ok", "over_budget"))
REQUEST = Call(1, "model_request", "witness", {"kind": "stream", "least": "2", "most": "2"}, 1, "ok")
SETTLE = Call(2, "settle", "end", {"actual": "2"}, 2, "ok")
REPLY = Call(3, "model_reply", "witness", {"status": 200, "refusal": None}, 3, "ok")
REFUSAL = REPLY._replace(arguments={"status": 402, "refusal": "over_budget"})


@pytest.mark.parametrize(
    ("calls", "charges", "violated"),
    [
        ([ADMITTED, REQUEST, SETTLE, REPLY], ["3", "-1"], []),
        ([ADMITTED, REQUEST], ["1"], []),  # killed in mid-stream
        ([ADMITTED, REQUEST, SETTLE._replace(outcome="unknown"), REPLY], [], []),  # killed in an outage
        ([REFUSED, REFUSAL], [], []),
        ([REFUSED, REQUEST, REFUSAL], [], ["1"]),
        ([ADMITTED, REQUEST, REQUEST, SETTLE, REPLY], ["2"], ["1"]),
        ([ADMITTED, REFUSAL], [], ["answers"]),
        ([ADMITTED, REQUEST, REPLY], [], ["3"]),
        ([ADMITTED, REQUEST, SETTLE._replace(arguments={"actual": "1"}), REPLY], ["1"], ["3"]),
        ([ADMITTED, REQUEST, SETTLE, REPLY], ["2", "2"], ["3"]),
    ],
)
def test_a_model_call_is_sent_only_if_admitted_and_costs_its_usage_unless_killed(calls, charges, violated):
    case = Case("completion:1", Findings())
    case.calls, case.charges = calls, [{"amount": amount} for amount in charges]
    check_model_call(case)
    assert list(case.findings.violations) == violated
