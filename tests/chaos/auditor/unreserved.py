"""Blocks that ran unreserved in an outage. Their calls count as done once their ledger has sent all for their hold."""

from decimal import Decimal


def check_unreserved(case):
    """That the cost is there just once, on the one hold of its reference. The rest is checked as for any hold."""
    entry, seen = case.unreserved, case.findings.events
    charged = sum(Decimal(charge["amount"]) for charge in case.charges)
    totals = [call.figure for call in case.possible("note", "progress")]
    settled = [call.figure for call in case.possible("settle")]
    cost = settled[0] if settled else max(totals, default=0)
    # An earlier reserve with its reference may have landed unanswered. The cost then goes on that one's hold.
    has_right_hold = len(case.rows) == 1 and (case.rows[0]["id"] == entry.answer["id"] or case.possible("reserve"))
    ending = [call for call in case.calls if call.op == "leave_hold" or call.way == "end"]
    if not ending or not all(call.is_done for call in ending):
        seen["unreserved block whose process was killed"] += 1
        if charged not in (0, cost, *totals):
            case.violate("3", f"it ran unreserved and reported {[*totals, *settled]}, but it is charged {charged}")
    elif charged != cost or not has_right_hold:
        case.violate("3", f"it ran unreserved and cost {cost}, but it is charged {charged}, on {case.rows}")
    else:
        seen["unreserved block's cost"] += 1
        seen["unreserved block whose reserve had landed"] += not case.has_late_hold
