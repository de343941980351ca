"""One hold: its history against its row, against what was asked, and against what was told."""

from collections import Counter
from decimal import Decimal

from chaos.auditor.actors import check_actor
from chaos.auditor.evidence import is_within_reach
from chaos.auditor.findings import TICK_SECONDS
from chaos.auditor.history import History
from chaos.auditor.leases import check_leases
from chaos.plan import JOB_PREFIX

# The calls that can make each kind of change.
_CAUSES = {
    "reserved": ("reserve", "hold"),
    "resized": ("resize",),
    "progressed": ("progress", "note"),
    "settled": ("settle",),
    "refunded": ("refund",),
    "released": ("release", "leave_hold"),
}


def check_hold(case, outages):
    history = History(case)
    if not case.rows:
        if case.records or case.charges:
            case.violate("5", "it has records or charges, but no row")
        if any(call.is_done and call.answer for call in case.calls):
            case.violate("on disk", "it was acknowledged, and does not exist")
        return
    case.findings.holds += 1
    _check_row(case, history)
    _check_causes(case, history)
    _check_actors(case, history)
    _check_verdicts(case, history)
    settled = {amount for amount, _ in history.of_kind("settled")}
    for call in case.calls:
        if call.is_done:
            _check_effect(case, history, call)
            if call.answer:
                _check_answer(case, history, call, outages)
        elif call.outcome == "hold_closed" and case.rows[0]["state"] == "held":
            case.violate("2", f"{call.op} was told that it is closed, and it is open")
        elif call.outcome == "conflict" and call.op == "settle" and settled <= {call.figure}:
            case.violate("3", f"a settle at {call.figure} was refused, though there is none at another amount")
    check_leases(case, history, outages)


def _stage(source):
    return source["state"], Decimal(source["amount"]), Decimal(source["charged"])


def _check_row(case, history):
    row = case.rows[0]
    if len(case.rows) > 1:
        case.violate("3", f"one reference took {len(case.rows)} holds")
    if [_stage(row)] != history.stages[-1:]:
        case.violate("5", f"its row has {_stage(row)}, but its records make {history.stages[-1:]}")
    charges = [Decimal(charge["amount"]) for charge in case.charges]
    if sorted(charges) != sorted(history.charges):
        case.violate("3", f"it is charged {charges}, but the costs reported make {history.charges}")
    counted = [row["budgets"], *(charge["budgets"] for charge in case.charges)]
    counted += [[record["tenant_id"], *record.get("also", ())] for record in case.records]
    for call in case.possible("reserve", "hold")[:1]:
        if any(sorted(budgets) != sorted(set(counted[0])) for budgets in counted) or not is_within_reach(
            counted[0], call
        ):
            case.violate("1", f"it counts against {counted}, after {call.arguments}")


def _check_causes(case, history):
    """Every change needs a call that was neither refused nor rolled back, and no call explains two."""

    for kind, promise in [("reserved", "1"), ("resized", "1"), ("progressed", "3"), ("settled", "3")]:
        asked = Counter(call.figure for call in case.possible(*_CAUSES[kind]))
        if kind == "reserved" and case.unreserved:
            asked[0] += 1
        if unasked := Counter(amount for amount, _ in history.of_kind(kind)) - asked:
            case.violate(promise, f"{kind} at {list(unasked)}, which no call accounts for")
    refunds = {call.arguments["reference"]: call.figure for call in case.possible("refund")}
    unasked = Counter(amount for amount, _ in history.of_kind("refunded")) - Counter(refunds.values())
    if unasked.total() > list(refunds.values()).count(None):
        case.violate("3", f"refunded {list(unasked)}, which no call accounts for")
    has_tried_to_settle = any(call.op == "settle" and call.way == "block" for call in case.calls)
    releasers = case.possible("release") if has_tried_to_settle else case.possible("release", "leave_hold")
    # Nothing renews the hold of an unreserved block, so each of its reports closes it.
    if history.of_kind("released") and not releasers and not case.unreserved:
        case.violate("4", "it was released, and nobody asked for that")


def _check_actors(case, history):
    for kind, ops in _CAUSES.items():
        for amount, record in history.of_kind(kind):
            causes = [call for call in case.possible(*ops) if call.figure in (amount, None)]
            if kind == "released" and case.unreserved:
                causes.append(case.unreserved)
            check_actor(case.findings, case.subject, record, causes)


def _check_verdicts(case, history):
    """A job's end is final, so its row is the evidence that the policy had."""
    job = case.jobs[0] if case.jobs else {"state": None}
    for kind, ending in [("released", "failed"), ("settled", "done")]:
        for amount, _ in history.of_kind(kind, by_policy=True):
            case.findings.events["policy's verdict"] += 1
            if job["state"] != ending or amount != Decimal(job["cost"] or 0):
                case.violate("4", f"the policy {kind} it at {amount}, but its job is {job}")
    if case.rows[0]["state"] == "expired" and case.subject.startswith(JOB_PREFIX):
        case.violate("4", "it expired, though the policy covers it")


def _check_effect(case, history, call):
    settled = [amount for amount, _ in history.of_kind("settled")]
    if call.op == "settle":
        is_recorded = settled == [call.figure]
    elif call.op == "progress":
        is_recorded = settled or any(charged >= call.figure for *_, charged in history.stages)
    elif call.op.startswith("leave_") and not case.possible("settle"):
        if any(release.way == "block" and not release.is_done for release in case.possible("release")):
            return  # its caller has had the error from that release, so a quiet exit confirms nothing
        is_recorded = all(
            any(charged >= note.figure for *_, charged in history.stages) for note in case.possible("note")
        )
        if call.op == "leave_hold" and history.state == "held":
            case.violate("on disk", "its block has ended, and it is still open")
    elif call.op == "refund" and call.figure:
        is_recorded = any(amount == call.figure for amount, _ in history.of_kind("refunded"))
    else:
        if call.op == "resize" and all(amount != call.figure for _, amount, _ in history.stages):
            case.violate("on disk", f"a resize to {call.figure} was acknowledged, and never took effect")
        if call.op == "release" and case.rows[0]["state"] == "held":
            case.violate("on disk", "a release was acknowledged, and it is still open")
        return
    if not is_recorded:
        case.violate("3", f"{call.op} {call.figure} was acknowledged, but its history is {history.stages}")


def _check_answer(case, history, call, outages):
    row, answer = case.rows[0], call.answer
    if answer["id"] != row["id"]:
        case.violate("on disk", f"{call.op} was told of hold {answer['id']}, but the reference has {row['id']}")
    if "state" not in answer:
        return
    # A plain read may see a change that is not flushed yet.
    if call.op in ("get", "find") and any(0 < died - call.asked_at < TICK_SECONDS for died, _ in outages):
        return
    if answer["state"] != "held" and row["state"] not in ("held", answer["state"]):
        case.violate("2", f"{call.op} was told that it is {answer['state']}, and now it is {row['state']}")
    if _stage(answer) not in history.stages:
        case.violate("on disk", f"{call.op} was told {_stage(answer)}, but its history is {history.stages}")
